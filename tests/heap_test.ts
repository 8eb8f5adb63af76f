import assert from "node:assert/strict";
import fc from "fast-check";
import { findAny, mergeAcross, moveAll } from "../src/heap/bulk.ts";
import { binOf, FreeList } from "../src/heap/free_list.ts";
import { MAX_UNITS, Region, UNIT } from "../src/heap/block.ts";
import { Heap } from "../src/heap/heap.ts";
import { checkHeap } from "./support/invariants.ts";

const BASE = 0x7fff_0000_0000;

function heapOf(units) {
  const heap = new Heap(), list = new FreeList(), region = new Region(BASE, units);
  heap.put(list, heap.addRegion(region));
  return { heap, list, region };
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

const size = fc.oneof(fc.integer({ min: 1, max: 70 }), fc.integer({ min: 1, max: 5000 }), fc.constantFrom(64, 1024));
const operations = fc.array(fc.record({ free: fc.boolean(), size, pick: fc.nat() }), { maxLength: 200, size: "max" });

Deno.test("Heap matches a model of gaps after every operation, and fits best", () => {
  fc.assert(
    fc.property(operations, (program) => {
      const total = 20_000, { heap, list } = heapOf(total), live = [];
      const offsetOf = (block) => (block.address - BASE) / UNIT;
      for (const { free, size, pick } of program) {
        if (free && pick % 4 > 0 && live.length > 0) heap.put(list, live.splice(pick % live.length, 1)[0].block);
        else {
          const fitting = gapsOf(live, total).filter((gap) => gap.units >= size), block = heap.take(list, size);
          assert.equal(block === null, fitting.length === 0);
          if (block === null) continue;
          const chosen = fitting.find((gap) => gap.offset === offsetOf(block));
          assert.equal(binOf(chosen.units), Math.min(...fitting.map((gap) => binOf(gap.units))));
          assert.equal(block.units, size);
          live.push({ block, offset: offsetOf(block), units: size });
        }
        const holes = checkHeap(heap, [list]).filter((block) => block.list);
        assert.deepEqual(holes.map((b) => ({ offset: offsetOf(b), units: b.units })), gapsOf(live, total));
      }
      for (const { block } of live) heap.put(list, block);
      assert.equal(heap.take(list, total).address, BASE);
    }),
    { seed: 1, numRuns: 100 },
  );
});

Deno.test("Heap keeps lists apart until they are merged or moved", () => {
  fc.assert(
    fc.property(fc.array(fc.nat(3), { minLength: 1, maxLength: 60 }), (owners) => {
      const { heap, list } = heapOf(owners.length), lists = [list, new FreeList(), new FreeList()];
      const blocks = owners.map(() => heap.take(list, 1));
      owners.forEach((owner, i) => owner < 3 && heap.put(lists[owner], blocks[i]));
      checkHeap(heap, lists);
      for (const from of lists.slice(0, 2)) mergeAcross(heap, from, lists, Infinity);
      assert.ok(checkHeap(heap, lists).every((block) => !block.list || !block.right?.list));
      owners.forEach((owner, i) => owner === 3 && heap.put(lists[1], blocks[i]));
      for (const from of lists.slice(1)) moveAll(heap, from, list);
      assert.equal(checkHeap(heap, lists).length, 1);
    }),
    { seed: 2, numRuns: 200 },
  );
});

Deno.test("Heap addresses stay exact in a 512 GiB region at a 47-bit address", () => {
  const { heap, list } = heapOf(MAX_UNITS);
  const first = heap.take(list, MAX_UNITS - 1), last = heap.take(list, 1);
  assert.equal(BigInt(last.address), BigInt(BASE) + BigInt(MAX_UNITS - 1) * 256n);
  for (const block of [first, last]) heap.put(list, block);
  assert.equal(heap.take(list, MAX_UNITS).units, MAX_UNITS);
});

Deno.test("A region keeps small requests out, and middling ones while it is idle and the heap picky", () => {
  const { heap, list, region } = heapOf(1000);
  Object.assign(region, { leastRequest: 100, leastOpener: 500 });
  const found = (picky) => [99, 100, 500].map((units) => list.find(units, picky) !== null);
  assert.deepEqual([found(false), found(true)], [[false, true, true], [false, false, true]]);
  assert.ok(findAny(list, 99));
  heap.take(list, 500);
  assert.deepEqual(found(true), [false, true, true]);
});
