// A block is a piece of a region, free or taken. Outside this folder, only functions touch its fields.
import * as tables from "./table.ts";
import type { Block, FreeList } from "./table.ts";

export type { Block, FreeList };

const { table } = tables;

/** Sizes and offsets count in units of this many bytes, which is also the alignment. */
export const UNIT = 256;
/** The largest block, just under 512 GiB: up to here a size fits a field. */
export const MAX_UNITS = 2 ** 31 - 1;

/**
 * No block. It is a row of size 0 in no list, so a link can be followed or written without a test. That leaves garbage
 * in its `left` and `previous`; its other fields stay 0.
 */
export const NONE = 0 as Block;
/** The list of a block that is not free. */
export const TAKEN = 0 as FreeList;

export function unitsFor(bytes: number): number {
  return Math.ceil(bytes / UNIT);
}

/** For whole units. A quotient is a double to V8, and one that reached the heap would slow down every later hit. */
export function unitsIn(bytes: number): number {
  return bytes / UNIT | 0;
}

export function unitsOf(block: Block): number {
  return table.units[block];
}

export function bytesOf(block: Block): number {
  return unitsOf(block) * UNIT;
}

export function totalBytes(blocks: Iterable<Block>): number {
  let bytes = 0;
  for (const block of blocks) bytes += bytesOf(block);
  return bytes;
}

/** From the start of its region, in units. */
export function offsetOf(block: Block): number {
  return table.offset[block];
}

export function listOf(block: Block): FreeList {
  return table.list[block];
}

export function leftOf(block: Block): Block {
  return table.left[block];
}

export function rightOf(block: Block): Block {
  return table.right[block];
}

export function fillsRegion(block: Block): boolean {
  return leftOf(block) === NONE && rightOf(block) === NONE;
}

/**
 * A taken block is in no bin, so its links hold its stream's stamp at its allocation or latest write, and how many of its
 * bytes were not asked for. Both are lost when it enters any list.
 */
export function stamp(block: Block, time: number, padding: number): void {
  table.next[block] = time as Block;
  table.previous[block] = padding as Block;
}

export function restamp(block: Block, time: number): void {
  table.next[block] = time as Block;
}

export function stampOf(block: Block): number {
  return table.next[block];
}

export function paddingOf(block: Block): number {
  return table.previous[block];
}

export function requestedBytesOf(block: Block): number {
  return bytesOf(block) - (listOf(block) === TAKEN ? paddingOf(block) : 0);
}
