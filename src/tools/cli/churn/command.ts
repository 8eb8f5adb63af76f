import { DTYPES } from "../../../../kernels/signatures.ts";
import { TWINS } from "../../../../kernels/twins.ts";
import { formatTable } from "../../../util/table.ts";
import { formatSize, KiB } from "../../../util/size.ts";
import { chooseDevice, type ChosenDevice, describeDevice, DEVICE_CHOICES } from "../choose_device.ts";
import { type Command, Failure, Flags, UsageError } from "../flags.ts";
import { linesOf, print } from "../output.ts";
import { formatTime } from "../../../util/timing.ts";
import { compare, type Comparison, type ComparisonOptions } from "./compare.ts";
import { describeOutcomes, stageFragmentation } from "./fragmentation.ts";
import { LAYERS } from "./network.ts";

const SIZES = { cuda: { steps: 200, width: 4096, batch: 128 }, simulated: { steps: 20, width: 256, batch: 32 } };

/** The simulated run's tensors are far smaller than a real page, and each that spills takes whole ones. */
const SIMULATED_PAGE_BYTES = 8 * KiB;

function defaults(key: keyof typeof SIZES["cuda"]): string {
  return `(default ${SIZES.cuda[key]}; simulated, ${SIZES.simulated[key]})`;
}

const HELP = `Usage: churn [FLAGS]

Trains a ${LAYERS}-layer network on raw cudaMalloc, raw cudaMallocAsync and gpupool, checks that the results are
identical, and compares time and memory.

Ways of saving memory or time:
  --preallocate        reserve the pool's memory up front
  --micro-batches N    accumulate gradients over N slices of each batch
  --dtype TYPE         store activations as f32 (default), f16 or bf16
  --checkpoint         recompute activations instead of keeping them
  --spill              also train under a limit of half the peak, with activations that spill to the host
  --graph              also run the step as a captured CUDA graph

Instead of training:
  --fragmentation      stage "8 GiB reserved, 2 GiB in use, no room for 1 GiB" on each backend

The run:
  --device DEVICE      auto (default), cuda or simulated
  --steps N            training steps ${defaults("steps")}
  --width N            features per layer ${defaults("width")}
  --batch N            the largest batch ${defaults("batch")}
  --seed N             decides weights, data and batch sizes (default 1)
  --json               print one JSON object`;

function run(args: string[]): void {
  const flags = new Flags(args, {
    values: ["micro-batches", "dtype", "device", "steps", "width", "batch", "seed"],
    switches: ["preallocate", "checkpoint", "spill", "graph", "fragmentation", "json"],
  });
  const pageBytes = flags.on("spill") ? SIMULATED_PAGE_BYTES : undefined;
  const chosen = chooseDevice(flags.choice("device", DEVICE_CHOICES), { kernels: TWINS }, pageBytes);
  const size = SIZES[chosen.kind];
  using device = chosen.device;
  if (flags.on("fragmentation")) return showFragmentation(chosen, flags);
  const batch = flags.integer("batch", 1, 2 ** 20) ?? size.batch;
  const options: ComparisonOptions = {
    steps: flags.integer("steps", 1, 1e7) ?? size.steps,
    width: flags.integer("width", 1, 2 ** 24) ?? size.width,
    batch,
    seed: flags.integer("seed", 0, 2 ** 32 - 1) ?? 1,
    dtype: flags.choice("dtype", DTYPES) ?? "f32",
    microBatches: flags.integer("micro-batches", 1, batch) ?? 1,
    checkpoint: flags.on("checkpoint"),
    preallocate: flags.on("preallocate"),
    graph: flags.on("graph"),
    spill: flags.on("spill"),
  };
  if (batch * options.width > 2 ** 30) {
    throw new UsageError(`--batch ${batch} times --width ${options.width} is over 2^30, more than the kernels index`);
  }
  if (!flags.on("json")) print(linesOf(`${describeDevice(chosen)}\n${describeOptions(options)}\n`));
  const result = compare(device, options);
  const identical = result.runs.every(({ checksum }) => checksum === result.pool.run.checksum);
  print(linesOf(flags.on("json") ? toJson(chosen, options, result, identical) : toText(chosen, result, identical)));
  if (!identical) throw new Failure("The allocators gave different results, so memory was corrupted");
}

function showFragmentation(chosen: ChosenDevice, flags: Flags): void {
  const [other] = flags.given.filter((name) => !["fragmentation", "device", "json"].includes(name));
  if (other !== undefined) throw new UsageError(`--fragmentation trains nothing, so --${other} does not apply`);
  const backends = stageFragmentation(chosen.device);
  if (flags.on("json")) print([JSON.stringify({ device: chosen.kind, backends })]);
  else print(linesOf(`${describeDevice(chosen)}\n\n${describeOutcomes(backends)}`));
  if (backends.some((outcome) => !outcome.survivorsIntact)) throw new Failure("Live data was damaged");
}

function describeOptions(o: ComparisonOptions): string {
  const extras = [
    o.microBatches > 1 && `${o.microBatches} micro-batches`,
    o.checkpoint && "checkpointed",
    o.preallocate && "preallocated",
  ].filter(Boolean);
  const network = `${LAYERS} layers of ${o.width} features, batches of up to ${o.batch}, ${o.dtype}`;
  return `Network: ${[network, ...extras].join(", ")}; ${o.steps} steps, seed ${o.seed}`;
}

function toText({ kind }: ChosenDevice, { runs, pool }: Comparison, identical: boolean): string {
  const real = kind === "cuda";
  const table = formatTable([
    [
      real ? "" : "(simulated)",
      "Step",
      "In the allocator",
      "Peak live",
      ...real ? ["Peak on the GPU"] : [],
      "Final loss",
    ],
    ...runs.map((run) => [
      run.allocator,
      formatTime(run.stepMs),
      run.allocatorMs === 0 ? "0" : formatTime(run.allocatorMs),
      formatSize(run.peakRequestedBytes),
      ...real ? [formatSize(run.peakDeviceBytes!)] : [],
      run.finalLoss.toFixed(9),
    ]),
  ]);
  const { firstLoss, finalLoss, tensorsPerStep } = pool.run;
  const verdict = identical ? "Losses and final weights are identical, bit for bit." : "THE RESULTS DIFFER.";
  return `${table}\n\nTimes are medians per step, each with ${tensorsPerStep} tensors allocated and freed. ` +
    `The loss went from ${firstLoss.toFixed(4)} to ${finalLoss.toFixed(4)}.\n${verdict}\n\n${pool.summary}`;
}

function toJson(
  chosen: ChosenDevice,
  options: ComparisonOptions,
  { runs, pool }: Comparison,
  identical: boolean,
): string {
  return JSON.stringify({
    device: chosen.kind,
    deviceName: chosen.device.name,
    simulatedBecause: chosen.simulatedBecause,
    options,
    identical,
    finalLoss: pool.run.finalLoss,
    peakRequestedBytes: pool.stats.peakRequestedBytes,
    peakReservedBytes: pool.stats.peakReservedBytes,
    backendCalls: pool.stats.backendCalls,
    ...options.spill && { limitBytes: pool.limit, evictedBytes: pool.stats.evictedBytes },
    runs,
  });
}

export const churn: Command = { summary: "train a small network on each allocator, and compare them", help: HELP, run };
