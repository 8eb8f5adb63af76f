// `expandable` joins free pages through alias mappings.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { Layout } from "../../src/tools/analysis/layout.ts";
import { coreOf } from "../../src/pool/pool.ts";
import { AliasCache, MOST_ALIASED, MOST_MAPPINGS } from "../../src/vm/aliases.ts";
import { VirtualRange } from "../../src/vm/virtual_range.ts";
import { seededRandom } from "../../src/util/random.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { assertFilled, contract, contractOnce, driverCalls, GiB, KiB, MiB, simulated } from "../support/contract.ts";
import { assertNoSharedBytes, checkPools } from "../support/invariants.ts";

const backend = "expandable";
const aliasing = (name, body) => contract(name, body, [backend]);
const ends = ({ byteLength }) => [{ byteLength: 256 }, { offset: byteLength - 256 }];

/** Under such a limit, every page is of the least size. */
const FINE = { limit: "2GiB" };

/** Leaves three holes of 16 MiB between live buffers, in 96 MiB. */
function makeHoles(pool, stream) {
  const row = Array.from({ length: 6 }, () => pool.allocate(16 * MiB, stream));
  return row.filter((buffer, i) => i % 2 === 1 || buffer.free());
}

aliasing("Free pages are aliased instead of growing, and go home when the alias is freed", ({ device, newPool }) => {
  const pool = newPool(FINE);
  const [neighbour] = makeHoles(pool);
  const home = neighbour.address - 16 * MiB;
  const alias = pool.allocate(40 * MiB);
  const { address } = alias;
  assert.deepEqual([pool.stats().reservedBytes, pool.stats().pageMoves], [96 * MiB, 20]);
  alias.free();
  const calls = driverCalls(device, () => {
    const row = [0, 1, 2].map(() => pool.allocate(16 * MiB));
    assert.ok(row.some((buffer) => buffer.address === home));
    for (const buffer of row) buffer.free();
    for (const size of [40, 20]) {
      using again = pool.allocate(size * MiB);
      assert.equal(again.address, address, "its mapping is still mapped");
    }
  });
  assert.deepEqual(calls, []);
});

aliasing("The reserve grows by only what the free pages fall short of", ({ newPool }) => {
  const pool = newPool(FINE);
  makeHoles(pool);
  pool.allocate(100 * MiB);
  assert.equal(pool.stats().reservedBytes, 148 * MiB);
});

aliasing("Holes of under 6% of the peak are not worth an alias", ({ newPool }) => {
  for (const [size, lent] of [[290, false], [230, true]]) {
    using pool = newPool({ limit: "2GiB" });
    const hole = pool.allocate(16 * MiB);
    pool.allocate(2 * MiB);
    hole.free();
    pool.allocate(size * MiB);
    assert.equal(pool.stats().pageMoves > 0, lent);
  }
});

Deno.test("A page is at most 1/32 of the peak, 1/8 of a young heap's, and 1/1024 of the limit", () => {
  const cases = [[16, "64GiB", 2], [128, "64GiB", 16], [512, "64GiB", 16], [1536, "64GiB", 48], [2048, "4GiB", 4], [
    16384,
    "64GiB",
    64,
  ]];
  for (const [peak, limit, page] of cases) {
    using device = simulated();
    new MemoryPool(device, { backend, limit }).allocate(peak * MiB);
    assert.equal(device.context.driver.census().pages, peak / page);
  }
});

Deno.test("With no limit, pages are twice as large until half of the GPU is taken", () => {
  using device = simulated({ memory: "64GiB" });
  const pool = new MemoryPool(device, { backend });
  const { space } = device.context.driver.machine;
  const pageOf = (bytes) => space.find(pool.allocate(bytes).address, 1).bytes / MiB;
  assert.deepEqual([16 * GiB, 16 * GiB, GiB].map(pageOf), [128, 128, 64]);
});

/** Leaves 200 MiB of pages, with a hole of 20 MiB at each end. */
function holesAtBothEnds(pool) {
  const [first, middle, last] = [20, 160, 20].map((size) => pool.allocate(size * MiB));
  first.free();
  last.free();
  return middle;
}

