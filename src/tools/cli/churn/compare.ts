import { PTX } from "../../../../kernels/churn.ptx.ts";
import type { PublicDevice } from "../../../entry/device.ts";
import type { PoolStats } from "../../../observe/stats_format.ts";
import { MemoryPool } from "../../../pool/pool.ts";
import { MiB, roundUp } from "../../../util/size.ts";
import { Progress } from "../progress.ts";
import { type Allocator, pooled, rawMalloc, rawMallocAsync } from "./allocators.ts";
import { LAYERS } from "./network.ts";
import { train, type Training, type TrainingOptions } from "./train.ts";

export interface ComparisonOptions extends TrainingOptions {
  readonly preallocate: boolean;
  readonly spill: boolean;
}

export interface Run extends Training {
  allocator: string;
}

export interface Comparison {
  runs: Run[];
  /** The pool's run with the default backend: the one that spills, or else the captured one, if there is such. */
  pool: { run: Run; stats: PoolStats; summary: string; limit?: number };
}

/** Trains the same network on each allocator in turn. */
export function compare(device: PublicDevice, options: ComparisonOptions): Comparison {
  using module = device.loadModule(PTX);
  using stream = device.createStream();
  using progress = new Progress();
  const runs: Run[] = [];

  function run(name: string, source: Allocator, overrides: Partial<TrainingOptions> = {}): Run {
    using allocator = source;
    const onStep = (step: number, loss: number) =>
      progress.show(`${name}: step ${step + 1} of ${options.steps}, loss ${loss.toFixed(5)}`);
    return { allocator: name, ...train(module, stream, allocator, { ...options, graph: false, onStep, ...overrides }) };
  }

  function runPool(name: string, graph: boolean, backend?: "expandable"): Comparison["pool"] {
    // As a user would size it: from an earlier run's peak, with room for rounding and for the small pool.
    const initialSize = options.preallocate ? roundUp(1.05 * runs[0].peakRequestedBytes + 4 * MiB, 2 * MiB) : 0;
    using pool = new MemoryPool(device, { initialSize, backend });
    runs.push(run(name, pooled(pool, stream), { graph }));
    return { run: runs.at(-1)!, stats: pool.stats(), summary: pool.summary() };
  }

  function runSpilling(): Comparison["pool"] {
    const page = device.context.call((driver) => driver.pageGranularity(device.ordinal));
    const activation = roundUp(4 * options.batch * options.width, page);
    // One kernel's three activations have to fit beside the weights and their gradients, which do not spill.
    const least = 3 * activation + 2 * roundUp(2 * LAYERS * roundUp(12 * options.width, 256), page) + 2 * page;
    const limit = Math.max(least, Math.floor(runs[0].peakRequestedBytes / 2));
    using pool = new MemoryPool(device, { limit });
    const allocateActivation = (bytes: number) => pool.allocateSpillable(bytes, stream);
    runs.push(run("gpupool, spilling", { ...pooled(pool, stream), allocateActivation }));
    return { run: runs.at(-1)!, stats: pool.stats(), summary: pool.summary(), limit };
  }

  if (!device.simulated) {
    // Loads the kernels and warms the JIT compiler, which would otherwise count against whichever went first.
    using pool = new MemoryPool(device);
    run("warm-up", pooled(pool, stream), { steps: Math.min(options.steps, 50) });
  }
  runs.push(run("cudaMalloc", rawMalloc(device, stream)));
  if (device.context.supports("pools")) runs.push(run("cudaMallocAsync", rawMallocAsync(device, stream)));
  const eager = runPool("gpupool", false);
  if (device.context.supports("pages")) runPool("gpupool, expandable", false, "expandable");
  const unlimited = options.graph ? runPool("gpupool, graph", true) : eager;
  return { runs, pool: options.spill ? runSpilling() : unlimited };
}
