// How much later a promise settles than a blocking call, which spins, returns from the same work.
import { cpuUsage } from "node:process";
import { type Device, MemoryPool } from "../../mod.ts";
import { formatTable } from "../../src/util/table.ts";
import { formatTime, median } from "../../src/util/timing.ts";
import { PTX } from "../../tests/support/probe.ptx.ts";

/** Microseconds of work, and how often to run it. */
const WORK = [[50, 400], [200, 400], [500, 400], [2_000, 200], [10_000, 60], [50_000, 30], [400_000, 4]];

function cpuMilliseconds(): number {
  const { user, system } = cpuUsage();
  return (user + system) / 1000;
}

async function sample(runs: number, queue: () => void, wait: () => unknown): Promise<{ times: number[]; cpu: number }> {
  const times: number[] = [];
  const cpuBefore = cpuMilliseconds();
  const began = performance.now();
  while (times.length < runs) {
    const start = performance.now();
    queue();
    await wait();
    times.push(performance.now() - start);
  }
  return { times: times.sort((a, b) => a - b), cpu: (cpuMilliseconds() - cpuBefore) / (performance.now() - began) };
}

export async function latencyTable(device: Device): Promise<string> {
  using pool = new MemoryPool(device);
  using stream = device.createStream();
  using module = device.loadModule(PTX);
  const spin = module.kernel("spin", ["u32"]);
  const token = pool.allocate(4, stream);
  const into = new Uint32Array(1);
  const rows = [["Delay after work of", "done(): median", "90%", "readAsync(): median", "90%", "Share of a core"]];
  for (const [i, [microseconds, runs]] of [[500, 1000], ...WORK].entries()) {
    const queue = () => spin.launch({ grid: 1, block: 1, stream }, microseconds);
    const end = median((await sample(runs / 4, queue, () => stream.synchronize())).times);
    const samples = [
      await sample(runs, queue, () => stream.done()),
      await sample(runs, queue, () => token.readAsync(into)),
    ];
    const delays = samples.flatMap(({ times }) => [0.5, 0.9].map((share) => times[Math.floor(share * runs)] - end));
    const cells = [
      ...delays.map((delay) => `${(1000 * delay).toFixed(0)} µs`),
      `${(100 * samples[1].cpu).toFixed(0)}%`,
    ];
    // The first round is for V8.
    if (i > 0) rows.push([formatTime(microseconds / 1000), ...cells]);
  }
  return formatTable(rows);
}
