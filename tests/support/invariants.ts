import assert from "node:assert/strict";
import { binOf } from "../../src/heap/free_list.ts";
import { NONE, UNIT } from "../../src/heap/heap.ts";
import { PoolCore } from "../../src/pool/core.ts";

/** Checks links, sizes, bins and merging. Returns every block, in address order within each region. */
export function checkHeap(heap, lists) {
  const all = [], listed = new Set();
  for (const list of lists) {
    const bins = [];
    for (let bin = list.above(0); bin !== 0; bin = list.above(bin)) bins.push(bin);
    const blocks = heap.blocksIn(list);
    assert.deepEqual([...new Set(blocks.map((block) => binOf(heap.units(block))))].reverse(), bins);
    assert.equal(list.heads.reduce((used, head) => used + Number(head !== NONE), 0), bins.length);
    for (const block of blocks) {
      assert.ok(heap.isIn(list, block) && !listed.has(block), "a block is in one list, once");
      assert.ok(!heap.isIn(list, heap.right(block)), "free neighbours are merged");
      listed.add(block);
    }
  }
  for (const first of heap.firstBlocks()) {
    const region = heap.region(first);
    let address = region.base, left = NONE;
    for (let block = first; block !== NONE; left = block, block = heap.right(block)) {
      assert.ok(heap.units(block) > 0 && heap.region(block) === region);
      assert.ok(heap.left(block) === left && heap.address(block) === address, "blocks tile their region");
      assert.equal(listed.delete(block), heap.isFree(block), "a block is free just when it is in a list");
      address += heap.units(block) * UNIT;
      all.push(block);
    }
    assert.equal(address, region.base + region.units * UNIT);
  }
  assert.equal(listed.size, 0, "every listed block is in a region");
  return all;
}

export function coresOf(device) {
  return [...device.context.resources].filter((resource) => resource instanceof PoolCore);
}

/** Checks that every reserved byte of each of a device's pools is live, pending or free, exactly once. */
export function checkPools(device) {
  for (const core of coresOf(device)) {
    const { heap, cache, reserve, usage } = core;
    const lists = cache.shelves().flatMap((shelf) => [shelf.small, shelf.large]);
    const blocks = checkHeap(heap, lists);
    const sum = (some) => some.reduce((bytes, block) => bytes + heap.units(block) * UNIT, 0);
    const parents = heap.firstBlocks().flatMap((block) => heap.region(block).parent ?? []);
    const free = lists.flatMap((list) => heap.blocksIn(list)), pending = cache.pending.blocks();
    assert.ok([...parents, ...pending].every((block) => !heap.isFree(block)));
    for (const shelf of cache.shelves()) {
      assert.ok(heap.blocksIn(shelf.small).every((block) => heap.region(block).parent !== undefined));
      assert.ok(heap.blocksIn(shelf.large).every((block) => heap.region(block).parent === undefined));
    }
    assert.equal(sum(parents), core.slabs.bytes);
    assert.equal(sum(pending), cache.pending.bytes);
    assert.equal(sum(blocks) - sum(parents), reserve.bytes);
    assert.ok(reserve.peakBytes <= reserve.limit, "the limit holds");
    if (core.abandoned.length === 0) assert.equal(usage.units * UNIT + sum(pending) + sum(free), reserve.bytes);
  }
}