Deno.test("Free pages are aliased if the driver refuses growth that the slack allows", () => {
  using device = simulated({ memory: "1GiB" });
  const { driver } = device.context;
  device.context.call(() => driver.malloc(824 * MiB));
  const memoryInfo = driver.memoryInfo.bind(driver);
  driver.memoryInfo = () => ({ ...memoryInfo(), free: memoryInfo().free + 2 * MiB });
  const pool = new MemoryPool(device, { backend });
  holesAtBothEnds(pool);
  pool.allocate(21 * MiB);
  assert.equal(pool.stats().reservedBytes, 200 * MiB);
});

Deno.test("So they are in graph memory, if the limit does", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend, limit: 200 * MiB });
  device.createStream().capture(() => {
    using _ = holesAtBothEnds(pool);
    pool.allocate(24 * MiB).free();
  }, { memory: pool.graphMemory() });
  assert.equal(pool.stats().reservedBytes, 200 * MiB);
});

Deno.test("A request's pages end where it does, so that freeing it leaves them whole", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend });
  pool.allocate(4 * GiB);
  const row = [70, 150, 46, 90].map((size) => pool.allocate(size * MiB));
  row[0].free();
  row[2].free();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 4 * GiB + 240 * MiB);
});

Deno.test("A request that takes several pages gets them of about one size", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend });
  pool.allocate(4 * GiB);
  const { address } = pool.allocate(142 * MiB);
  const { space } = device.context.driver.machine;
  assert.deepEqual([0, 141].map((offset) => space.find(address + offset * MiB, 1).bytes / MiB), [72, 70]);
});

Deno.test("A mapping is never offered for more than its addresses hold, nor extended past them", () => {
  using device = simulated();
  const { pager } = coreOf(new MemoryPool(device, { backend })).memory;
  const range = VirtualRange.reserve(pager, 32 * MiB);
  range.commit(range.base, range.base + range.bytes, 2 * MiB);
  const stretch = (start, end) => ({ range, start: range.base + start * MiB, end: range.base + end * MiB });
  const cache = new AliasCache(pager);
  // It has addresses for 8 MiB, and pages in 6. Only the last page is free.
  const window = cache.extend(cache.open([stretch(0, 2)]), [stretch(4, 6), stretch(8, 10)]);
  const hole = stretch(8, 10);
  const free = { at: (address) => address >= hole.start && address < hole.end ? hole : undefined };
  assert.deepEqual([4, 6].map((size) => cache.find(size * MiB, free)?.pieces.length), [1, undefined]);
  assert.deepEqual(driverCalls(device, () => assert.equal(cache.extend(window, [stretch(12, 16)]), undefined)), []);
  window.mapping.close();
  range.close();
});

Deno.test("A small request grows the pool by up to 16 MiB, and by no more than the slack", () => {
  for (const [peak, step] of [[16, 2], [160, 12], [4096, 16]]) {
    using device = simulated();
    const pool = new MemoryPool(device, { backend });
    pool.allocate(peak * MiB);
    pool.allocate(MiB);
    assert.equal(pool.stats().reservedBytes, (peak + step) * MiB);
  }
});

aliasing(
  "A larger request adds to a cached mapping, and maps only the pages that that lacks",
  ({ device, newPool }) => {
    const pool = newPool(FINE);
    const kept = makeHoles(pool);
    for (const buffer of kept) buffer.fill(9);
    const first = pool.allocate(24 * MiB);
    const { address } = first;
    first.free();
    let larger;
    const calls = driverCalls(device, () => larger = pool.allocate(44 * MiB));
    assert.deepEqual([larger.address, pool.stats().pageMoves, calls.includes("reserveRange")], [address, 22, false]);
    const words = Uint32Array.from({ length: larger.byteLength / 4 }, (_, i) => i);
    larger.write(words);
    assert.equal(larger.read(new Uint32Array(words.length)).findIndex((word, i) => word !== i), -1);
    for (const buffer of kept) assertFilled(buffer, 9);
  },
);

Deno.test("An alias may begin in the longest part of a page, and end in the next longest, wherever those are", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend, limit: "24MiB", initialSize: "24MiB" });
  // The holes are 0 to 8, 10.25 to 14, and 16 to 19.75 MiB.
  const row = [8, 2.25, 3.75, 2, 3.75, 4.25].map((size) => pool.allocate(size * MiB));
  row.forEach((buffer, i) => i % 2 || buffer.free());
  const all = pool.allocate(15.5 * MiB);
  assertNoSharedBytes(device, [all, row[1], row[3], row[5]]);
});

