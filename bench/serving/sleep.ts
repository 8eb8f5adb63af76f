// Sleeping into a warm PinnedPool and waking, beside one plain copy of as many bytes.
import { type Device, MemoryPool, PinnedPool } from "../../mod.ts";
import { formatTable } from "../../src/util/table.ts";
import { formatSize, GiB, MiB } from "../../src/util/size.ts";
import { formatTime, median } from "../../src/util/timing.ts";
import { timeWithStall } from "../stall.ts";

const ROUNDS = 5;
const CASES = [
  { bytes: 8 * GiB, each: 64 * MiB, limit: Infinity },
  { bytes: 8 * GiB, each: 4 * MiB, limit: Infinity },
  { bytes: 2 * GiB, each: 2 * GiB, limit: Infinity },
  { bytes: 2 * GiB, each: 64 * MiB, limit: 3 * GiB },
];

async function plainCopies(device: Device, pinned: PinnedPool, bytes: number): Promise<number[]> {
  using pool = new MemoryPool(device);
  using onGpu = pool.allocate(bytes);
  using onHost = pinned.allocate(bytes);
  const times: number[] = [];
  for (const [to, from] of [[onHost, onGpu], [onGpu, onHost]]) {
    const runs: number[] = [];
    while (runs.length < ROUNDS) {
      runs.push(
        (await timeWithStall(() => {
          to.copyFrom(from);
          return onGpu.stream.done();
        })).milliseconds,
      );
    }
    times.push(median(runs));
  }
  return times;
}

export async function sleepTable(device: Device): Promise<string> {
  using into = new PinnedPool(device, { initialSize: Math.max(...CASES.map(({ bytes }) => bytes)) });
  const rows = [["", "sleep()", "of the copy rate", "wake()", "of the copy rate", "Longest stall"]];
  for (const { bytes, each, limit } of CASES) {
    const plain = await plainCopies(device, into, bytes);
    const sleeps = [];
    const wakes = [];
    using pool = new MemoryPool(device, { backend: "expandable", limit });
    for (let done = 0; done < bytes; done += each) pool.allocate(each);
    while (wakes.length < ROUNDS) {
      sleeps.push(await timeWithStall(() => pool.sleep({ into })));
      wakes.push(await timeWithStall(() => pool.wake()));
    }
    const rates = [sleeps, wakes].flatMap((runs, i) => {
      const milliseconds = median(runs.map((run) => run.milliseconds));
      return [`${(bytes / milliseconds / 1e6).toFixed(1)} GB/s`, `${(100 * plain[i] / milliseconds).toFixed(0)}%`];
    });
    const name = `${bytes / each} × ${formatSize(each)}${limit === Infinity ? "" : `, limit ${formatSize(limit)}`}`;
    rows.push([name, ...rates, formatTime(Math.max(...[...sleeps, ...wakes].map(({ stall }) => stall)))]);
  }
  return formatTable(rows);
}
