// Splitting and merging, each in constant time. The heap knows nothing of CUDA or streams.
import * as blocks from "./block.ts";
import type { Block, FreeList } from "./block.ts";
import * as lists from "./free_list.ts";

const {
  claimBlock,
  leftOf,
  listOf,
  offsetOf,
  regionRowOf,
  releaseBlock,
  rightOf,
  setLeft,
  setList,
  setOffset,
  setRight,
  setUnits,
  TAKEN,
  unitsOf,
} = blocks;
const { insert, remove } = lists;

/** Takes the first `units` of a free block, and leaves the rest in its list. */
export function carve(block: Block, units: number): Block {
  const list = listOf(block), spare = unitsOf(block) - units | 0;
  remove(list, block);
  if (spare > 0) insert(list, cut(block, units), spare);
  return block;
}

/** Frees a taken block into a list, and merges it with its neighbours there. Returns the merged block. */
export function coalesce(list: FreeList, block: Block): Block {
  const left = leftOf(block);
  let right = rightOf(block), units = unitsOf(block);
  if (listOf(right) === list) {
    const swallowed = right;
    remove(list, swallowed);
    units = units + unitsOf(swallowed) | 0;
    right = rightOf(swallowed);
    releaseBlock(swallowed);
  }
  if (listOf(left) === list) {
    remove(list, left);
    units = units + unitsOf(left) | 0;
    releaseBlock(block);
    block = left;
  }
  setUnits(block, units);
  setRight(block, right);
  setLeft(right, block);
  insert(list, block, units);
  return block;
}

/** Cuts a taken block after `units`, and returns the second part, also taken. */
export function split(block: Block, units: number): Block {
  const rest = cut(block, units);
  setList(rest, TAKEN);
  return rest;
}

function cut(block: Block, units: number): Block {
  const rest = claimBlock(regionRowOf(block)), right = rightOf(block);
  setUnits(rest, unitsOf(block) - units | 0);
  setOffset(rest, offsetOf(block) + units | 0);
  setLeft(rest, block);
  setRight(rest, right);
  setLeft(right, rest);
  setRight(block, rest);
  setUnits(block, units);
  return rest;
}

/** Makes two adjacent taken blocks one: the left. */
export function join(left: Block, right: Block): void {
  const beyond = rightOf(right);
  setUnits(left, unitsOf(left) + unitsOf(right) | 0);
  setRight(left, beyond);
  setLeft(beyond, left);
  releaseBlock(right);
}

/** Takes `units` out of a free block, `skip` units from its start, and leaves what is on either side in its list. */
export function carveAt(block: Block, skip: number, units: number): Block {
  const list = listOf(block);
  if (skip === 0) return carve(block, units);
  remove(list, block);
  const piece = split(block, skip), spare = unitsOf(piece) - units;
  insert(list, block, skip);
  if (spare > 0) insert(list, split(piece, units), spare);
  return piece;
}
