// How the pool holds up with many buffers and over a long run.
import { type DeviceBuffer, MemoryPool } from "../../mod.ts";
import { formatCount, formatTable } from "../../src/util/table.ts";
import { seededRandom } from "../../src/util/random.ts";
import { formatSize } from "../../src/util/size.ts";
import { clockCost, median } from "../../src/util/timing.ts";
import { device, group } from "../device.ts";
import { hostBytes } from "./host_memory.ts";

const random = seededRandom(1);
const SIZES = Int32Array.from({ length: 2 ** 16 }, () => 1 + random(4096));

/** Keeps a number of buffers live, and replaces random ones among the `active` first. */
class Workload implements Disposable {
  readonly pool = new MemoryPool(device);
  readonly #buffers: DeviceBuffer[];
  readonly #picks: Int32Array;
  #turn = 0;

  constructor(live: number, holes: number, active: number) {
    const before = Array.from({ length: 2 * holes }, (_, i) => this.pool.allocate(SIZES[i & 0xffff]));
    this.#buffers = Array.from({ length: live }, (_, i) => this.pool.allocate(SIZES[i & 0xffff]));
    for (let i = 0; i < before.length; i += 2) before[i].free();
    this.#picks = Int32Array.from({ length: 2 ** 20 + 1 }, () => random(active));
  }

  run(pairs: number): void {
    for (let i = 0; i < pairs; i++) {
      const turn = this.#turn = (this.#turn + 1) % (2 ** 30);
      const pick = this.#picks[turn % this.#picks.length];
      this.#buffers[pick].free();
      this.#buffers[pick] = this.pool.allocate(SIZES[turn & 0xffff]);
    }
  }

  nsPerOperation(): number {
    return median(Array.from({ length: 21 }, () => {
      const start = performance.now();
      this.run(200_000);
      return (performance.now() - start) * 1e6 / 400_000;
    }));
  }

  /** The 99.9th percentile and the worst of a free and an allocate together, in ns, garbage collection included. */
  latency(): number[] {
    const times = new Float64Array(2_000_000);
    const cost = clockCost();
    for (let i = 0; i < times.length; i++) {
      const start = performance.now();
      this.run(1);
      times[i] = (performance.now() - start - cost) * 1e6;
    }
    times.sort();
    return [times[times.length * 0.999], times[times.length - 1]];
  }

  [Symbol.dispose](): void {
    this.pool.close();
  }
}

/** The same loop with no pool at all: what replacing random small objects costs in cache misses and collection. */
function bareObjects(live: number, active: number): number {
  const objects = Array.from({ length: live }, () => ({ bytes: 0, live: true }));
  const picks = Int32Array.from({ length: 2 ** 20 }, () => random(active));
  return median(Array.from({ length: 7 }, () => {
    const start = performance.now();
    for (let i = 0; i < picks.length; i++) {
      objects[picks[i]].live = false;
      objects[picks[i]] = { bytes: i, live: true };
    }
    return (performance.now() - start) * 1e6 / (2 * picks.length);
  }));
}

function hostBytesPerBuffer(live: number): number {
  using pool = new MemoryPool(device);
  const buffers = Array.from<DeviceBuffer>({ length: live });
  const before = hostBytes();
  for (let i = 0; i < live; i++) buffers[i] = pool.allocate(SIZES[i & 0xffff]);
  return (hostBytes() - before) / buffers.length;
}

const rows = [[
  "Live buffers",
  "Holes",
  "Replaced among",
  "ns per operation",
  "With no pool",
  "99.9% of pairs, ns",
  "Worst pair, µs",
]];
const CASES = [[1e3, 0, 1e3], [1e3, 65536, 1e3], [1e4, 0, 1e4], [1e5, 0, 1e5], [1e6, 0, 1e3], [1e6, 0, 1e6]];
for (const [live, holes, active] of CASES) {
  using workload = new Workload(live, holes, active);
  const time = workload.nsPerOperation();
  const [tail, worst] = workload.latency();
  rows.push([
    ...[live, holes, active].map(formatCount),
    time.toFixed(1),
    bareObjects(live, active).toFixed(1),
    tail.toFixed(0),
    (worst / 1000).toFixed(0),
  ]);
}
console.log(`${group(device.name)}\n${formatTable(rows)}\n`);
console.log(`Host memory per live buffer, at 1,000,000: ${hostBytesPerBuffer(1e6).toFixed(0)} bytes\n`);

using workload = new Workload(1e4, 0, 1e4);
const flat = [["Operations", "Host memory", "Reserved"]];
for (let done = 20e6; done <= 100e6; done += 20e6) {
  for (let i = 0; i < 100; i++) workload.run(100_000);
  flat.push([formatCount(done), formatSize(hostBytes()), formatSize(workload.pool.stats().reservedBytes)]);
}
console.log(formatTable(flat));