aliasing("An empty slab stays in its place while free pages can be aliased", ({ newPool }) => {
  const pool = newPool(FINE);
  const small = pool.allocate(KiB);
  makeHoles(pool);
  small.free();
  pool.allocate(40 * MiB);
  assert.equal(pool.stats().small.reservedBytes, 2 * MiB);
  pool.allocate(10 * MiB);
  assert.deepEqual([pool.stats().small.reservedBytes, pool.stats().reservedBytes], [0, 98 * MiB]);
});

aliasing(
  "An alias's bytes are written after the last owner's, and before the next one's",
  ({ device, newPool, probes }) => {
    const pool = newPool({ limit: "96MiB" });
    const [a, b] = [device.createStream(), device.createStream()];
    makeHoles(pool, a);
    const alias = pool.allocate(48 * MiB, a);
    const copy = newPool().allocate(48 * MiB, b);
    alias.fill(1);
    b.wait(a.record());
    probes.busy(b, 50);
    copy.copyFrom(alias);
    alias.free();
    const next = [0, 1, 2].map(() => pool.allocate(16 * MiB, a));
    for (const buffer of next) buffer.fill(2);
    a.synchronize();
    assertFilled(copy, 1);
    for (const buffer of next) assertFilled(buffer, 2);
  },
);

aliasing("A graph keeps its alias, mapping and all, until it is closed", ({ device, newPool }) => {
  const pool = newPool(FINE);
  const stream = device.createStream();
  const out = pool.allocate(256, stream);
  makeHoles(pool, stream);
  const graph = stream.capture(() => {
    using alias = pool.allocate(48 * MiB, stream);
    alias.fill(7);
    out.copyFrom(alias, { sourceOffset: 40 * MiB, byteLength: 256 });
  });
  assert.ok(pool.stats().pageMoves > 0);
  pool.emptyCache();
  const outside = pool.allocate(16 * MiB, stream);
  outside.fill(9);
  graph.launch();
  assertFilled(out, 7);
  assertFilled(outside, 9);
  graph.close();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 66 * MiB);
});

aliasing("emptyCache() gives back pages that a mapping in use has mapped too", ({ device, newPool }) => {
  const pool = newPool(FINE);
  makeHoles(pool);
  pool.allocate(48 * MiB).free();
  const alias = pool.allocate(20 * MiB);
  alias.fill(3);
  const { free } = device.memoryInfo();
  pool.emptyCache();
  assert.equal(device.memoryInfo().free, free + 28 * MiB);
  assertFilled(alias, 3);
  alias.free();
  pool.allocate(48 * MiB).fill(4);
  device.synchronize();
});

aliasing("A snapshot and its history show aliased memory once, where its buffer is", async ({ newPool }) => {
  const pool = newPool({ history: true });
  makeHoles(pool);
  pool.allocate(40 * MiB).free();
  const alias = pool.allocate(36 * MiB + 1);
  const snapshot = pool.snapshot();
  const sum = (key) => snapshot.segments.reduce((bytes, segment) => bytes + segment[key], 0);
  assert.deepEqual([sum("total_size"), sum("requested_size")], [96 * MiB, 84 * MiB + 1]);
  const block = snapshot.segments.flatMap((segment) => segment.blocks).find(({ address }) => address === alias.address);
  assert.deepEqual([block.state, block.requested_size], ["active_allocated", 36 * MiB + 1]);

  const recording = await readRecording(new TextEncoder().encode(JSON.stringify(snapshot)));
  assert.equal(analyze(recording).peakReservedBytes, 96 * MiB);
  const { table } = analyze(recording);
  const { address, bytes } = table.segments;
  assert.deepEqual(
    Array.from(new Layout(table, table.lastMoment).segments, (row) => [address[row], bytes[row]]),
    snapshot.segments.map(({ address, total_size }) => [address, total_size]),
  );
});

