// Staying inside a limit: tryAllocate, onPressure, setLimit, emptyCache({ keep }) and the figures that go with them.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { MemoryPool } from "../../mod.ts";
import {
  ALL_BACKENDS,
  contract,
  contractOnce,
  driverCalls,
  failure,
  GiB,
  MiB,
  simulated,
} from "../support/contract.ts";

contract("tryAllocate gives a buffer or null, never blocks, and calls no handler", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB", onPressure: assert.fail, onOutOfMemory: assert.fail });
  const [a, b] = [device.createStream(), device.createStream()];
  const [x, y] = [pool.tryAllocate(30 * MiB, a), pool.tryAllocate(30 * MiB, a)];
  assert.deepEqual([pool.tryAllocate(30 * MiB), pool.tryAllocate(2 ** 50)], [null, null]);
  probes.busy(b);
  x.recordStream(b);
  for (const buffer of [x, y]) buffer.free();
  const calls = driverCalls(device, () => assert.equal(pool.tryAllocate(60 * MiB, a), null));
  assert.deepEqual(calls.filter((name) => /^(sync|free$|hostFree)/.test(name)), []);
  assert.equal(pool.stats().failedAllocations, 3);
  assert.throws(() => pool.tryAllocate(-1), RangeError);
  device.synchronize();
  assert.equal(pool.tryAllocate(60 * MiB, a).byteLength, 60 * MiB);
}, ALL_BACKENDS);

contract("tryAllocate does not release memory if that would wait for the GPU", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  pool.allocate(40 * MiB).free();
  probes.busy(stream);
  assert.equal(pool.tryAllocate(50 * MiB), null);
  stream.synchronize();
  assert.notEqual(pool.tryAllocate(50 * MiB), null);
}, ["malloc", "pinned"]);

/** A pool of 64 MiB that is full of a cache, which evicts one entry for each call. */
function cached(newPool, options) {
  const asked = [];
  const entries = [];
  const pool = newPool({
    limit: "64MiB",
    onPressure(bytes, given) {
      assert.equal(given, pool);
      asked.push(bytes / MiB);
      entries.shift()?.free();
    },
    ...options,
  });
  for (let i = 0; i < 8; i++) entries.push(pool.allocate(8 * MiB));
  return { pool, asked, entries };
}

for (const method of ["allocate", "allocateAsync"]) {
  contract(`onPressure is told the shortfall of ${method} for as long as it frees something`, async ({ newPool }) => {
    const { pool, asked, entries } = cached(newPool);
    await pool[method](20 * MiB);
    assert.deepEqual([asked, entries.length, pool.stats().failedAllocations], [[20, 12, 4], 5, 0]);
  }, ALL_BACKENDS);
}

contract("onPressure makes room for a resize, and comes before onOutOfMemory", ({ newPool }) => {
  const { pool, asked } = cached(newPool, { onOutOfMemory: () => void asked.push("out") });
  pool.allocateResizable(0, { maxByteLength: GiB }).resize(10 * MiB);
  failure(() => pool.allocate(60 * MiB));
  assert.deepEqual(asked, [10, 2, 54, 46, 38, 30, 22, 14, 6, "out"]);
});

contractOnce("onPressure is not asked to evict for a request that could never fit", async ({ newPool }) => {
  const { pool, asked } = cached(newPool);
  failure(() => pool.allocate(65 * MiB));
  failure(() => pool.allocateResizable(0, { maxByteLength: GiB }).resize(65 * MiB));
  await assert.rejects(pool.allocateAsync(65 * MiB), /limit/);
  assert.deepEqual([asked, pool.stats().failedAllocations], [[], 3]);
});

contractOnce("onPressure may throw, allocate or close the pool", async ({ newPool }) => {
  let handler;
  const pool = newPool({ limit: "64MiB", onPressure: () => handler() });
  const held = pool.allocate(40 * MiB);
  handler = () => assert.fail("its own");
  assert.throws(() => pool.allocate(40 * MiB), /its own/);
  await assert.rejects(pool.allocateAsync(40 * MiB), /its own/);
  let calls = 0;
  handler = () => {
    calls++;
    pool.allocate(MiB).free();
    failure(() => pool.allocate(40 * MiB));
  };
  const waiting = pool.allocateAsync(40 * MiB);
  await sleep(10);
  assert.deepEqual([calls, pool.stats().waitingAllocations], [1, 1]);
  held.free();
  await waiting;
  handler = () => pool.close();
  assert.throws(() => pool.allocate(40 * MiB), /closed/);
  assert.throws(() => newPool({ onPressure: 3 }), /onPressure must be a function, not 3/);
});

contract("Raising the limit serves a waiter, and lowering it releases what it has to", async (env) => {
  const pool = env.newPool({ limit: "16MiB" });
  const stream = env.device.createStream();
  const kept = pool.allocate(12 * MiB);
  const waiting = pool.allocateAsync(12 * MiB, { stream });
  await sleep(5);
  pool.setLimit("1GiB");
  const all = [await waiting, ...[100, 200, 300].map((size) => pool.allocate(size * MiB, stream))];
  env.probes.busy(stream, 20);
  for (const buffer of all) {
    buffer.recordStream(stream);
    buffer.free();
  }
  pool.setLimit(350 * MiB);
  const { reservedBytes } = pool.stats();
  assert.ok(reservedBytes <= 350 * MiB && reservedBytes >= 200 * MiB, `${reservedBytes}`);
  assert.match(pool.summary(), /limit 350.00 MiB/);
  assert.equal(failure(() => pool.allocate(340 * MiB)).limit, 350 * MiB);
  kept.free();
  pool.setLimit(0);
  pool.setLimit(Infinity);
  pool.allocate(400 * MiB);
}, ALL_BACKENDS);

