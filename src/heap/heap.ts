// Splitting and merging, each in constant time. The heap knows nothing of CUDA or streams.
import * as blocks from "./block.ts";
import * as lists from "./free_list.ts";
import * as regions from "./region.ts";
import * as tables from "./table.ts";
import type { Block, FreeList } from "./table.ts";

const { TAKEN } = blocks;
const { insert, remove } = lists;
const { blockRows } = regions;
const { table } = tables;

/** Takes the first `size` units of a free block, and leaves the rest in its list. */
export function splitOff(block: Block, size: number): Block {
  const list = table.list[block];
  const spare = table.units[block] - size | 0;
  remove(list, block);
  if (spare > 0) insert(list, cut(block, size), spare);
  return block;
}

/** Frees a taken block into a list, and merges it with its neighbours there. Returns the merged block. */
export function coalesce(list: FreeList, block: Block): Block {
  const { units, left, right } = table;
  const before = left[block];
  let after = right[block];
  let size = units[block];
  if (table.list[after] === list) {
    const swallowed = after;
    remove(list, swallowed);
    size = size + units[swallowed] | 0;
    after = right[swallowed];
    blockRows.release(swallowed);
  }
  if (table.list[before] === list) {
    remove(list, before);
    size = size + units[before] | 0;
    blockRows.release(block);
    block = before;
  }
  units[block] = size;
  right[block] = after;
  left[after] = block;
  insert(list, block, size);
  return block;
}

/** Cuts a block that is in no list after `size` units, and returns the second part. */
function cut(block: Block, size: number): Block {
  const rest = blockRows.claim() as Block;
  const { units, offset, region, left, right } = table;
  const after = right[block];
  units[rest] = units[block] - size;
  offset[rest] = offset[block] + size;
  region[rest] = region[block];
  left[rest] = block;
  right[rest] = after;
  left[after] = rest;
  right[block] = rest;
  units[block] = size;
  return rest;
}

/** Cuts a taken block after `size` units, and returns the second part, also taken. */
export function split(block: Block, size: number): Block {
  const rest = cut(block, size);
  table.list[rest] = TAKEN;
  return rest;
}

/** Makes a taken block and the taken block after it one. */
export function joinNext(block: Block): void {
  const { units, left, right } = table;
  const swallowed = right[block];
  const after = right[swallowed];
  units[block] += units[swallowed];
  right[block] = after;
  left[after] = block;
  blockRows.release(swallowed);
}

/** Takes `size` units out of a free block, `skip` units from its start, and leaves what is on either side in its list. */
export function splitOffAt(block: Block, skip: number, size: number): Block {
  if (skip === 0) return splitOff(block, size);
  const list = table.list[block];
  const spare = table.units[block] - skip - size;
  remove(list, block);
  const piece = split(block, skip);
  insert(list, block, skip);
  if (spare > 0) insert(list, cut(piece, size), spare);
  return piece;
}
