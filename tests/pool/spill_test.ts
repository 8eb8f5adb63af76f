import assert from "node:assert/strict";
import { MemoryPool, OutOfMemoryError } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { seededRandom } from "../../src/util/random.ts";
import { nextTurn } from "../../src/util/turn.ts";
import {
  assertFilled,
  contract,
  contractOnce,
  driverCalls,
  failing,
  failure,
  GiB,
  KiB,
  MiB,
  simulated,
} from "../support/contract.ts";

/** Layer i is full of the byte i + 1. */
function layersIn(pool, count, bytes, stream) {
  return Array.from({ length: count }, (_, i) => {
    const layer = pool.allocateSpillable(bytes, stream);
    layer.fill(i + 1);
    return layer;
  });
}

function assertIntact(layers) {
  layers.forEach((layer, i) => {
    for (let offset = 0; offset < layer.byteLength; offset += MiB) {
      assertFilled(layer, i + 1, { offset, byteLength: 8 });
    }
  });
}

function use(layer) {
  layer.hold({ readOnly: true }).free();
}

/** The bytes that an action copies to the host, and back. */
function traffic(pool, action) {
  const before = pool.stats();
  action();
  const { evictedBytes, restoredBytes } = pool.stats();
  return { out: evictedBytes - before.evictedBytes, back: restoredBytes - before.restoredBytes };
}

contract("Three times the limit keeps its bytes, in pages of both sizes", ({ device, newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const layers = [...layersIn(pool, 10, 19 * MiB + 100, device.createStream())];
  for (let pass = 0; pass < 3; pass++) assertIntact(layers);
  const { peakReservedBytes, requestedBytes, spilledBytes, liveBuffers } = pool.stats();
  assert.ok(peakReservedBytes <= 64 * MiB);
  assert.deepEqual([requestedBytes + spilledBytes, liveBuffers], [10 * (19 * MiB + 100), 10]);
  for (const layer of layers) layer.free();
  pool.emptyCache();
  assert.deepEqual([pool.stats().reservedBytes, pool.stats().stagingBytes, pool.stats().spilledBytes], [0, 0, 0]);
});

contract("Spilling works on a full GPU too, and between frames of different sizes", ({ newPool, leaveFree }) => {
  using _ballast = leaveFree(1536 * MiB);
  const pool = newPool();
  const layers = [...layersIn(pool, 1, 1024 * MiB)];
  for (let i = 1; i < 100; i++) {
    layers.push(pool.allocateSpillable(10 * MiB));
    layers[i].fill(i + 1);
  }
  for (let pass = 0; pass < 2; pass++) {
    layers.forEach((layer, i) => assertFilled(layer, i + 1, { offset: layer.byteLength - 8 }));
  }
  assert.ok(pool.stats().restoredBytes > 0);
});

contract("With room to spare nothing is copied, and nothing is pinned", ({ newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  pool.allocate(60 * MiB).free();
  const layers = layersIn(pool, 3, 20 * MiB);
  assertIntact(layers);
  const { evictedBytes, restoredBytes, stagingBytes } = pool.stats();
  assert.deepEqual([evictedBytes, restoredBytes, stagingBytes, ...layers.map(({ resident }) => resident)], [
    0,
    0,
    0,
    true,
    true,
    true,
  ]);
});

for (const ratio of [1.25, 2, 4]) {
  Deno.test(`In a cycle of ${ratio} times the limit, little more than the excess crosses the bus [simulated]`, () => {
    using device = simulated();
    const total = 64 * 128 * MiB;
    const pool = new MemoryPool(device, { limit: Math.floor(total / ratio) });
    const layers = layersIn(pool, 64, 128 * MiB);
    const pass = () =>
      layers.forEach((layer) => {
        using _activations = pool.allocate(8 * MiB);
        use(layer);
      });
    for (let i = 0; i < 4; i++) pass();
    const { out, back } = traffic(pool, pass);
    assert.ok(out < total / 50 && back < 1.1 * (total - total / ratio), `${out} out, ${back} back`);
    use(layers[0]);
    assert.ok(layers[1].resident, "the next is fetched ahead");
    assert.ok(layers.filter(({ resident }) => resident).length < 8, "the others each give up a share");
  });
}

for (const [order, step, mostPinned] of [["in the order of loading", 1, 1.08], ["in another order", 17, 1.13]]) {
  Deno.test(`Layers that run ${order} pin little more than the excess [simulated]`, () => {
    using device = simulated();
    const total = 63 * 128 * MiB;
    const pool = new MemoryPool(device, { limit: Math.floor(total / 1.25) });
    const layers = layersIn(pool, 63, 128 * MiB);
    for (let i = 0; i < 6 * 63; i++) {
      using _activations = pool.allocate(8 * MiB);
      use(layers[i * step % 63]);
    }
    const pinned = pool.stats().stagingBytes / (total / 5);
    assert.ok(pinned < mostPinned, `${pinned} times the excess`);
  });
}

Deno.test("Experts that are picked at random are kept by how often they are [simulated]", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: "32MiB" });
  const experts = layersIn(pool, 64, 2 * MiB);
  const random = seededRandom(1);
  // Nine picks in ten are of every eighth, and all of those fit.
  const pick = () => use(experts[random(10) > 0 ? 8 * random(8) : random(64)]);
  for (let i = 0; i < 3000; i++) pick();
  const { back } = traffic(pool, () => Array.from({ length: 1000 }, pick));
  assert.ok(back / (2 * MiB) < 150, `${back / (2 * MiB)} misses`);
});

