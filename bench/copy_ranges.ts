// 1,000 scattered blocks of 16 KiB, as a paged KV cache moves them: one `copyRanges` beside 1,000 `copyFrom`.
import { MemoryPool, PinnedPool } from "../mod.ts";
import { seededRandom } from "../src/util/random.ts";
import { KiB } from "../src/util/size.ts";
import { formatTable } from "../src/util/table.ts";
import { formatTime, median } from "../src/util/timing.ts";
import { device, noGpu } from "./device.ts";

const BLOCK = 16 * KiB;
const PLACES = 4000;
/** The ways take turns, a run of calls at a time, so that none clears up after another in the buffers' records. */
const ROUNDS = 10;
const CALLS = 21;

if (noGpu) Deno.exit();
const random = seededRandom(1);
const stream = device.createStream();
const onGpu = new MemoryPool(device);
const pinned = new PinnedPool(device);

function scattered(): number[] {
  const places = Array.from({ length: PLACES }, (_, i) => i * BLOCK);
  return Array.from({ length: 1000 }, () => places.splice(random(places.length), 1)[0]);
}

/** From the first call until the bytes have arrived. */
function timed(queue: () => void): number {
  const start = performance.now();
  queue();
  stream.synchronize();
  return performance.now() - start;
}

const rows = [["", "copyFrom", "copyRanges", "Times as fast", "One copy of as many bytes"]];
const directions = [["On the GPU", onGpu, onGpu], ["From pinned", onGpu, pinned], [
  "To pinned",
  pinned,
  onGpu,
]] as const;
for (const [name, to, from] of directions) {
  using target = to.allocate(PLACES * BLOCK, stream);
  using source = from.allocate(PLACES * BLOCK, stream);
  const sources = scattered();
  const ranges = scattered().map((offset, i) => ({ offset, sourceOffset: sources[i], byteLength: BLOCK }));
  const ways = [
    () => ranges.forEach((range) => target.copyFrom(source, range)),
    () => target.copyRanges(source, ranges),
    () => target.copyFrom(source, { byteLength: ranges.length * BLOCK }),
  ];
  const times = Array.from(
    { length: ROUNDS },
    () => ways.map((way) => Array.from({ length: CALLS }, () => timed(way))),
  );
  const [each, batched, whole] = ways.map((_, i) => median(times.flatMap((round) => round[i])));
  rows.push([name, formatTime(each), formatTime(batched), (each / batched).toFixed(1), formatTime(whole)]);
}
console.log(`${device.name}\n${formatTable(rows)}`);
