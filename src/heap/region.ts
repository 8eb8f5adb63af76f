import * as blocks from "./block.ts";
import type { Block, RegionRow } from "./block.ts";
import * as tables from "./table.ts";

const {
  claimBlock,
  leftOf,
  NONE,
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
  UNIT,
} = blocks;
const { Rows, table } = tables;

/** What a cache hit needs of a region is in a row, and the rest in its object. */
const enum Field {
  id,
  baseLow,
  baseHigh,
  leastRequest,
  ignored,
  length,
}

const rows = new Rows(Field.length);
const byId: (Region | undefined)[] = [];
const spareIds: number[] = [];

/** A contiguous range of addresses, tiled by blocks. Blocks never merge across regions. */
export class Region {
  readonly base: number;
  readonly units: number;
  /** The block at offset 0, which no merge removes. A new region is this one block, taken. */
  readonly first: Block;
  readonly #row: RegionRow;

  constructor(base: number, units: number) {
    const row = rows.claimZeroed() as RegionRow, first = claimBlock(row), id = spareIds.pop() ?? byId.length;
    this.base = base;
    this.units = units;
    this.first = first;
    this.#row = row;
    byId[id] = this;
    table.fields[row + Field.id] = id;
    table.fields[row + Field.baseLow] = base;
    table.fields[row + Field.baseHigh] = base / 2 ** 32;
    setUnits(first, units);
    setOffset(first, 0);
    setList(first, TAKEN);
    setLeft(first, NONE);
    setRight(first, NONE);
  }

  get bytes(): number {
    return this.units * UNIT;
  }

  /** Searches pass over this region for any request of fewer units. */
  set leastRequest(units: number) {
    table.fields[this.#row + Field.leastRequest] = units;
  }

  /** Whether `emptiesWatchedRegion` holds for it. It does at first. */
  set watched(watched: boolean) {
    table.fields[this.#row + Field.ignored] = watched ? 0 : 1;
  }

  /** Its blocks, in address order. */
  blocks(): Block[] {
    const blocks: Block[] = [];
    for (let block = this.first; block !== NONE; block = rightOf(block)) blocks.push(block);
    return blocks;
  }

  /** Gives its rows back. No list that is still in use may hold one of its blocks. */
  discard(): void {
    const id = table.fields[this.#row + Field.id];
    for (const block of this.blocks()) releaseBlock(block);
    rows.release(this.#row);
    byId[id] = undefined;
    spareIds.push(id);
  }
}

export function regionOf(block: Block): Region {
  return byId[table.fields[regionRowOf(block) + Field.id]]!;
}

export function addressOf(block: Block): number {
  const row = regionRowOf(block);
  return table.fields[row + Field.baseHigh | 0] * 2 ** 32 + (table.fields[row + Field.baseLow | 0] >>> 0) +
    offsetOf(block) * UNIT;
}

export function leastRequestOf(block: Block): number {
  return table.fields[regionRowOf(block) + Field.leastRequest | 0];
}

/** Whether a free block is all of a watched region. It is one branch, and in a warm loop seldom taken. */
export function emptiesWatchedRegion(block: Block): boolean {
  return (leftOf(block) | rightOf(block) | table.fields[regionRowOf(block) + Field.ignored | 0]) === 0;
}
