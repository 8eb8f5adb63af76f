// One test for each rule of how `mempool` and `malloc` grow and split. Each fails if its rule is taken out.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { GiB, KiB, MiB, simulated } from "../support/contract.ts";

function rule(name, options, body) {
  Deno.test(`${name} [simulated]`, () => {
    using device = simulated();
    const pool = new MemoryPool(device, options);
    const segments = () => pool.snapshot().segments.map((segment) => segment.total_size / MiB).sort((a, b) => a - b);
    body({ device, pool, segments, cycle: (size) => pool.allocate(size * MiB).free() });
  });
}

for (const [limit, expected] of [[800, [400]], [799, [300, 400]]]) {
  rule(`An idle segment is split only if it fits between the peak and the limit of ${limit}`, {
    backend: "malloc",
    limit: limit * MiB,
  }, ({ pool, segments, cycle }) => {
    cycle(400);
    pool.allocate(300 * MiB);
    assert.deepEqual(segments(), expected);
  });
}

rule("A segment stops being split once the peak has risen too far for it", { backend: "malloc", limit: GiB }, (env) => {
  env.cycle(200);
  const [a, b] = [env.pool.allocate(100 * MiB), env.pool.allocate(100 * MiB)];
  env.cycle(800);
  [a, b].forEach((buffer) => buffer.free());
  env.cycle(100);
  assert.ok(env.segments().includes(100), "200 MiB no longer fits beside a peak of 1000");
});

rule("A pool is filled with small buffers from slabs, past the budget", { limit: "256MiB" }, ({ pool }) => {
  for (let i = 0; i < 4096; i++) pool.allocate(64 * KiB);
  assert.equal(pool.stats().backendCalls, 128);
});

for (const [size, expected] of [[16, [1024]], [15, [15, 1024]]]) {
  rule(
    `A request of ${size} MiB pins a segment only if that is at most 64 times as large`,
    { backend: "malloc" },
    (env) => {
      env.cycle(1024);
      env.pool.allocate(size * MiB);
      assert.deepEqual(env.segments(), expected);
    },
  );
}

rule("A much smaller request takes a hole in a huge segment when there is no other room", {
  backend: "malloc",
  limit: "2GiB",
}, ({ pool, segments, cycle }) => {
  cycle(1024);
  [1000, 1024, 1].forEach((size) => pool.allocate(size * MiB));
  assert.deepEqual(segments(), [1024, 1024]);
});

for (const [limit, expected] of [["8GiB", [20, 64]], [8 * GiB - 1, [20, 40]]]) {
  rule(`After its first 32 MiB, mempool grows in whole steps if a limit of ${limit} holds 256`, { limit }, (env) => {
    [20, 40].forEach((size) => env.pool.allocate(size * MiB));
    assert.deepEqual(env.segments(), expected);
  });
}

rule("A segment is made for up to eight requests, and up to a sixteenth of the reserve", {}, ({ pool, segments }) => {
  [4096, 20, 150].forEach((size) => pool.allocate(size * MiB));
  assert.deepEqual(segments(), [160, 256, 4096]);
});

rule("Idle segments that a request has outgrown go back, but only past the peak", {}, ({ pool, segments, cycle }) => {
  cycle(1024);
  pool.emptyCache();
  [64, 128].forEach(cycle);
  assert.deepEqual(segments(), [64, 128]);
  cycle(1024);
  assert.deepEqual(segments(), [1024]);
});

rule("A request that is too small for an idle segment does not send it back", {}, ({ pool, segments, cycle }) => {
  cycle(4096);
  pool.allocate(32 * MiB);
  assert.ok(segments().includes(4096));
});

for (const [limit, expected] of [[undefined, [100, 101, 204]], ["8GiB", [100, 101, 102]]]) {
  rule(
    `Past twice the peak, malloc doubles a segment if the limit is ${limit}`,
    { backend: "malloc", limit },
    (env) => {
      [100, 101, 102].forEach(env.cycle);
      assert.deepEqual(env.segments(), expected);
    },
  );
}

rule("A segment of up to 32 MiB takes any request", {}, ({ pool, segments, cycle }) => {
  cycle(32);
  pool.allocate(256);
  assert.deepEqual(segments(), [32]);
});

for (const [size, expected] of [[2048, [4096]], [2047, [2047, 4096]]]) {
  rule(`A request of ${size} MiB pins a segment only if it strands at most an eighth of the limit`, {
    backend: "malloc",
    limit: "16GiB",
  }, ({ pool, segments, cycle }) => {
    cycle(4096);
    pool.allocate(size * MiB);
    assert.deepEqual(segments(), expected);
  });
}

rule("Under a small limit, a slab takes a sixty-fourth of it", { limit: "16MiB" }, ({ pool }) => {
  pool.allocate(256);
  assert.equal(pool.stats().reservedBytes, 256 * KiB);
});

rule("In a capture, malloc splits a segment that it can neither afford to split nor release", {
  backend: "malloc",
  limit: "100MiB",
}, ({ device, pool, segments }) => {
  const stream = device.createStream();
  pool.allocate(80 * MiB, stream).free();
  stream.capture(() => pool.allocate(30 * MiB, stream));
  assert.deepEqual(segments(), [80]);
});

rule("A graph's temporary does not close its segment to others", { limit: "100MiB" }, ({ device, pool, segments }) => {
  const stream = device.createStream();
  pool.allocate(30 * MiB, stream).free();
  stream.capture(() => {
    using _temporary = pool.allocate(2 * MiB, stream);
    pool.allocate(69 * MiB, stream);
  });
  pool.allocate(20 * MiB, stream);
  assert.deepEqual(segments(), [30, 69]);
});

rule("A request that failed counts towards the peak, so that its retry finds no segment split", {
  backend: "malloc",
  limit: "1000MiB",
}, ({ pool, segments, cycle }) => {
  cycle(200);
  const pin = pool.allocate(100 * MiB);
  assert.throws(() => pool.allocate(850 * MiB), /fragmentation/);
  pin.free();
  pool.allocate(100 * MiB);
  pool.allocate(850 * MiB);
  assert.deepEqual(segments(), [100, 850]);
});

rule("Once the budget is overspent, a slab goes back as soon as it is empty", { limit: "256MiB" }, ({ pool }) => {
  const small = pool.allocate(256);
  pool.allocate(254 * MiB);
  small.free();
  assert.equal(pool.stats().small.reservedBytes, 0);
});