contract("A plain request evicts before onPressure is called, and never in vain", ({ newPool }) => {
  const shortfalls = [];
  const pool = newPool({ limit: "64MiB", onPressure: (bytes) => shortfalls.push(bytes) });
  const layers = layersIn(pool, 3, 20 * MiB);
  assert.equal(pool.tryAllocate(30 * MiB), null, "tryAllocate copies nothing");
  {
    using _held = layers[0].hold();
    assert.match(failure(() => pool.allocate(50 * MiB)).message, /stay on the GPU while they are held/);
    assert.deepEqual([pool.stats().evictedBytes, shortfalls], [0, [6 * MiB]]);
  }
  pool.allocate(64 * MiB).free();
  assert.deepEqual([pool.stats().spilledBytes, shortfalls.length], [60 * MiB, 1]);
  assertIntact(layers);
  assertIntact(layers);
  assert.deepEqual(layers.map(({ resident }) => resident), [true, true, true]);
  assert.notEqual(pool.tryAllocate(30 * MiB), null, "but it takes what the host has already");
});

contract("allocateAsync and prefetch pin one page in each turn of the event loop", async ({ device, newPool }) => {
  const pool = newPool({ limit: "256MiB", onPressure: assert.fail });
  const layers = layersIn(pool, 4, 64 * MiB);
  const { driver } = device.context;
  let pins = 0;
  async function mostPinsInTurn(isDone) {
    let most = 0;
    for (; !isDone(); pins = 0) {
      await nextTurn();
      most = Math.max(most, pins);
    }
    return most;
  }
  driver.hostAlloc = (bytes) => ++pins && Object.getPrototypeOf(driver).hostAlloc.call(driver, bytes);
  try {
    let plain;
    pool.allocateAsync(128 * MiB).then((buffer) => plain = buffer);
    assert.ok(await mostPinsInTurn(() => plain !== undefined) <= 2);
    const away = layers.find(({ resident }) => !resident);
    const before = pool.stats().restoredBytes;
    away.prefetch();
    assert.ok(away.resident);
    const { storage } = away.constructor.viewOf(away);
    assert.ok(await mostPinsInTurn(() => storage.missingBytes === 0) <= 2);
    assert.ok(pool.stats().restoredBytes > before);
  } finally {
    delete driver.hostAlloc;
  }
  assertIntact(layers);
});

contract("A launch brings back all that its kernel or graph uses, or throws", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "4MiB" });
  const stream = device.createStream();
  const [a, b, c] = [0, 0, 0].map(() => pool.allocateSpillable(4, stream));
  const blend = (target, source) => probes.blend.launch({ grid: 1, block: 1 }, target, source, 1, 100);
  [a, b, c].forEach((buffer, i) => buffer.write(Uint32Array.of(i)));
  const graphs = [[a, b], [b, c], [c, a]].map((pair) => stream.capture(() => blend(...pair)));
  const tooLarge = stream.capture(() => [a, b].forEach((target) => blend(target, c)));
  const expected = [0, 1, 2];
  for (let round = 0; round < 3; round++) {
    graphs.forEach((graph, i) => {
      graph.launch(round === 1 ? device.defaultStream : stream);
      expected[i] = 31 * expected[i] + expected[(i + 1) % 3] + 1;
    });
    assert.deepEqual(traffic(pool, () => failure(() => tooLarge.launch())), { out: 0, back: 0 });
  }
  assert.deepEqual([a, b, c].map((buffer) => buffer.read(new Uint32Array(1))[0]), expected);
});

contract("hold() gives an address that does not change, and its work is waited for", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "4MiB" });
  const stream = device.createStream();
  const x = pool.allocateSpillable(KiB);
  const addresses = new Set();
  const stamp = (tag) => {
    using held = x.subarray(8).hold({ stream });
    addresses.add(held.address);
    probes.stampAt.launch({ grid: 1, block: 1, stream }, held.address, 1, tag, 2000);
  };
  const graph = stream.capture(() => stamp(9));
  for (const [tag, write] of [[1, stamp], [9, () => graph.launch()], [2, stamp]]) {
    write(tag);
    {
      using plain = pool.allocate(4 * MiB);
      plain.fill(0);
      assert.equal(x.resident, false);
    }
    assert.equal(x.read(new Uint32Array(1), { offset: 8 })[0], tag);
  }
  assert.equal(addresses.size, 1);
  using readOnly = x.hold({ readOnly: true });
  for (const misuse of [() => x.pointer, () => x.subarray(4).address]) assert.throws(misuse, /Use hold\(\)/);
  assert.throws(() => readOnly.fill(0), /held with readOnly/);
  assert.throws(() => x.hold({ readonly: true }), /Unknown option "readonly"/);
  x.free();
  assert.equal(readOnly.read(new Uint32Array(1), { offset: 8 })[0], 2, "a hold outlives its buffer");
});

