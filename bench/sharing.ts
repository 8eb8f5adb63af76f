// deno task bench:sharing: how long another process takes to open shared memory, beside copying as much on the GPU.
import { MemoryPool } from "../mod.ts";
import { formatTable } from "../src/util/table.ts";
import { formatSize, GiB, MiB } from "../src/util/size.ts";
import { formatTime, median } from "../src/util/timing.ts";
import { device, noGpu } from "./device.ts";

const SIZES = [2 * MiB, 64 * MiB, GiB];
const ROUNDS = 41;

async function timeOpening(token: string): Promise<number[]> {
  const times: number[] = [];
  while (times.length < ROUNDS) {
    const start = performance.now();
    using _opened = await device.openShared(token);
    times.push(performance.now() - start);
  }
  return times;
}

function timeCopying(pool: MemoryPool, bytes: number): number {
  using from = pool.allocate(bytes / 2);
  using to = pool.allocate(bytes / 2);
  return median(Array.from({ length: 5 }, () => {
    const start = to.stream.record({ timing: true });
    for (let half = 0; half < 2; half++) to.copyFrom(from);
    return to.stream.record({ timing: true }).elapsedSince(start);
  }));
}

if (noGpu) console.log("Skipped: these figures mean something only on a GPU.");
else if (Deno.args.length > 0) console.log(JSON.stringify(await timeOpening(Deno.args[0])));
else {
  const rows = [[device.name, "Opening: first", "Median", "Worst", "A copy"]];
  for (const bytes of SIZES) {
    using pool = new MemoryPool(device);
    const copying = timeCopying(pool, bytes);
    const args = ["run", "-A", import.meta.url, await pool.allocateShared(bytes).share()];
    const { stdout } = await new Deno.Command(Deno.execPath(), { args, stderr: "inherit" }).output();
    const [first, ...later]: number[] = JSON.parse(new TextDecoder().decode(stdout));
    rows.push([formatSize(bytes), ...[first, median(later), Math.max(...later), copying].map(formatTime)]);
  }
  console.log(formatTable(rows));
}
