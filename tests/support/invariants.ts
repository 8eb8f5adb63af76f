import assert from "node:assert/strict";
import { totalBytes, UNIT } from "../../src/heap/block.ts";
import { fromHere } from "../../src/heap/bulk.ts";
import { binOf } from "../../src/heap/free_list.ts";
import { PoolCore } from "../../src/pool/core.ts";

/** Checks links, sizes, bins and merging. Returns every block, in address order within each region. */
export function checkHeap(heap, lists) {
  const all = [], listed = new Set();
  for (const list of lists) {
    const blocks = list.blocks();
    assert.equal(list.empty, blocks.length === 0);
    blocks.forEach((block, i) => {
      const before = blocks[i - 1], sameBin = i > 0 && binOf(before.units) === binOf(block.units);
      assert.ok(block.previous === (sameBin ? before : null) && (i === 0 || sameBin || before.units > block.units));
      assert.ok(block.list === list && !listed.has(block), "a block is in one list, once");
      assert.ok(block.right?.list !== list, "free neighbours are merged");
      listed.add(block);
    });
  }
  for (const region of heap.regions) {
    let address = region.base, left = null;
    for (const block of fromHere(region.first)) {
      assert.ok(block.units > 0 && block.region === region);
      assert.ok(block.left === left && block.address === address, "blocks tile their region");
      assert.equal(listed.delete(block), block.list !== null, "a block is free just when it is in a list");
      address += block.bytes;
      all.push(left = block);
    }
    assert.equal(address, region.base + region.units * UNIT);
  }
  assert.equal(listed.size, 0, "every listed block is in a region");
  return all;
}

export function coresOf(device) {
  return [...device.context.resources].filter((resource) => resource instanceof PoolCore && !resource.closed);
}

/** Checks that every reserved byte of each of a device's pools is live, pending or free, exactly once. */
export function checkPools(device) {
  for (const core of coresOf(device)) {
    const { heap, cache, reserve, usage } = core, shelves = cache.shelves();
    const lists = shelves.flatMap((shelf) => [shelf.small, shelf.large]);
    const blocks = checkHeap(heap, [...lists, core.supply.vacant ?? []].flat()).filter((b) =>
      !b.list || lists.includes(b.list)
    );
    const parents = [...heap.regions].flatMap((region) => region.parent ?? []);
    const free = lists.flatMap((list) => list.blocks()),
      pending = cache.pending.blocks(),
      poisoned = core.guards?.quarantine ?? [];
    assert.ok([...parents, ...pending].every((block) => block.list === null));
    for (const shelf of shelves) {
      assert.ok(shelf.small.blocks().every((block) => block.region.parent !== null));
      assert.ok(shelf.large.blocks().every((block) => block.region.parent === null));
    }
    assert.equal(totalBytes(parents), core.slabs.bytes);
    assert.equal(totalBytes(pending), cache.pending.bytes);
    const placed = reserve.bytes - (core.supply.table?.orphans.size ?? 0) * core.backend.granularity;
    assert.equal(totalBytes(blocks) - totalBytes(parents), placed);
    assert.ok(reserve.peakBytes <= reserve.limit, "the limit holds");
    if (core.abandoned.length === 0) {
      assert.equal(usage.units * UNIT + totalBytes([...pending, ...poisoned, ...free]), placed);
    }
  }
}