contract("A limit that is too low is refused, and changes nothing", ({ device, newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  const stream = device.createStream();
  pool.allocate(40 * MiB);
  stream.capture(() => pool.allocate(20 * MiB, stream).free(), { memory: pool.graphMemory() });
  pool.allocate(100 * MiB).free();
  const before = [pool.stats(), pool.summary()];
  assert.throws(() => pool.setLimit("58MiB"), { name: "RangeError", message: /to 58.00 MiB.*keep 60.00 MiB/ });
  for (const bad of [-1, "lots", undefined]) assert.throws(() => pool.setLimit(bad), /The limit must be/);
  assert.deepEqual([pool.stats(), pool.summary()], before);
  pool.setLimit("60MiB");
  assert.equal(pool.stats().reservedBytes, 60 * MiB);
});

contractOnce("Lowering the limit rejects a waiter that can no longer fit", async ({ newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  pool.allocate(30 * MiB);
  const waiting = pool.allocateAsync(40 * MiB);
  pool.setLimit("32MiB");
  await assert.rejects(waiting, { name: "OutOfMemoryError", reason: "limit" });
});

contract("emptyCache({ keep }) stops once the reserve is down to that", ({ newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  Array.from({ length: 10 }, () => pool.allocate(20 * MiB)).forEach((buffer) => buffer.free());
  for (const [keep, left] of [["1GiB", 200], ["120MiB", 120], [60 * MiB, 60], [undefined, 0]]) {
    pool.emptyCache({ keep });
    assert.equal(pool.stats().reservedBytes, left * MiB);
  }
  assert.throws(() => pool.emptyCache(100), /options of emptyCache\(\)/);
  assert.throws(() => pool.emptyCache({ keep: -1 }), /keep must be/);
}, ALL_BACKENDS);

contractOnce("Live bytes are totalled by label, and staging memory is counted", async ({ newPool }) => {
  const pool = newPool();
  const labelled = (bytes, label) => Object.assign(pool.allocate(bytes), { label });
  const [first] = [[1000, "weights"], [24, "weights"], [7, "__proto__"], [5, ""]].map((args) => labelled(...args));
  pool.allocate(6);
  assert.deepEqual(Object.entries(pool.bytesByLabel()), [["weights", 1024], ["__proto__", 7], ["", 11]]);
  assert.equal(pool.stats().stagingBytes, 0);
  await first.readAsync();
  first.free();
  assert.deepEqual([pool.bytesByLabel().weights, pool.stats().stagingBytes > 0], [24, true]);
  pool.emptyCache();
  assert.equal(pool.stats().stagingBytes, 0);
});

contractOnce("onPressure may abort the waiter, and the one behind it is then served", async ({ newPool }) => {
  const controller = new AbortController();
  const pool = newPool({ limit: "64MiB", onPressure: () => controller.abort() });
  pool.allocate(40 * MiB);
  const [first, second] = [pool.allocateAsync(40 * MiB, { signal: controller.signal }), pool.allocateAsync(2 * MiB)];
  await assert.rejects(first, { name: "AbortError" });
  assert.equal((await second).byteLength, 2 * MiB);
});

Deno.test("A waiter gets its eviction although others never stop freeing on a busy stream", async () => {
  using device = simulated();
  const { driver } = device.context;
  const cache = [];
  const pool = new MemoryPool(device, { limit: "64MiB", initialSize: "64MiB", onPressure: () => cache.pop()?.free() });
  pool.allocate(256);
  Array.from({ length: 15 }, () => pool.allocate(4 * MiB)).forEach((x, i) => i % 2 ? x.free() : cache.push(x));
  // Each event passes two turns after it is recorded.
  const recordedAt = new Map();
  let turn = 0;
  let served = false;
  driver.recordEvent = (event) => recordedAt.set(event, turn);
  driver.eventDone = (event) => turn >= recordedAt.get(event) + 2;
  driver.streamIdle = () => false;
  pool.allocateAsync(16 * MiB).then(() => served = true, () => {});
  for (; turn < 100 && !served; turn++) {
    pool.allocate(256).free();
    await new Promise(setImmediate);
  }
  assert.ok(served);
});

for (const handler of ["onPressure", "onOutOfMemory"]) {
  Deno.test(`Memory that ${handler} frees elsewhere counts as room only if the GPU was short [simulated]`, () => {
    for (const [limit, calls] of [["8MiB", 1], [undefined, 3]]) {
      using device = simulated({ memory: "64MiB" });
      const others = Array.from({ length: 6 }, () => new MemoryPool(device));
      for (const other of others) other.allocate(8 * MiB);
      const pool = new MemoryPool(device, {
        limit,
        [handler]: () => {
          others.pop()?.close();
          return true;
        },
      });
      pool.allocate(6 * MiB);
      if (limit) failure(() => pool.allocate(4 * MiB));
      else pool.allocate(30 * MiB);
      assert.equal(6 - others.length, calls);
    }
  });
}
