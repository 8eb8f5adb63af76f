import assert from "node:assert/strict";
import fc from "fast-check";
import { MemoryPool } from "../../mod.ts";
import { listOf, MAX_UNITS, NONE, offsetOf, TAKEN, unitsOf } from "../../src/heap/block.ts";
import { binFor, claimList, find, findWhere, releaseList } from "../../src/heap/free_list.ts";
import { coalesce, splitOff, splitOffAt } from "../../src/heap/heap.ts";
import { addressOf, Region } from "../../src/heap/region.ts";
import { Rows } from "../../src/heap/table.ts";
import { FreeLists, PoolRegion } from "../../src/resources/free_lists.ts";
import { DEVICE_BACKENDS, MiB, runProgram, simulated } from "../support/contract.ts";
import { checkHeap } from "../support/invariants.ts";
import { busyPool } from "../support/scenario.ts";

const BASE = 0x7fff_0000_0000;

function heapOf(units) {
  const list = claimList();
  const region = Object.assign(new PoolRegion(BASE, units), { watched: false });
  coalesce(list, region.first);
  const take = (size) => {
    const block = find(list, size);
    return block === NONE ? NONE : splitOff(block, size);
  };
  return {
    list,
    region,
    take,
    [Symbol.dispose]: () => {
      region.discard();
      releaseList(list);
    },
  };
}

/** The model: the gaps between live ranges. */
function gapsOf(live, total) {
  const gaps = [];
  let at = 0;
  for (const { offset, units } of [...live.toSorted((a, b) => a.offset - b.offset), { offset: total, units: 0 }]) {
    assert.ok(offset >= at, "live blocks do not overlap");
    if (offset > at) gaps.push({ offset: at, units: offset - at });
    at = offset + units;
  }
  return gaps;
}

const extentOf = (block) => ({ offset: offsetOf(block), units: unitsOf(block) });
const size = fc.oneof(fc.integer({ min: 1, max: 70 }), fc.integer({ min: 1, max: 5000 }), fc.constantFrom(64, 1024));
const operations = fc.array(fc.record({ free: fc.boolean(), size, pick: fc.nat() }), { maxLength: 200, size: "max" });

Deno.test("The heap matches a model of gaps after every operation, and fits best", () => {
  fc.assert(
    fc.property(operations, (program) => {
      const total = 20_000;
      const live = [];
      using heap = heapOf(total);
      const { list, region, take } = heap;
      for (const { free, size, pick } of program) {
        if (free && pick % 4 > 0 && live.length > 0) coalesce(list, live.splice(pick % live.length, 1)[0].block);
        else {
          const fitting = gapsOf(live, total).filter((gap) => gap.units >= size);
          const block = take(size);
          assert.equal(block === NONE, fitting.length === 0);
          if (block === NONE) continue;
          const chosen = fitting.find((gap) => gap.offset === offsetOf(block));
          assert.equal(binFor(chosen.units), Math.min(...fitting.map((gap) => binFor(gap.units))));
          assert.equal(unitsOf(block), size);
          live.push({ block, ...extentOf(block) });
        }
        const holes = checkHeap([region], [list]).filter((block) => listOf(block) !== TAKEN);
        assert.deepEqual(holes.map(extentOf), gapsOf(live, total));
      }
      for (const { block } of live) coalesce(list, block);
      assert.equal(addressOf(take(total)), BASE);
    }),
    { seed: 1, numRuns: 100 },
  );
});

Deno.test("Free lists keep their blocks apart until they are merged or absorbed", () => {
  fc.assert(
    fc.property(fc.array(fc.nat(3), { minLength: 1, maxLength: 60 }), (owners) => {
      using heap = heapOf(owners.length);
      const all = [new FreeLists(), new FreeLists(), new FreeLists()];
      const blocks = owners.map(() => heap.take(1));
      const check = () => checkHeap([heap.region], all.map((lists) => lists.large));
      owners.forEach((owner, i) => owner < 3 && all[owner].put(blocks[i]));
      check();
      for (const lists of all.slice(0, 2)) {
        for (const block of lists.blocks()) if (FreeLists.holding(block) === lists) all[0].mergeAround(block, all);
      }
      assert.ok(check().every((block, i, all) => listOf(block) === TAKEN || listOf(all[i + 1] ?? NONE) === TAKEN));
      owners.forEach((owner, i) => owner === 3 && all[1].put(blocks[i]));
      for (const other of all.slice(1)) all[0].absorb(other);
      assert.deepEqual([check().length, all[1].empty, all[2].empty], [1, true, true]);
      assert.equal(FreeLists.holding(heap.region.first), all[0]);
      for (const lists of all) lists.discard();
    }),
    { seed: 2, numRuns: 200 },
  );
});

Deno.test("A piece from the middle of a free block leaves both sides free", () => {
  using heap = heapOf(100);
  const piece = splitOffAt(heap.region.first, 30, 20);
  const blocks = checkHeap([heap.region], [heap.list]);
  assert.deepEqual(blocks.map((block) => [unitsOf(block), block === piece]), [[30, false], [20, true], [50, false]]);
});

Deno.test("Addresses stay exact in a 512 GiB region at a 47-bit address", () => {
  using heap = heapOf(MAX_UNITS);
  const first = heap.take(MAX_UNITS - 1);
  const last = heap.take(1);
  assert.equal(BigInt(addressOf(last)), BigInt(BASE) + BigInt(MAX_UNITS - 1) * 256n);
  for (const block of [first, last]) coalesce(heap.list, block);
  assert.equal(unitsOf(heap.take(MAX_UNITS)), MAX_UNITS);
  for (const base of [2 ** 47 - 256, 2 ** 32 + 2 ** 31, 2 ** 31]) {
    const region = new Region(base, 1);
    assert.equal(addressOf(region.first), base);
    region.discard();
  }
});

Deno.test("A region keeps small requests out of an ordinary search", () => {
  using heap = heapOf(1000);
  heap.region.leastRequest = 100;
  assert.deepEqual([99, 100].map((units) => find(heap.list, units) !== NONE), [false, true]);
  assert.notEqual(findWhere(heap.list, 99, () => true), NONE);
});

Deno.test("Closing a pool gives all its rows back, whatever it held", () => {
  using device = simulated();
  for (const backend of DEVICE_BACKENDS) {
    const before = Rows.fieldsInUse();
    const pool = busyPool(device, { backend });
    const stream = device.createStream();
    stream.capture(() => pool.allocate(MiB, stream).free());
    const survivor = pool.allocate(100);
    pool.close();
    assert.equal(Rows.fieldsInUse(), before);
    // Its row is another pool's by now.
    using other = new MemoryPool(device);
    const kept = other.allocate(100);
    const { address } = kept;
    assert.throws(() => survivor.address, /closed/);
    survivor.free();
    assert.deepEqual([kept.address, other.stats().liveBuffers], [address, 1]);
  }
});

Deno.test("The table grows for many buffers, and shrinks when the last pool closes", async () => {
  const { stdout, stderr } = await runProgram(`
    import { MemoryPool } from "ROOT/mod.ts";
    import { table } from "ROOT/src/heap/table.ts";
    import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const pool = new MemoryPool(createSimulatedDevice()), first = table.fields.length;
    const buffers = Array.from({ length: 600_000 }, () => pool.allocate(256)), grown = table.fields.length;
    const distinct = new Set(buffers.map((buffer) => buffer.address)).size;
    pool.close();
    console.log(distinct, grown > first, table.fields.length === first);`);
  assert.equal(stdout, "600000 true true\n", stderr);
});
