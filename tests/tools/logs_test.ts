// The policies on recorded workloads. The simulated device counts what the pool holds, as a GPU does for these backends.
import assert from "node:assert/strict";
import { logName, LOGS } from "../../bench/logs.ts";
import { MemoryPool } from "../../mod.ts";
import { completes } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import { simulated } from "../support/contract.ts";

for (const path of LOGS) {
  Deno.test(`${logName(path)} stays near its live bytes, settles, and fits its limits [simulated]`, async () => {
    using device = simulated();
    using replay = new Replay(device, await readRecording(Deno.readFileSync(path)));
    const peak = replay.peakRequestedBytes;
    for (const backend of ["expandable", "mempool"]) {
      using pool = new MemoryPool(device, { backend });
      assert.ok(completes(pool, replay, 15));
      const { backendCalls } = pool.stats();
      assert.ok(completes(pool, replay, 2));
      assert.equal(pool.stats().backendCalls, backendCalls, `${backend} still calls the driver`);
      if (backend === "expandable") assert.ok(pool.stats().peakReservedBytes <= 1.08 * peak);
    }
    for (const [backend, ratio] of [["expandable", 1.03], ["mempool", 1.3], ["malloc", 1.3]]) {
      using pool = new MemoryPool(device, { backend, limit: Math.floor(ratio * peak) });
      assert.ok(completes(pool, replay, 3), `${backend} at ${ratio}`);
    }
  });
}
