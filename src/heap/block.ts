// A block is a piece of a region, free or taken. It is a row of the table, and only this file knows its fields.
// `| 0` tells V8 that a sum cannot overflow, which saves it a check.
import * as tables from "./table.ts";

const { Rows, table } = tables;

/** Sizes and offsets count in units of this many bytes, which is also the alignment. */
export const UNIT = 256;
/** The largest block, just under 512 GiB: up to here a size fits a field. */
export const MAX_UNITS = 2 ** 31 - 1;

export function unitsFor(bytes: number): number {
  return Math.ceil(bytes / UNIT);
}

export type Block = number & { readonly row: "block" };
export type FreeList = number & { readonly row: "free list" };
export type RegionRow = number & { readonly row: "region" };

/** No block. It is a row of size 0 in no list, so a link can be followed or written without a test. */
export const NONE = 0 as Block;
/** The list of a block that is not free. */
export const TAKEN = 0 as FreeList;

const enum Field {
  /** While it is free, its neighbours in a bin. `next` comes first, so that a bin's head can pass for a block. */
  next,
  previous,
  units,
  offset,
  region,
  list,
  /** Its neighbours by address. */
  left,
  right,
  length,
  /** A taken block is in no bin, and its buffer's details take the links' place. */
  allocatedAt = next,
  padding = previous,
}

const rows = new Rows(Field.length);

/** A taken block with no neighbours, size or place yet. */
export function claimBlock(region: RegionRow): Block {
  const block = rows.claim() as Block;
  table.fields[block + Field.region | 0] = region;
  return block;
}

export function releaseBlock(block: Block): void {
  rows.release(block);
}

export function unitsOf(block: Block): number {
  return table.fields[block + Field.units | 0];
}

export function setUnits(block: Block, units: number): void {
  table.fields[block + Field.units | 0] = units;
}

/** From the start of its region, in units. */
export function offsetOf(block: Block): number {
  return table.fields[block + Field.offset | 0];
}

export function setOffset(block: Block, units: number): void {
  table.fields[block + Field.offset | 0] = units;
}

export function regionRowOf(block: Block): RegionRow {
  return table.fields[block + Field.region | 0] as RegionRow;
}

export function listOf(block: Block): FreeList {
  return table.fields[block + Field.list | 0] as FreeList;
}

export function setList(block: Block, list: FreeList): void {
  table.fields[block + Field.list | 0] = list;
}

export function leftOf(block: Block): Block {
  return table.fields[block + Field.left | 0] as Block;
}

export function setLeft(block: Block, left: Block): void {
  table.fields[block + Field.left | 0] = left;
}

export function rightOf(block: Block): Block {
  return table.fields[block + Field.right | 0] as Block;
}

export function setRight(block: Block, right: Block): void {
  table.fields[block + Field.right | 0] = right;
}

export function nextOf(block: Block): Block {
  return table.fields[block] as Block;
}

export function setNext(block: Block, next: Block): void {
  table.fields[block] = next;
}

export function previousOf(block: Block): Block {
  return table.fields[block + Field.previous | 0] as Block;
}

export function setPrevious(block: Block, previous: Block): void {
  table.fields[block + Field.previous | 0] = previous;
}

/** Notes on a taken block its stream's clock, and how many of its bytes were not asked for. */
export function stamp(block: Block, time: number, padding: number): void {
  table.fields[block] = time;
  table.fields[block + Field.padding | 0] = padding;
}

export function allocatedAt(block: Block): number {
  return table.fields[block + Field.allocatedAt];
}

export function paddingOf(block: Block): number {
  return table.fields[block + Field.padding | 0];
}

export function requestedBytesOf(block: Block): number {
  return bytesOf(block) - paddingOf(block);
}

export function bytesOf(block: Block): number {
  return unitsOf(block) * UNIT;
}

export function totalBytes(blocks: Iterable<Block>): number {
  let bytes = 0;
  for (const block of blocks) bytes += bytesOf(block);
  return bytes;
}

export function fillsRegion(block: Block): boolean {
  return (leftOf(block) | rightOf(block)) === 0;
}
