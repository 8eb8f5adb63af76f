// A request that fails: what it may cost, what it leaves behind, and what its error says.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { CudaError, MemoryPool } from "../../mod.ts";
import { contract, DEVICE_BACKENDS, driverCalls, failure, GiB, KiB, MiB, simulated } from "../support/contract.ts";

const WAITS_OR_GATHERS = /^(sync|malloc|free|createPage|releasePage|trim)/;

Deno.test("The simulated pool keeps what it gathered for a request that failed, as CUDA's does", () => {
  using device = simulated({ memory: "8GiB" });
  device.context.call((driver) => {
    const pool = driver.createPool(0);
    assert.throws(() => driver.mallocAsync(pool, 9 * GiB, 0n), { code: 2 });
    assert.equal(driver.memoryInfo().free, 0);
    driver.trimPool(pool);
    assert.equal(driver.memoryInfo().free, 8 * GiB);
  });
});

contract("A request that the GPU cannot hold takes nothing from it, and waits for nothing", async (env) => {
  const { device, newPool, probes } = env;
  const pool = newPool();
  const busy = device.createStream();
  newPool().allocate(4 * GiB);
  pool.allocate(MiB);
  const cached = pool.allocate(64 * MiB, busy);
  probes.busy(busy, 300);
  cached.free();
  const running = busy.record();
  const { free } = device.memoryInfo();
  const waiting = new AbortController();
  const calls = driverCalls(
    device,
    () => assert.equal(failure(() => pool.allocate(free + GiB)).reason, "other-process"),
  );
  // One page of the whole size is asked for, in case the free figure is too low.
  assert.deepEqual(calls.filter((name) => WAITS_OR_GATHERS.test(name)), ["createPage"]);
  assert.equal(running.query(), false);
  assert.equal(device.memoryInfo().free, free);

  const request = pool.allocateAsync(free + GiB, { signal: waiting.signal });
  await sleep(120);
  assert.equal(device.memoryInfo().free, free);
  waiting.abort();
  await assert.rejects(request, { name: "AbortError" });
});

contract("A request that holes could never add up to does not wait for a busy stream", (env) => {
  const { device, newPool, probes } = env;
  const pool = newPool({ limit: "32MiB", initialSize: "32MiB" });
  const busy = device.createStream();
  const row = Array.from({ length: 32 }, () => pool.allocate(MiB, busy));
  probes.busy(busy, 100);
  row.forEach((buffer, i) => i % 2 && buffer.free());
  const calls = driverCalls(device, () => assert.equal(failure(() => pool.allocate(4 * MiB)).reason, "fragmentation"));
  assert.deepEqual(calls.filter((name) => WAITS_OR_GATHERS.test(name)), []);
});

contract("A request waits for holes on several streams that do add up to it", ({ device, newPool, probes }) => {
  for (const size of [MiB, 4 * KiB]) {
    const pool = newPool({ limit: "8MiB", initialSize: "8MiB" });
    const streams = [0, 1].map(() => device.createStream());
    const row = Array.from({ length: 8 * MiB / size }, (_, i) => pool.allocate(size, streams[i % 2]));
    for (const stream of streams) probes.busy(stream, 10);
    for (const buffer of row) buffer.free();
    assert.equal(pool.allocate(8 * MiB).byteLength, 8 * MiB);
  }
});

contract("A request that fails leaves the cache as it was", ({ device, newPool }) => {
  const pool = newPool({ limit: "256MiB" });
  pool.allocate(128 * MiB);
  pool.allocate(64 * MiB).free();
  assert.equal(failure(() => pool.allocate(192 * MiB)).reason, "limit");
  assert.deepEqual(driverCalls(device, () => pool.allocate(64 * MiB)), []);
});

contract("A waiter is served when another pool makes room on the GPU", async ({ newPool, leaveFree }) => {
  using _ballast = leaveFree(GiB);
  const pool = newPool({ limit: "512MiB" });
  const other = newPool();
  pool.allocate(MiB);
  // The free part of this page counts towards the request, though the limit has too little room left for all of it.
  const filler = other.allocate(768 * MiB);
  const waiting = pool.allocateAsync(510 * MiB);
  await sleep(20);
  filler.free();
  other.emptyCache();
  assert.equal((await waiting).byteLength, 510 * MiB);
});

contract("The largest free block in an error is one that the request could have used", ({ newPool }) => {
  for (const debug of [false, true]) {
    const pool = newPool({ limit: "256MiB", debug: debug && { onReport() {} } });
    pool.allocate(256);
    pool.allocate(253 * MiB);
    // Nearly 2 MiB is free, but in a slab.
    const error = failure(() => pool.allocate(1.5 * MiB));
    assert.ok(error.largestFreeBlock < error.requestedBytes, error.message);
    pool.close();
  }
});

