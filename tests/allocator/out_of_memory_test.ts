import assert from "node:assert/strict";
import { loadCuda } from "../../ffi/load.ts";
import { MemoryPool } from "../../mod.ts";
import {
  ALL_BACKENDS,
  assertFilled,
  contract,
  contractOnce,
  failure,
  GiB,
  KiB,
  MiB,
  simulated,
} from "../support/contract.ts";

const SEGMENTED = ["mempool", "malloc"];

contract("A small survivor does not pin a huge block", ({ newPool }) => {
  for (const survivor of [16 * MiB, 100]) {
    using pool = newPool({ limit: "16GiB" });
    pool.allocate(10 * GiB).free();
    pool.allocate(survivor);
    assert.equal(pool.allocate(10 * GiB).byteLength, 10 * GiB);
  }
});

contract("A small survivor does not pin a huge block that is partly in use", ({ newPool }) => {
  const pool = newPool({ limit: "12GiB" });
  pool.allocate(10 * GiB).free();
  const half = pool.allocate(5 * GiB);
  pool.allocate(16 * MiB);
  half.free();
  assert.equal(pool.allocate(10 * GiB).byteLength, 10 * GiB);
}, SEGMENTED);

contract("A huge block serves a small request when nothing else can", ({ newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  pool.allocate(GiB).free();
  pool.allocate(512 * MiB);
  assert.deepEqual([pool.allocate(MiB).byteLength, pool.allocate(1).byteLength], [MiB, 1]);
});

contract("The cache does not count against the limit", ({ newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  pool.allocate(512 * MiB).free();
  pool.allocate(768 * MiB).free();
  for (const buffer of Array.from({ length: 1000 }, () => pool.allocate(900 * KiB))) buffer.free();
  assert.equal(pool.allocate(GiB).byteLength, GiB);
}, ALL_BACKENDS);

contract("A size that has been rising does not strand memory under a limit", ({ newPool }) => {
  const pool = newPool({ limit: "256MiB" });
  for (const size of [25, 28]) pool.allocate(size * MiB).free();
  pool.allocate(30 * MiB);
  assert.equal(pool.allocate(212 * MiB).byteLength, 212 * MiB);
}, ALL_BACKENDS);

contract("A small limit is filled to the byte", ({ newPool }) => {
  for (const size of [256, 300 * KiB, 3 * MiB]) {
    const pool = newPool({ limit: 8 * size });
    for (let i = 0; i < 8; i++) pool.allocate(size);
    assert.equal(failure(() => pool.allocate(1)).reason, "limit");
  }
}, SEGMENTED);

contract("The error for a limit has the figures, and the pool works afterwards", ({ device, newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const held = pool.allocate(48 * MiB);
  held.fill(3);
  const error = failure(() => pool.allocate(32 * MiB));
  const { reason, requestedBytes, liveBytes, reservedBytes, largestFreeBlock, limit } = error;
  assert.deepEqual(
    [reason, requestedBytes, liveBytes, reservedBytes, largestFreeBlock, limit],
    ["limit", 32 * MiB, 48 * MiB, 48 * MiB, 0, 64 * MiB],
  );
  assert.ok(Math.abs(error.deviceFreeBytes - device.memoryInfo().free) < 64 * MiB);
  assert.match(error.message, /32.00 MiB[^]*48.00 MiB live and 48.00 MiB reserved[^]*the limit.*at least 80.00 MiB/);
  pool.allocate(16 * MiB).fill(4);
  assertFilled(held, 3, { byteLength: MiB });
});

contractOnce("The error explains a limit that was rounded, and speaks of pinned memory as such", (env) => {
  const rounded = failure(() => env.newPool({ backend: "expandable", limit: MiB }).allocate(1));
  assert.match(rounded.message, /at least 2.00 MiB[^]*1048576 bytes is rounded down to whole pages of 2.00 MiB/);
  const { message } = failure(() => env.newPinnedPool({ limit: MiB }).allocate(2 * MiB));
  assert.match(message, /^Out of pinned host memory/);
  assert.doesNotMatch(message, /GPU|checkpoint/);
});

contract("Holes between live buffers are called fragmentation", ({ newPool }) => {
  const pool = newPool({ limit: "64MiB", initialSize: "64MiB" });
  Array.from({ length: 16 }, () => pool.allocate(4 * MiB)).forEach((buffer, i) => i % 2 && buffer.free());
  const error = failure(() => pool.allocate(8 * MiB));
  assert.deepEqual([error.reason, error.largestFreeBlock], ["fragmentation", 4 * MiB]);
  assert.match(error.message, /fragmentation: 32.00 MiB is free.*backend: "expandable"/);
}, SEGMENTED);

contractOnce("The error does not advise expandable where its pages would not fit either", ({ newPool }) => {
  const pool = newPool({ limit: 25 * MiB + 256 });
  for (const bytes of [100, 5 * MiB]) pool.allocate(bytes);
  assert.match(failure(() => pool.allocate(20 * MiB)).message, /fragmentation.*only a higher one/);
});

contract("A full GPU is blamed on live data or on its other user, and CUDA's last error is clear", (env) => {
  const { device, newPool, raw } = env;
  const pool = newPool();
  const { free, total } = device.memoryInfo();
  const most = Math.floor(free * 0.6 / MiB) * MiB;
  assert.equal(failure(() => pool.allocate(total + 1)).reason, "live-data");
  const foreign = raw((driver) => driver.malloc(most));
  assert.equal(failure(() => pool.allocate(most)).reason, "other-process");
  if (!device.simulated) assert.equal(loadCuda().runtime.cudaGetLastError(), 0);
  raw((driver) => driver.free(foreign));
  using _held = pool.allocate(most);
  assert.equal(failure(() => pool.allocate(most)).reason, "live-data");
});

contract("Idle memory is released when the GPU itself is full", ({ device, newPool, raw }) => {
  const pool = newPool();
  const ballast = raw((driver) => driver.malloc(device.memoryInfo().free - 2 * GiB));
  for (const buffer of [pool.allocate(800 * MiB), pool.allocate(800 * MiB, device.createStream())]) buffer.free();
  assert.equal(pool.allocate(1600 * MiB).byteLength, 1600 * MiB);
  raw((driver) => driver.free(ballast));
});

contract("A callback may close the pool that is short of memory", ({ device, newPool, raw }) => {
  const plain = newPool({
    limit: "8MiB",
    onOutOfMemory: () => {
      plain.close();
      return true;
    },
  });
  plain.allocate(8 * MiB);
  const guarded = newPool({ limit: "8MiB", debug: { onReport: () => guarded.close() } });
  const freed = guarded.allocate(6 * MiB);
  const { address } = freed;
  freed.free();
  raw((driver) => driver.fill(address, 0, 1, 0n));
  device.synchronize();
  for (const pool of [plain, guarded]) assert.throws(() => pool.allocate(6 * MiB), /pool is closed/);

  // An overrun of a live buffer is found later, by the last emptyCache().
  const late = newPool({ limit: "8MiB", debug: { onReport: () => late.close() } });
  const live = late.allocate(6 * MiB);
  device.synchronize();
  raw((driver) => driver.fill(live.address - 1, 0, 1, 0n));
  assert.throws(() => late.allocate(6 * MiB), /pool is closed/);
});

contractOnce("A buffer is not lost when a callback ends the scope or the wait that it was for", async (env) => {
  const pool = env.newPool({
    limit: "8MiB",
    onOutOfMemory: () => {
      scope.close();
      return true;
    },
  });
  const scope = pool.scope();
  scope.allocate(6 * MiB);
  assert.throws(() => scope.allocate(6 * MiB), /scope is closed/);

  const waiting = new AbortController();
  const guarded = env.newPool({ limit: "8MiB", debug: { onReport: () => waiting.abort() } });
  const held = guarded.allocate(6 * MiB);
  const { address } = held;
  const request = guarded.allocateAsync(6 * MiB, { signal: waiting.signal });
  held.free();
  env.raw((driver) => driver.fill(address, 0, 1, 0n));
  await assert.rejects(request, { name: "AbortError" });
  assert.deepEqual([pool, guarded].map((each) => each.stats().liveBuffers), [0, 0]);
});

Deno.test("One buffer's size is capped where the device is not", () => {
  using device = simulated({ memory: "4TiB" });
  const pool = new MemoryPool(device, { initialSize: "1TiB" });
  assert.throws(() => pool.allocate(2 ** 39), { name: "RangeError", message: /one buffer/ });
  assert.equal(pool.allocate(2 ** 39 - 256).byteLength, 2 ** 39 - 256);
});

contract("Holes smaller than a page get advice that works", ({ newPool }) => {
  const failing = newPool({ limit: "1GiB" });
  const buffers = Array.from({ length: 4000 }, () => failing.allocate(256 * KiB));
  for (const buffer of buffers.filter((_, i) => i % 2 === 0)) buffer.free();
  const { reason, message } = failure(() => failing.allocate(200 * MiB));
  assert.equal(reason, "fragmentation");
  assert.match(message, /too small for an expandable reserve to join.* allocate them first/);
  assert.doesNotMatch(message, /Use `backend/);

  const advised = newPool({ limit: "1GiB" });
  const sorted = Array.from({ length: 4000 }, () => advised.allocate(256 * KiB));
  for (const buffer of sorted.slice(2000)) buffer.free();
  advised.allocate(200 * MiB);
});

Deno.test("Holes of whole pages get the advice to use expandable, however many there are", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: 8000 * MiB, initialSize: 8000 * MiB });
  const buffers = Array.from({ length: 4000 }, () => pool.allocate(2 * MiB));
  for (const buffer of buffers.filter((_, i) => i % 2 === 0)) buffer.free();
  assert.match(failure(() => pool.allocate(3000 * MiB)).message, /Use `backend/);
});
