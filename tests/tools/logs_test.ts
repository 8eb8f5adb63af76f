// The policies on recorded workloads. The simulated device counts what the pool holds, as a GPU does for these backends.
import assert from "node:assert/strict";
import { logName, LOGS, LONG_LOGS } from "../../bench/logs.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { completes } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import { contract, MiB, NO_REAL_GPU, simulated, testUnless } from "../support/contract.ts";

for (const path of LONG_LOGS) {
  Deno.test(`${logName(path)} stays near its live bytes, seldom calls the driver, and fits its limits [simulated]`, async () => {
    using device = simulated();
    using replay = await replayOf(device, path);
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

async function replayOf(device, path) {
  return new Replay(device, await readRecording(Deno.readFileSync(path)));
}

testUnless(
  NO_REAL_GPU,
  "Under a limit, a log takes at most one step of CUDA's pool more, and fits again [cuda]",
  async () => {
    using device = openDevice();
    for (const path of LOGS) {
      using replay = await replayOf(device, path);
      const limit = Math.floor(1.3 * replay.peakRequestedBytes);
      using pool = new MemoryPool(device, { limit });
      assert.ok(completes(pool, replay, 1), logName(path));
      assert.ok(pool.stats().driver.peakReservedBytes <= limit + 32 * MiB, logName(path));
      // CUDA's pool may now be too fragmented for a request that fits the limit, which must still be served.
      assert.ok(completes(pool, replay, 1), `${logName(path)}, again`);
    }
  },
);

contract("With memory to spare, no allocation or free waits for the GPU", async ({ device, newPool, probes }) => {
  using replay = await replayOf(device, LOGS.find((path) => logName(path) === "bert-serve"));
  const pool = newPool();
  const { allocate } = pool;
  let busy;
  pool.allocate = (bytes, stream) => {
    if (busy === undefined) probes.busy(busy = stream, 2000);
    return allocate.call(pool, bytes, stream);
  };
  assert.ok(completes(pool, replay, 1));
  assert.equal(busy.timeline.idle(), false);
}, ["mempool", "expandable"]);
