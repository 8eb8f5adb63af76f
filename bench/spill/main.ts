// A model that is larger than its pool, beside the physical limit and beside PyTorch.
// Usage: deno task bench:spill [path of libcublas]
import { fileURLToPath } from "node:url";
import { MemoryPool, PinnedPool } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { GiB } from "../../src/util/size.ts";
import { formatTable } from "../../src/util/table.ts";
import { median } from "../../src/util/timing.ts";
import { device, noGpu } from "../device.ts";
import { LAYER_BYTES, LAYER_STEP, LAYERS, Layers, noise, type Weights, WIDTH } from "./layers.ts";

const TOTAL = LAYERS * LAYER_BYTES;
const RATIOS = [1.25, 2, 4];
/** At the first the copies dominate, and at the second the work. */
const BATCHES = [64, 16384];
const PASSES = 5;

type Order = (all: Weights[]) => { weights: Weights; update?: boolean }[];

const forward: Order = (all) => all.map((weights) => ({ weights }));
const training: Order = (all) => [...forward(all), ...all.toReversed().map((weights) => ({ weights, update: true }))];

/** Zipf's law: the nth most popular is picked in proportion to 1/n. */
function experts(): Order {
  const random = seededRandom(1);
  const ballot = Array.from({ length: LAYERS }, (_, n) => Array(Math.round(10_000 / (n + 1))).fill(37 * n % LAYERS))
    .flat();
  return (all) => Array.from({ length: 4 * LAYERS }, () => ({ weights: all[ballot[random(ballot.length)]] }));
}

if (noGpu) Deno.exit();
const layers = new Layers(device, new MemoryPool(device), Deno.args[0] ?? "libcublas.so.13");

function timed(action: () => unknown): number {
  const start = performance.now();
  action();
  return performance.now() - start;
}

/** Over more memory than any cache holds, as spilling copies. */
function pinnedBytesPerMs(): number {
  const bytes = 4 * GiB;
  using pool = new MemoryPool(device);
  using pinned = new PinnedPool(device);
  const [onGpu, onHost] = [pool, pinned].map((each) => each.allocate(bytes));
  const copy = () => {
    onGpu.copyFrom(onHost);
    onGpu.stream.synchronize();
  };
  return bytes / Math.min(...[0, 1, 2].map(() => timed(copy)));
}

/** For each batch in turn: the median from the third pass on, and the last output. */
function measure(order: Order, batches: readonly number[], limit?: number) {
  using pool = new MemoryPool(device, { limit });
  const all = layers.load((bytes, stream) =>
    limit ? pool.allocateSpillable(bytes, stream) : pool.allocate(bytes, stream)
  );
  return batches.map((batch) => {
    let output = "";
    const passes = Array.from({ length: PASSES }, () => {
      const { restoredBytes } = pool.stats();
      const ms = timed(() => output = layers.run(pool, order(all), batch).join());
      return { ms, back: pool.stats().restoredBytes - restoredBytes };
    }).slice(2);
    return { ms: median(passes.map(({ ms }) => ms)), back: median(passes.map(({ back }) => back)), output };
  });
}

/** Milliseconds by peer, ratio and batch. */
async function peers(): Promise<Record<string, number>> {
  const script = fileURLToPath(new URL("peers.py", import.meta.url));
  const args = [script, JSON.stringify({ LAYERS, LAYER_STEP, WIDTH, RATIOS, BATCHES })];
  const child = new Deno.Command("python3", { args, stdin: "piped", stdout: "piped" }).spawn();
  // If it cannot start, it says why and closes the pipe.
  await new Blob([noise()]).stream().pipeTo(child.stdin).catch(() => {});
  const { success, stdout } = await child.output();
  return success ? JSON.parse(new TextDecoder().decode(stdout)) : {};
}

const rate = pinnedBytesPerMs();
console.log(`${device.name}: a pinned copy runs at ${(rate / 1e6).toFixed(1)} GB/s`);
const resident = measure(forward, BATCHES);
const ours = RATIOS.map((ratio) => measure(forward, BATCHES, Math.floor(TOTAL / ratio)));
const theirs = await peers();
const rows = [[
  "Model over limit",
  "Batch",
  "Work, ms",
  "Copies, ms",
  "gpupool, ms",
  "gpupool",
  "PyTorch loop",
  "accelerate",
]];
RATIOS.forEach((ratio, r) =>
  BATCHES.forEach((batch, b) => {
    if (ours[r][b].output !== resident[b].output) throw new Error(`The output differs at ${ratio} times the limit`);
    const copies = (TOTAL + 2 * 2 * WIDTH * batch - TOTAL / ratio) / rate;
    const times = [ours[r][b].ms, ...["loop", "accelerate"].map((peer) => theirs[`${peer} ${ratio} ${batch}`])];
    const overLimit = times.map((ms) => ms === undefined ? "-" : (ms / Math.max(resident[b].ms, copies)).toFixed(2));
    rows.push([`${ratio}`, `${batch}`, ...[resident[b].ms, copies, times[0]].map((ms) => ms.toFixed(0)), ...overLimit]);
  })
);
console.log(`${formatTable(rows)}\nThe last three are a pass's time over the larger of the work's and the copies'.\n`);

const others = [["At twice the limit", "Work, ms", "gpupool, ms", "GiB copied back"]];
for (const [name, order] of [["Forward and backward", () => training], ["Experts", experts]] as const) {
  const [[alone], [spilled]] = [undefined, TOTAL / 2].map((limit) => measure(order(), [BATCHES[0]], limit));
  if (alone.output !== spilled.output) throw new Error(`The output of "${name}" differs`);
  others.push([name, alone.ms.toFixed(0), spilled.ms.toFixed(0), (spilled.back / GiB).toFixed(1)]);
}
console.log(formatTable(others));
