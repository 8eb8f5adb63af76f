// Reading a pool changes nothing in it.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { contract, DEVICE_BACKENDS, MiB, simulated } from "../support/contract.ts";

const READERS = ["stats", "summary", "snapshot"];

contract("Reading a pool does not merge its small blocks", ({ newPool }) => {
  const [unread, ...read] = [undefined, ...READERS].map((reader) => {
    const pool = newPool();
    const row = [0, 1, 2].map(() => pool.allocate(256));
    const base = row[0].address;
    for (const buffer of row.slice(0, 2)) buffer.free();
    pool[reader]?.();
    return pool.allocate(512).address - base;
  });
  assert.deepEqual(read, READERS.map(() => unread));
});

contract("What is read counts the merges and the finished frees that the pool has yet to see to", (env) => {
  const pool = env.newPool({ limit: "256MiB" });
  const other = env.device.createStream();
  const row = Array.from({ length: 4 }, () => pool.allocate(MiB / 2));
  row[2].recordStream(other);
  for (const buffer of row.slice(0, 3)) buffer.free();
  env.device.synchronize();
  const { pendingBytes, largestFreeBlock } = pool.stats();
  const [{ blocks }] = pool.snapshot().segments;
  assert.deepEqual([pendingBytes, largestFreeBlock], [0, 1.5 * MiB]);
  assert.deepEqual(blocks.map(({ size, state }) => [size / MiB, state]), [[1.5, "inactive"], [
    0.5,
    "active_allocated",
  ]]);
  row[3].free();
  assert.match(pool.summary(), /fragmented.* 0 B\n.*idle.* 2.00 MiB/);
});

function addresses(backend, seed, reading) {
  using device = simulated({ seed });
  const pool = new MemoryPool(device, { backend });
  const random = seededRandom(seed);
  const live = [];
  const seen = [];
  const streams = [device.createStream(), device.createStream(), device.createStream()];
  for (let step = 0; step < 300; step++) {
    const buffer = pool.allocate(1 + random(random(2) ? 2000 : 8 * MiB), streams[random(3)]);
    buffer.fill(1, { byteLength: 1, stream: streams[random(3)] });
    seen.push(buffer.address);
    if (live.push(buffer) > 12) live.splice(random(12), 1)[0].free();
    if (random(10) === 0) streams[random(3)].synchronize();
    if (reading) pool[READERS[step % 3]]();
  }
  return seen;
}

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`A program gets the same addresses whether or not it reads its pool [simulated, ${backend}]`, () => {
    for (let seed = 0; seed < 3; seed++) {
      assert.deepEqual(addresses(backend, seed, true), addresses(backend, seed, false));
    }
  });
}

Deno.test("A loop that only reads the statistics still sees simulated work finish", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const buffer = pool.allocate(256);
  buffer.fill(1, { stream: device.createStream() });
  buffer.free();
  let reads = 0;
  while (pool.stats().pendingBytes > 0) assert.ok(++reads < 10_000);
  assert.ok(reads > 0);
});

contract("A graph's temporaries have their sizes in a snapshot", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const held = () =>
    pool.snapshot().segments.flatMap(({ blocks }) => blocks).filter(({ state }) => state !== "inactive")
      .map((block) => block.requested_size).sort((a, b) => a - b);
  stream.capture(() => {
    [pool.allocate(1024, stream), pool.allocate(4 * 2 ** 20, stream)].forEach((buffer) => buffer.free());
    assert.deepEqual(held(), [1024, 4 * 2 ** 20]);
  });
  assert.deepEqual(held(), [1024, 4 * 2 ** 20]);
});

Deno.test("A smaller request in the same unit does not lower the peak of requested bytes", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const peaks = [200, 100, 250].map((bytes) => {
    pool.allocate(bytes).free();
    return pool.stats().peakRequestedBytes;
  });
  assert.deepEqual(peaks, [200, 200, 250]);
});
