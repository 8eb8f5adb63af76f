import { createHash } from "node:crypto";
import { asBytes } from "../../../util/bytes.ts";
import type { Module, Stream } from "../../../device/api.ts";
import { seededRandom } from "../../../util/random.ts";
import { median } from "../../../util/timing.ts";
import type { Allocator } from "./allocators.ts";
import { Meter } from "./meter.ts";
import { Network, type NetworkOptions } from "./network.ts";

export interface TrainingOptions extends NetworkOptions {
  readonly steps: number;
  /** The largest batch. Sizes vary down to a quarter of it. */
  readonly batch: number;
  /** Capture one step, and replay it. */
  readonly graph?: boolean;
  onStep?(step: number, loss: number): void;
}

export interface Training {
  firstLoss: number;
  finalLoss: number;
  /** A hash of every step's loss and the final weights, so that no differing bit goes unnoticed. */
  checksum: string;
  /** Medians over the steps. */
  stepMs: number;
  allocatorMs: number;
  tensorsPerStep: number;
  peakRequestedBytes: number;
  peakDeviceBytes: number | undefined;
}

export function train(module: Module, stream: Stream, allocator: Allocator, options: TrainingOptions): Training {
  const { steps, batch } = options;
  const random = seededRandom(options.seed);
  const meter = new Meter(allocator);
  const network = new Network(module, stream, meter, options);
  const losses: number[] = [];
  const stepTimes: number[] = [];
  const allocatorTimes: number[] = [];
  const before = meter.allocations;
  using graph = options.graph ? stream.capture(() => network.step(batch)) : undefined;
  for (let step = 0; step < steps; step++) {
    // The largest batch goes first, as is usual, so that a job that cannot fit fails at once.
    const rows = step === 0 ? batch : batch - random(Math.floor(batch * 3 / 4) + 1);
    meter.lap();
    const start = performance.now();
    network.plan(step, rows);
    if (graph === undefined) network.step(rows);
    else graph.launch();
    losses.push(network.loss(rows));
    stepTimes.push(performance.now() - start);
    allocatorTimes.push(meter.lap());
    options.onStep?.(step, losses[step]);
  }
  const hash = createHash("sha256").update(asBytes(Float64Array.from(losses))).update(asBytes(network.readWeights()));
  network.free();
  return {
    firstLoss: losses[0],
    finalLoss: losses[steps - 1],
    checksum: hash.digest("hex").slice(0, 16),
    stepMs: median(stepTimes),
    allocatorMs: median(allocatorTimes),
    tensorsPerStep: Math.round((meter.allocations - before) / (graph === undefined ? steps : 1)),
    peakRequestedBytes: meter.peakBytes,
    peakDeviceBytes: allocator.peakDeviceBytes(),
  };
}
