import { MemoryPool } from "../mod.ts";
import { formatCount } from "../src/util/table.ts";
import { readRecording } from "../src/tools/trace/read.ts";
import { Replay } from "../src/tools/trace/replay.ts";
import { device, group } from "./device.ts";
import { logName, LOGS } from "./logs.ts";

const readable = LOGS.filter((path) => Deno.permissions.querySync({ name: "read", path }).state === "granted");
if (readable.length < LOGS.length) console.error("Leaving out the logs, which need --allow-read.");

// One pool at a time, so that the logs need not fit the GPU together.
let current: { replay: Replay; pool: MemoryPool } | undefined;

for (const path of readable) {
  const replay = new Replay(device, await readRecording(Deno.readFileSync(path)));
  Deno.bench(group(`${logName(path)}, ${formatCount(replay.operations)} operations`), {
    ignore: device.memoryInfo().free < 1.3 * replay.peakRequestedBytes,
    warmup: 5,
  }, () => {
    if (current?.replay !== replay) {
      current?.pool.close();
      current = { replay, pool: new MemoryPool(device) };
    }
    const shortfall = replay.pass(current.pool);
    if (shortfall !== undefined) throw shortfall.error;
  });
}