contract("Memory that graphs hold is not blamed on live data", ({ device, newPool, leaveFree }) => {
  const stream = device.createStream();
  for (const [limit, reason] of [["1GiB", "limit"], [undefined, "live-data"]]) {
    using _ballast = leaveFree(limit ? 2 * GiB : GiB);
    using pool = newPool({ limit });
    stream.capture(() => pool.allocate(768 * MiB, stream).free());
    const error = failure(() => pool.allocate(512 * MiB));
    assert.equal(error.reason, reason);
    assert.equal(error.pendingBytes, 768 * MiB);
    assert.match(error.message, /The cause is open graphs, which hold 768.00 MiB/);
  }
});

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`A graph that fills the GPU is named as the cause [simulated, ${backend}]`, () => {
    using device = simulated({ memory: "16GiB" });
    const pool = new MemoryPool(device, { backend });
    const stream = device.createStream();
    stream.capture(() => pool.allocate(12 * GiB, stream).free());
    assert.match(failure(() => pool.allocate(8 * GiB)).message, /The cause is open graphs, which hold 12.00 GiB/);
  });
}

Deno.test("A driver pool that is capped below the GPU's size is named, and keeps nothing", () => {
  using device = simulated({ memory: "16GiB" });
  device.context.driver.machine.gpus[0].poolCap = 4 * GiB;
  const pool = new MemoryPool(device);
  pool.allocate(GiB);
  const error = failure(() => pool.allocate(6 * GiB));
  assert.equal(error.reason, "limit");
  assert.match(error.message, /refused 6.00 GiB although the GPU has room.*capped.*backend: "expandable"/);
  assert.equal(device.memoryInfo().free, 15 * GiB);
  assert.equal(pool.allocate(3 * GiB).byteLength, 3 * GiB);
});

Deno.test("A request that a capped driver pool holds is served, though its segment would have been larger", () => {
  using device = simulated({ memory: "16GiB" });
  device.context.driver.machine.gpus[0].poolCap = 4 * GiB + MiB;
  const pool = new MemoryPool(device);
  pool.allocate(4 * GiB);
  assert.equal(pool.allocate(MiB).byteLength, MiB);
});

Deno.test("Addresses that the driver refuses are named, and a pool that asks for fewer works", () => {
  using device = simulated({ memory: "16GiB" });
  device.context.driver.machine.gpus[0].addressCap = 4 * GiB;
  const error = failure(() => new MemoryPool(device, { backend: "expandable" }).allocate(MiB));
  assert.equal(error.reason, "limit");
  assert.match(error.message, /refused to reserve 16.00 GiB of addresses.*ulimit -v.*`limit`/);
  assert.equal(new MemoryPool(device, { backend: "expandable", limit: "2GiB" }).allocate(GiB).byteLength, GiB);
});

contract("A small request finds the one hole that fits among many that nearly do", ({ newPool }) => {
  const pool = newPool({ limit: "128MiB" });
  const holes = [];
  for (let i = 0; i < 20; i++) {
    holes.push(pool.allocate(i === 10 ? 65 * KiB + 256 : 64 * KiB));
    pool.allocate(256);
  }
  for (let bytes = 512 * KiB; bytes >= 256; bytes /= 2) {
    failure(() => {
      for (;;) pool.allocate(bytes);
    });
  }
  const [fitting] = holes.splice(10, 1);
  const { address } = fitting;
  fitting.free();
  failure(() => pool.allocate(900 * KiB));
  for (const hole of holes) hole.free();
  assert.equal(pool.allocate(65 * KiB).address, address);
});

Deno.test("A waiter is served whenever the free that it needs comes", async () => {
  for (let hops = 0; hops < 16; hops++) {
    using device = simulated();
    const pool = new MemoryPool(device, { limit: "100MiB" });
    const stream = device.createStream();
    pool.allocate(30 * MiB, stream).free();
    const pin = pool.allocate(2 * MiB, stream);
    const waiting = pool.allocateAsync(80 * MiB);
    for (let i = 0; i < hops; i++) await null;
    pin.fill(1);
    pin.free();
    assert.equal((await waiting).byteLength, 80 * MiB);
  }
});

contract("A debug report's callback may empty the cache in the middle of a miss", ({ device, newPool, raw }) => {
  const pool = newPool({ limit: "8MiB", debug: { onReport: () => pool.emptyCache() } });
  const stream = device.createStream();
  const whole = pool.allocate(8 * MiB - 512, stream);
  const { address } = whole;
  whole.free();
  raw((driver) => driver.fill(address, 1, 1, stream.handle));
  pool.allocate(1000, stream).free();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 0);
});

Deno.test("A request that fits the limit is served, although CUDA's own waste has filled its pool", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: "1GiB", onPressure: () => assert.fail("There was room") });
  pool.allocate(600 * MiB);
  const { driver } = device.context;
  const mallocAsync = driver.mallocAsync.bind(driver);
  let capped;
  driver.mallocAsync = (from, ...rest) => {
    if (from === (capped ??= from)) throw new CudaError(2, "It is at its cap");
    return mallocAsync(from, ...rest);
  };
  assert.equal(pool.tryAllocate(100 * MiB), null);
  const buffers = [100, 200].map((size) => pool.allocate(size * MiB));
  assert.equal(driver.census().pools, 2);
  for (const buffer of buffers) buffer.free();
  pool.emptyCache();
  assert.equal(driver.census().pools, 1);
});
