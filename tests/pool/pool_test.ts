import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { parseSize } from "../../src/util/size.ts";
import {
  ALL_BACKENDS,
  assertFilled,
  contract,
  contractOnce,
  driverCalls,
  GiB,
  KiB,
  MiB,
  overlaps,
} from "../support/contract.ts";

contract("Buffers are aligned and apart", ({ newPool }) => {
  const pool = newPool();
  const sizes = [1, 255, 256, 257, 1000, MiB - 1, MiB, MiB + 1, 5 * MiB + 3];
  const buffers = sizes.map((bytes) => pool.allocate(bytes));
  buffers.forEach((buffer, i) => buffer.fill(i));
  buffers.forEach((buffer, i) => {
    assert.equal(buffer.byteLength, sizes[i]);
    assert.equal(buffer.address % 256, 0);
    assert.equal(Deno.UnsafePointer.value(buffer.pointer), BigInt(buffer.address));
    assertFilled(buffer, i);
  });
});

contract("initialSize is carved, freed and served again with no CUDA call", ({ device, newPool }) => {
  const pool = newPool({ initialSize: "2GiB" });
  const calls = driverCalls(device, () => {
    const first = pool.allocate(256 * MiB);
    const { address } = first;
    first.free();
    using again = pool.allocate(256 * MiB);
    assert.equal(again.address, address);
    pool.allocate(100).free();
  });
  assert.deepEqual(calls, []);
  assert.deepEqual(driverCalls(device, () => pool.allocate(2 * GiB).free()), [], "the pieces merge again");
  assert.equal(pool.stats().reservedBytes, 2 * GiB);
});

contract("initialSize is given up only when that serves a request", ({ newPool }) => {
  const pool = newPool({ initialSize: "512MiB", limit: "1GiB" });
  pool.allocate(768 * MiB).free();
  assert.ok(pool.stats().peakReservedBytes <= GiB);
});

contract("Only the first round of allocate, free and synchronize reaches the driver", ({ device, newPool }) => {
  const pool = newPool();
  pool.allocate(64 * MiB).free();
  for (let round = 0; round < 5; round++) {
    device.synchronize();
    assert.deepEqual(driverCalls(device, () => pool.allocate(64 * MiB).free()), []);
  }
}, ALL_BACKENDS);

contract("The best-fitting hole is split, and neighbours merge", ({ newPool }) => {
  const pool = newPool({ initialSize: "64MiB" });
  const [a, _b, c, _d, e, f, _g] = [8, 1, 4, 1, 3, 3, 44].map((size) => pool.allocate(size * MiB));
  const [atA, atC, atE] = [a, c, e].map((buffer) => buffer.address);
  for (const buffer of [a, c, e, f]) buffer.free();
  assert.deepEqual([3, 6, 1, 8].map((size) => pool.allocate(size * MiB).address), [atC, atE, atC + 3 * MiB, atA]);
});

contract("Statistics count small and large buffers, and peaks reset", ({ device, backend, newPool }) => {
  const pool = newPool();
  const large = pool.allocate(3 * MiB + 1);
  const small = pool.allocate(MiB - 1);
  pool.allocate(1000).free();
  let stats = pool.stats();
  assert.deepEqual([stats.requestedBytes, stats.peakRequestedBytes], [4 * MiB, 4 * MiB + 1000]);
  assert.deepEqual([stats.allocatedBytes, stats.peakAllocatedBytes], [4 * MiB + 256, 4 * MiB + 1280]);
  assert.deepEqual([stats.liveBuffers, stats.allocations, stats.pendingBytes], [2, 3, 0]);
  assert.deepEqual(stats.small, {
    requestedBytes: MiB - 1,
    allocatedBytes: MiB,
    reservedBytes: 2 * MiB,
    liveBuffers: 1,
  });
  assert.equal(stats.large.requestedBytes, 3 * MiB + 1);
  assert.equal(stats.small.reservedBytes + stats.large.reservedBytes, stats.reservedBytes);
  assert.equal("driver" in stats, backend === "mempool" && !device.simulated);
  if (stats.driver) assert.ok(stats.driver.peakReservedBytes >= stats.reservedBytes);
  large.free();
  assert.ok(pool.stats().largestFreeBlock > 3 * MiB);
  small.free();
  pool.emptyCache();
  pool.resetPeakStats();
  stats = pool.stats();
  assert.deepEqual([stats.peakRequestedBytes, stats.peakAllocatedBytes, stats.peakReservedBytes], [0, 0, 0]);
  assert.equal(stats.driver?.peakReservedBytes ?? 0, 0);
});

