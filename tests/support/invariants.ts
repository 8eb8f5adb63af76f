import assert from "node:assert/strict";
import { bytesOf, leftOf, listOf, NONE, rightOf, TAKEN, totalBytes, UNIT, unitsOf } from "../../src/heap/block.ts";
import { binFor, isEmpty, largestBlocks } from "../../src/heap/free_list.ts";
import { addressOf, regionOf } from "../../src/heap/region.ts";
import { table } from "../../src/heap/table.ts";
import { PoolCore } from "../../src/pool/core.ts";

/** Checks links, sizes, bins and merging. Returns every block, in address order within each region. */
export function checkHeap(regions, lists) {
  const all = [];
  const listed = new Set();
  for (const list of lists) {
    const blocks = largestBlocks(list);
    assert.equal(isEmpty(list), blocks.length === 0);
    blocks.forEach((block, i) => {
      const bin = binFor(unitsOf(block));
      const binBefore = i === 0 ? Infinity : binFor(unitsOf(blocks[i - 1]));
      assert.ok(binBefore >= bin && table.previous[block] === (binBefore === bin ? blocks[i - 1] : list + bin));
      assert.ok(listOf(block) === list && !listed.has(block), "a block is in one list, once");
      assert.ok(listOf(rightOf(block)) !== list, "free neighbours are merged");
      listed.add(block);
    });
  }
  for (const region of regions) {
    let address = region.base;
    let left = NONE;
    for (const block of region.blocks()) {
      assert.ok(unitsOf(block) > 0 && regionOf(block) === region);
      assert.ok(leftOf(block) === left && addressOf(block) === address, "blocks tile their region");
      assert.equal(listed.delete(block), listOf(block) !== TAKEN, "a block is free just when it is in a list");
      address += bytesOf(block);
      all.push(left = block);
    }
    assert.equal(address, region.base + region.bytes);
  }
  assert.deepEqual([unitsOf(NONE), listOf(NONE)], [0, TAKEN]);
  // A range that has no pages is in no pool's layout.
  assert.deepEqual([...listed].filter((block) => leftOf(block) || rightOf(block)), [], "listed blocks are in regions");
  return all;
}

/** Asks the simulated driver, and not the pool, what memory is behind each of some buffers. */
export function assertNoSharedBytes(device, buffers) {
  const { space } = device.context.driver.machine;
  const pieces = [];
  for (const { address, byteLength } of buffers) {
    for (let at = address; at < address + byteLength;) {
      const { base, bytes, store } = space.find(at, 1);
      const end = Math.min(base + bytes, address + byteLength);
      pieces.push({ store, start: at - base, end: end - base });
      at = end;
    }
  }
  for (const inStore of Map.groupBy(pieces, ({ store }) => store).values()) {
    inStore.sort((a, b) => a.start - b.start);
    assert.ok(inStore.every(({ start }, i) => i === 0 || inStore[i - 1].end <= start), "two buffers share bytes");
  }
}

export function poolsOf(device) {
  return [...device.context.resources].filter((resource) => resource instanceof PoolCore && !resource.closed);
}

/** Checks that every reserved byte of each of a device's pools is live, pending or free, exactly once. */
export function checkPools(device) {
  for (const { memory, allocator: { captures }, recorder, debug, asleep } of poolsOf(device)) {
    const { cache, resource, slabs, reserve, pager, dedicated } = memory;
    const allLists = cache.allLists();
    const labelled = Map.groupBy(
      recorder.records.values().filter(({ label, freed }) => label && !freed),
      (r) => r.label,
    );
    const totals = Array.from(labelled, ([label, all]) => [label, all.reduce((sum, { bytes }) => sum + bytes, 0)]);
    assert.deepEqual(recorder.labelledBytes, new Map(totals.filter(([, bytes]) => bytes > 0)));
    const layout = resource.layout().flat();
    const regions = new Set([...layout.map(regionOf), ...slabs.all]);
    for (const { parents } of regions) for (const parent of parents) regions.add(regionOf(parent));
    checkHeap(regions, [...allLists.flatMap(({ small, large }) => [small, large]), resource.vacant ?? []].flat());
    for (const size of ["small", "large"]) {
      assert.ok(allLists.every((lists) => largestBlocks(lists[size]).every((block) => regionOf(block).size === size)));
    }
    for (const { parents, bytes } of regions) {
      assert.ok(
        parents.length === 0 || totalBytes(parents) === bytes,
        "a slab or an alias is as large as what it took",
      );
      assert.ok(parents.every((block) => listOf(block) === TAKEN));
    }
    const pending = [...cache.pending.keys()];
    const binned = cache.binnedBlocks();
    assert.ok([...pending, ...binned].every((block) => listOf(block) === TAKEN));
    assert.equal(totalBytes([...slabs.all].map((slab) => slab.parents[0])), slabs.bytes);
    assert.equal(totalBytes(pending), cache.pendingBytes);

    const placed = totalBytes(layout);
    const ranges = [...dedicated];
    const inRanges = ranges.reduce((sum, { range }) => sum + range.committedBytes, 0);
    // A clean-up that the driver has failed keeps its pages until it is run again.
    if (!asleep && !pager?.releases.size) assert.equal(placed + inRanges, reserve.bytes);
    else if (!asleep) assert.ok(placed + inRanges <= reserve.bytes);
    assert.ok(reserve.bytes <= reserve.limit, "the limit holds");
    assert.ok(ranges.every(({ range, usedBytes, closing }) => closing || usedBytes <= range.committedBytes), "mapped");

    const inBuffers = ranges.filter(({ graphsId, closing }) => graphsId === 0 && !closing);
    const free = totalBytes([...binned, ...allLists.flatMap((lists) => lists.blocks())]);
    const unused = free + cache.pendingBytes + captures.freedBytes + (debug?.quarantinedBytes ?? 0);
    const live = cache.usage.units * UNIT - (captures.heap?.liveBytes ?? 0);
    assert.equal(live + unused, inBuffers.reduce((sum, { usedBytes }) => sum + usedBytes, placed));
    assert.ok(
      recorder.records.size <=
        [...regions].flatMap((region) => region.blocks()).length +
          ranges.flatMap(({ range }) => [range, ...range.allSlots()]).length,
    );
  }
}