Deno.test("If the free pages add up to a request it is served, with a bounded number of views and addresses", () => {
  using device = simulated();
  const limit = 128 * MiB;
  const pool = new MemoryPool(device, { backend, limit });
  const random = seededRandom(4);
  const live = [];
  const streams = [device.createStream(), device.createStream()];
  const { driver } = device.context;
  let mostAddresses = 0;
  for (let i = 0; i < 5000; i++) {
    const bytes = 2 * MiB * (1 + random(24));
    while (pool.stats().requestedBytes + bytes > limit) live.splice(random(live.length), 1)[0].buffer.free();
    const buffer = pool.allocate(bytes, streams[random(10) >> 3]);
    for (const end of ends(buffer)) buffer.fill(i % 256, end);
    live.push({ buffer, tag: i % 256 });
    if (i % 1000 === 999) {
      for (const { buffer, tag } of live) for (const end of ends(buffer)) assertFilled(buffer, tag, end);
    }
    const { ranges, addresses } = driver.census();
    mostAddresses = Math.max(mostAddresses, addresses);
    assert.ok(
      ranges <= 1 + 2 * MOST_MAPPINGS && addresses <= (2 + 2 * MOST_ALIASED) * limit,
      `${ranges}, ${addresses}`,
    );
  }
  assert.ok(mostAddresses > MOST_ALIASED * limit, `the bound was not reached: ${mostAddresses / limit}`);
  checkPools(device);
});

aliasing("A mapping that has a page twice never gives one buffer the same bytes twice", ({ device, newPool }) => {
  const pool = newPool({ limit: "16MiB", initialSize: "14MiB" });
  const [before, wedge, after] = [4.5, 1, 6.5, 2].map((size) => pool.allocate(size * MiB));
  before.free();
  after.free();
  // It begins in the wedge's page, and ends in it too.
  pool.allocate(11 * MiB).free();
  assert.equal(pool.stats().pageMoves, 7);
  wedge.free();
  const words = Uint32Array.from({ length: 13 * MiB / 4 }, (_, i) => i);
  const buffer = pool.allocate(words.byteLength);
  buffer.write(words);
  assert.equal(buffer.read(new Uint32Array(words.length)).findIndex((word, i) => word !== i), -1);
  checkPools(device);
});

Deno.test("Whatever the sizes, no byte of a page is in live buffers twice", () => {
  for (let seed = 0; seed < 60; seed++) {
    using device = simulated();
    const pool = new MemoryPool(device, { backend, limit: 24 * MiB });
    const random = seededRandom(seed);
    const live = [];
    for (let i = 0; i < 300; i++) {
      const buffer = pool.tryAllocate(random(2) ? 1 + random(MiB / 2) : MiB + random(Math.floor(14.4 * MiB)));
      if (buffer !== null) live.push(buffer);
      assertNoSharedBytes(device, live);
      const frees = random(buffer === null ? 6 : live.length > 8 ? 3 : 2);
      for (let n = 0; n < frees; n++) live.splice(random(live.length || 1), 1)[0]?.free();
    }
    checkPools(device);
  }
});

contractOnce("Temporaries that two streams have freed side by side are each taken once", ({ device, newPool }) => {
  const pool = newPool();
  const [a, b] = [device.createStream(), device.createStream()];
  const out = pool.allocate(16 * MiB, a);
  const graph = a.capture(() => {
    using scope = pool.scope(a);
    b.wait(a.record());
    const neighbours = [a, b].map((stream) => pool.allocate(8 * MiB, stream));
    scope.allocate(2 * MiB);
    for (const buffer of neighbours) buffer.fill(7);
    for (const buffer of neighbours) buffer.free();
    a.wait(b.record());
    const joined = scope.allocate(16 * MiB);
    joined.fill(1);
    scope.allocate(8 * MiB).fill(2);
    out.copyFrom(joined);
  }, { memory: pool.graphMemory() });
  graph.launch();
  assertFilled(out, 1);
});