contractOnce("summary() tells fragmented memory from idle memory", ({ newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  const idle = pool.allocate(32 * MiB);
  pool.allocate(512 * KiB);
  idle.free();
  assert.match(pool.summary(), /limit 1.00 GiB[^]*Allocated +512.00 KiB[^]*Reserved +34.00 MiB/);
  assert.match(pool.summary(), /fragmented.* 1.50 MiB\n.*idle.* 32.00 MiB/);
});

contract("emptyCache() gives memory back to the GPU, and keeps live data", ({ device, newPool }) => {
  const pool = newPool();
  const kept = pool.allocate(1000);
  const stream = device.createStream();
  kept.fill(9);
  const before = device.memoryInfo().free;
  const buffers = [pool.allocate(GiB), pool.allocate(GiB, stream)];
  assert.ok(device.memoryInfo().free < before - 1.9 * GiB);
  for (const buffer of buffers) {
    buffer.fill(1);
    buffer.free();
  }
  pool.emptyCache();
  assert.ok(device.memoryInfo().free > before - 64 * MiB);
  assertFilled(kept, 9);
});

contract("A buffer past 4 GiB is addressed exactly", ({ newPool }) => {
  const buffer = newPool().allocate(5 * GiB + 8);
  const options = { offset: 5 * GiB };
  buffer.fill(3);
  buffer.write(Uint8Array.of(1, 2), options);
  assert.deepEqual([...buffer.read(new Uint8Array(4), options)], [1, 2, 3, 3]);
  assertFilled(buffer, 3, { offset: GiB, byteLength: 4 });
});

contractOnce("A scope frees its buffers, but not those freed early or kept", ({ newPool }) => {
  const pool = newPool();
  const scope = pool.scope();
  const other = pool.allocate(1);
  const [early, kept, plain] = [1, 2, 3].map((bytes) => scope.allocate(bytes));
  early.free();
  assert.equal(scope.keep(kept), kept);
  assert.throws(() => scope.keep(other), { name: "TypeError", message: /not in this scope/ });
  scope.close();
  scope[Symbol.dispose]();
  assert.equal(pool.stats().requestedBytes, 3);
  assert.throws(() => plain.address, /Use after free/);
  assert.throws(() => scope.allocate(1), /scope is closed/);
});

contract("Empty buffers hold nothing and free cleanly", ({ newPool }) => {
  for (const history of [false, true]) {
    const pool = newPool({ history });
    const [a, b] = [pool.allocate(0), pool.allocate(0)];
    assert.deepEqual([a.address, a.pointer, a.read().length, pool.stats().liveBuffers], [0, null, 0, 2]);
    a.fill(1);
    a.copyFrom(b);
    a.free();
    b.free();
    const { liveBuffers, requestedBytes, allocatedBytes, reservedBytes, pendingBytes } = pool.stats();
    assert.deepEqual([liveBuffers, requestedBytes, allocatedBytes, reservedBytes, pendingBytes], [0, 0, 0, 0, 0]);
  }
}, ALL_BACKENDS);

contract("A double free throws, and leaves the block's next owner alone", ({ backend, newPool }) => {
  const pool = newPool();
  const _neighbour = pool.allocate(256);
  const first = pool.allocate(512);
  const { address } = first;
  first.free();
  // Pinned memory comes back only once the pool has seen its stream finish.
  if (backend === "pinned") pool.emptyCache();
  const second = pool.allocate(512);
  second.fill(5);
  assert.equal(second.address, address);
  assert.throws(() => first.free(), { name: "TypeError", message: /Double free.*512 bytes/ });
  first[Symbol.dispose]();
  assert.ok(!overlaps(pool.allocate(512), second));
  assertFilled(second, 5);
}, ALL_BACKENDS);

contract("Bad sizes and streams are refused by name, also when the cache is warm", ({ newPool }) => {
  const pool = newPool();
  pool.allocate(12).free();
  for (const bytes of [NaN, -1, 1.5, Infinity, 2 ** 53]) {
    assert.throws(() => pool.allocate(bytes), (e) => e instanceof RangeError && e.message.endsWith(`not ${bytes}`));
  }
  for (
    const [bytes, shown] of [["12", '"12"'], [12n, "12n"], [undefined, "undefined"], [null, "null"], [[12], "[12]"]]
  ) {
    assert.throws(() => pool.allocate(bytes), (e) => e instanceof TypeError && e.message.endsWith(`not ${shown}`));
  }
  for (const stream of [null, 0, {}]) assert.throws(() => pool.allocate(1, stream), /Expected a Stream/);
  assert.equal(pool.stats().allocations, 1);
}, ALL_BACKENDS);

contractOnce("Bad options are refused by name", ({ device }) => {
  for (
    const [options, name, message] of [
      [{ limt: 1 }, "TypeError", /"limt"/],
      [{ backend: "pinned" }, "RangeError", /mempool.*not "pinned"/],
      [{ limit: "lots" }, "RangeError", /limit.*"lots"/],
      [{ limit: "101%" }, "RangeError", /"101%"/],
      [{ limit: null }, "TypeError", /limit.*null/],
      [{ initialSize: -1 }, "RangeError", /initialSize.*-1/],
      [{ limit: "1MiB", initialSize: "2MiB" }, "RangeError", /more than limit/],
      [{ initialSize: "1TiB" }, "OutOfMemoryError", /1.00 TiB/],
      ["1GiB", "TypeError", /must be an object/],
    ]
  ) assert.throws(() => new MemoryPool(device, options), { name, message });
  assert.throws(() => new MemoryPool({}), /Expected a Device/);
});

Deno.test("Sizes are read as people write them", () => {
  const sizes = {
    "512MiB": 512 * MiB,
    " 1.5 gib ": 1.5 * GiB,
    "2G": 2 * GiB,
    "2GB": 2e9,
    "100": 100,
    "7 B": 7,
    "12.5%": 125,
  };
  for (const [text, bytes] of Object.entries(sizes)) assert.equal(parseSize("limit", text, 1000), bytes);
  for (const text of ["", "-1GiB", "1,5GiB", "1.5", "GiB", "1e3", "99999TiB", "5%"]) {
    assert.throws(() => parseSize("limit", text), RangeError, text);
  }
});

contract("Closing a pool returns its memory, and later use is refused", ({ device, newPool }) => {
  const before = device.memoryInfo().free;
  const pool = newPool();
  const buffer = pool.allocate(GiB);
  const small = pool.allocate(8);
  buffer.fill(1);
  pool.close();
  pool[Symbol.dispose]();
  assert.ok(device.memoryInfo().free > before - 64 * MiB);
  const uses = [
    () => pool.allocate(8),
    () => pool.scope(),
    () => pool.emptyCache(),
    () => small.read(),
    () => small.address,
  ];
  for (const use of uses) assert.throws(use, { name: "TypeError", message: /pool .*is closed/ });
  buffer.free();
  assert.deepEqual([pool.stats().reservedBytes, pool.stats().liveBuffers], [0, 0]);
  assert.match(pool.summary(), /closed/);
});

contractOnce("Closing a device closes what is on it", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  pool.allocate(8, stream).fill(1);
  device.close();
  for (const use of [() => pool.allocate(8), () => stream.record(), () => device.memoryInfo(), () => newPool()]) {
    assert.throws(use, { name: "TypeError", message: /closed/ });
  }
});

contract("1,000 pools open and close, and 64 are open at once", ({ newPool }) => {
  for (let i = 0; i < 1000; i++) {
    using pool = newPool();
    pool.allocate(256);
  }
  const buffers = Array.from({ length: 64 }, () => newPool().allocate(256));
  buffers.forEach((buffer, i) => buffer.fill(i));
  buffers.forEach((buffer, i) => assertFilled(buffer, i));
}, ALL_BACKENDS);