contract("A full spillLimit, a host that will pin no more and a failed copy lose nothing", ({ device, newPool }) => {
  const pool = newPool({ limit: "8MiB", spillLimit: "6MiB" });
  const layers = layersIn(pool, 4, 2 * MiB);
  {
    using _ = failing(device, "hostAlloc", { code: 2 });
    assert.match(failure(() => pool.allocateSpillable(MiB)).message, /the system would not pin more/);
  }
  {
    using _ = failing(device, "copy");
    assert.throws(() => pool.allocate(2 * MiB), /copy was made to fail/);
  }
  assert.match(
    failure(() => pool.allocate(8 * MiB)).message,
    /Spilling would make room, but the spillLimit of 6.00 MiB/,
  );
  assert.equal(pool.stats().evictedBytes, 0);
  for (let i = 4; i < 7; i++) (layers[i] = pool.allocateSpillable(2 * MiB)).fill(i + 1);
  assert.match(failure(() => pool.allocateSpillable(1)).message, /Cannot spill 2.00 MiB more.*spillLimit is 6.00 MiB/);
  // Both sides are full now.
  for (let pass = 0; pass < 3; pass++) assertIntact(layers);
  assert.ok(pool.stats().stagingBytes <= 6 * MiB);
  assert.throws(() => newPool({ spillLimit: "lots" }), /spillLimit/);
  assert.throws(() => pool.allocateSpillable(9 * MiB), OutOfMemoryError);
});

contract("Lowering the limit evicts", ({ newPool }) => {
  const pool = newPool();
  const layers = layersIn(pool, 4, 16 * MiB);
  pool.setLimit("32MiB");
  assert.equal(pool.stats().reservedBytes, 32 * MiB);
  assertIntact(layers);
});

contract("A pool with spilled and sparse buffers sleeps and wakes", async ({ newPool }) => {
  const pool = newPool({ limit: "48MiB" });
  const layers = layersIn(pool, 5, 18 * MiB);
  const sparse = pool.allocateSparse(GiB);
  const part = { offset: 100 * MiB, byteLength: 2 * MiB };
  sparse.commit(part.offset, part.offset + 1);
  sparse.fill(9, part);
  assertIntact(layers);
  await pool.sleep();
  assert.deepEqual([pool.stats().reservedBytes, layers[4].resident], [0, false]);
  assert.throws(() => layers[0].hold(), /asleep/);
  layers.pop().free();
  await pool.wake();
  assertIntact(layers);
  assertFilled(sparse, 9, part);
}, ["expandable"]);

contractOnce("Spilling shows in the summary, a snapshot and the report", async ({ newPool }) => {
  const reports = [];
  const pool = newPool({ limit: "32MiB", history: true, debug: { onReport: (report) => reports.push(report) } });
  const layers = layersIn(pool, 4, 16 * MiB);
  for (const layer of layers) layer.label = "weights";
  assertIntact(layers);
  assert.match(pool.summary(), /Spilled to the host +32.00 MiB\n +evicted so far .*\n +restored so far/);
  const snapshot = pool.snapshot();
  assert.deepEqual(
    snapshot.gpupool.spilled.map((each) => [each.user_metadata, each.spilled_size]),
    Array(2).fill(["weights", 16 * MiB]),
  );
  const recording = await readRecording(new TextEncoder().encode(JSON.stringify(snapshot)));
  assert.match(recording.notes.join(), /32.00 MiB more was spilled to the host, including 32.00 MiB of "weights"/);
  const { peakLiveBytes, peakReservedBytes } = analyze(recording);
  assert.deepEqual([peakLiveBytes, peakReservedBytes, pool.bytesByLabel()], [32 * MiB, 32 * MiB, {
    weights: 32 * MiB,
  }]);
  pool.close();
  assert.match(reports.map(({ message }) => message).join(), /4 buffers/);
});

contractOnce("The out-of-memory error suggests spilling only where it could help", ({ newPool }) => {
  const pool = newPool({ limit: "8MiB" });
  pool.allocate(6 * MiB);
  assert.match(failure(() => pool.allocate(6 * MiB)).message, /allocateSpillable/);
  assert.doesNotMatch(failure(() => pool.allocate(9 * MiB)).message, /allocateSpillable/);
});

contractOnce("A use of a buffer that is on the GPU makes no call but its own", ({ device, newPool }) => {
  const [x] = layersIn(newPool(), 1, 40 * MiB);
  assert.deepEqual(driverCalls(device, () => x.fill(1)), ["fill"]);
});

Deno.test("The peak of requested bytes is exact when gigabytes of pages are padding", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const all = Array.from({ length: 1100 }, () => pool.allocateSpillable(3));
  all.pop().free();
  assert.equal(pool.stats().peakRequestedBytes, 3300);
});