aliasing("Holes that adjoin, but are in different free lists, are each taken once", ({ device, newPool }) => {
  const pool = newPool(FINE);
  const [a, b] = [device.createStream(), device.createStream()];
  // A miss merges only so many of the largest holes with their neighbours.
  const larger = Array.from({ length: 64 }, () => [8, 2].map((size) => pool.allocate(size * MiB, a))[0]);
  const neighbours = [pool.allocate(6 * MiB, a), pool.allocate(4 * MiB, b)];
  pool.allocate(2 * MiB, a);
  for (const buffer of [...neighbours, ...larger]) buffer.free();
  const joined = pool.allocate((64 * 8 + 10) * MiB, a);
  joined.fill(1);
  pool.allocate(4 * MiB, a).fill(2);
  assertFilled(joined, 1, { offset: 500 * MiB });
});

Deno.test("Whatever the sizes and the streams, no byte of graph memory is in live temporaries twice", () => {
  for (let seed = 0; seed < 40; seed++) {
    using device = simulated();
    const pool = new MemoryPool(device);
    const streams = [0, 1, 2].map(() => device.createStream());
    const random = seededRandom(seed);
    streams[0].capture(() => {
      const live = [];
      for (const side of streams.slice(1)) side.wait(streams[0].record());
      for (let i = 0; i < 100; i++) {
        live.push(pool.allocate((1 + random(12)) * [2 * MiB, 1.25 * MiB][seed % 2], streams[random(3)]));
        live.at(-1).fill(1, { byteLength: 1 });
        assertNoSharedBytes(device, live);
        if (live.length > 8) { for (let n = 1 + random(6); n > 0; n--) live.splice(random(live.length), 1)[0].free(); }
        streams[random(3)].wait(streams[random(3)].record());
      }
      for (const buffer of live) buffer.free();
      for (const side of streams.slice(1)) streams[0].wait(side.record());
    }, { memory: pool.graphMemory() });
    checkPools(device);
  }
});

Deno.test("A small request between two large pages maps them once", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend, limit: "64GiB", initialSize: "64GiB" });
  const row = [62, 2.25, 63.75, 2, 62, 64 * 1024 - 192].map((size) => pool.allocate(size * MiB));
  row[1].free();
  row[3].free();
  pool.allocate(3.5 * MiB).free();
  assert.deepEqual(driverCalls(device, () => pool.allocate(3.5 * MiB)), []);
});

Deno.test("Buffers of a power of two leave whole pages in memory that was taken in one piece", () => {
  for (const [limit, size] of [[60 * GiB, 64 * MiB], [24 * GiB, 32 * MiB]]) {
    using device = simulated();
    const pool = new MemoryPool(device, { backend, limit, initialSize: limit });
    const row = Array.from({ length: limit / size }, () => pool.allocate(size));
    row.forEach((buffer, i) => i % 2 || buffer.free());
    assert.equal(pool.allocate(limit / 2).byteLength, limit / 2);
  }
});

Deno.test("However large the pool, it keeps no more than 512 views that are not in use", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend, limit: 3000 * MiB });
  const row = Array.from({ length: 1500 }, () => pool.allocate(2 * MiB));
  for (let i = 0; i < 700; i++) {
    const places = [i, i + 750];
    for (const place of places) row[place].free();
    pool.allocate(4 * MiB).free();
    for (const place of places) row[place] = pool.allocate(2 * MiB);
  }
  assert.equal(device.context.driver.census().ranges, 1 + 512);
});

Deno.test("A small alias does not keep a much larger mapping", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend, limit: 4 * GiB - 2 * MiB });
  const row = Array.from({ length: 2047 }, () => pool.allocate(2 * MiB));
  row.forEach((buffer, i) => i % 2 && buffer.free());
  pool.allocate(2000 * MiB).free();
  assert.ok(driverCalls(device, () => pool.allocate(4 * MiB)).includes("reserveRange"));
  assert.deepEqual(driverCalls(device, () => pool.allocate(64 * MiB)), []);
});

Deno.test("Requests of 16 MiB and more share no page, so the holes on a large GPU can be aliased", () => {
  for (const size of [16 * MiB, 64 * MiB]) {
    using device = simulated({ memory: "40GiB" });
    const pool = new MemoryPool(device, { backend });
    const all = Array.from({ length: 40 * 1024 * MiB / size }, () => pool.allocate(size));
    all.forEach((buffer, i) => i % 2 && buffer.free());
    for (let i = 0; i < 19; i++) pool.allocate(1024 * MiB);
    assert.equal(pool.stats().allocatedBytes, 39 * 1024 * MiB);
  }
});
