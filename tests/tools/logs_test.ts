// The policies on recorded workloads. The simulated device counts what the pool holds, as a GPU does for these backends.
import assert from "node:assert/strict";
import { logName, LONG_LOGS } from "../../bench/logs.ts";
import { MemoryPool } from "../../mod.ts";
import { completes } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import { simulated } from "../support/contract.ts";

for (const path of LONG_LOGS) {
  Deno.test(`${logName(path)} stays near its live bytes, seldom calls the driver, and fits its limits [simulated]`, async () => {
    using device = simulated();
    using replay = new Replay(device, await readRecording(Deno.readFileSync(path)));
    const peak = replay.peakRequestedBytes;
    for (const [backend, mostCallsIn1000] of [["expandable", 50], ["mempool", 1.5]]) {
      using pool = new MemoryPool(device, { backend });
      assert.ok(completes(pool, replay, 1));
      const { backendCalls, peakReservedBytes } = pool.stats();
      assert.ok(1000 * backendCalls / replay.operations < mostCallsIn1000, `${backend}: ${backendCalls} calls`);
      if (backend === "expandable") assert.ok(peakReservedBytes <= 1.1 * peak);
    }
    for (const [backend, ratio] of [["expandable", 1.03], ["mempool", 1.3], ["malloc", 1.3]]) {
      using pool = new MemoryPool(device, { backend, limit: Math.floor(ratio * peak) });
      assert.ok(completes(pool, replay, 1), `${backend} at ${ratio}`);
    }
  });
}
