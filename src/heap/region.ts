import * as blocks from "./block.ts";
import * as tables from "./table.ts";
import type { Block, RegionRow } from "./table.ts";

const { NONE, TAKEN, UNIT } = blocks;
const { BLOCK_FIELDS, Rows, table } = tables;

/** What a cache hit needs of a region is in a row, and the rest in its object. */
const enum Field {
  /** First, so that a search reads it without an addition. */
  leastRequest,
  unwatched,
  id,
  baseLow,
  baseHigh,
  length,
}

export const blockRows: tables.Rows = new Rows(BLOCK_FIELDS);
const regionRows = new Rows(Field.length);
const byId: (Region | undefined)[] = [];
const spareIds: number[] = [];

/** A contiguous range of addresses, tiled by blocks. Blocks never merge across regions. */
export class Region {
  readonly base: number;
  units: number;
  /** The block at offset 0, which no merge removes. A new region is this one block, taken. */
  readonly first: Block;
  readonly #row: RegionRow;

  constructor(base: number, units: number) {
    const row = regionRows.claimZeroed() as RegionRow;
    const first = blockRows.claimZeroed() as Block;
    const id = spareIds.pop() ?? byId.length;
    this.base = base;
    this.units = units;
    this.first = first;
    this.#row = row;
    byId[id] = this;
    table.fields[row + Field.id] = id;
    table.fields[row + Field.baseLow] = base;
    table.fields[row + Field.baseHigh] = base / 2 ** 32;
    table.units[first] = units;
    table.region[first] = row;
    table.list[first] = TAKEN;
  }

  get bytes(): number {
    return this.units * UNIT;
  }

  /** Moves the end of a region that is one taken block. */
  resize(units: number): void {
    this.units = table.units[this.first] = units;
  }

  /** Searches pass over this region for any request of fewer units. */
  set leastRequest(units: number) {
    table.fields[this.#row + Field.leastRequest] = units;
  }

  /** Whether the free that empties it is to be noticed, as it is at first. A loop that empties it each time need not. */
  set watched(watched: boolean) {
    table.fields[this.#row + Field.unwatched] = watched ? 0 : 1;
  }

  /** Its blocks, in address order. */
  blocks(): Block[] {
    const all: Block[] = [];
    for (let block = this.first; block !== NONE; block = table.right[block]) all.push(block);
    return all;
  }

  /** Gives its rows back. No list that is still in use may hold one of its blocks. */
  discard(): void {
    const id = table.fields[this.#row + Field.id];
    for (const block of this.blocks()) blockRows.release(block);
    regionRows.release(this.#row);
    byId[id] = undefined;
    spareIds.push(id);
  }
}

export function regionOf(block: Block): Region {
  return byId[table.fields[table.region[block] + Field.id]]!;
}

export function addressOf(block: Block): number {
  const { fields, region, offset } = table;
  const row = region[block];
  return fields[row + Field.baseHigh | 0] * 2 ** 32 + (fields[row + Field.baseLow | 0] >>> 0) + offset[block] * UNIT;
}

export function leastRequestOf(block: Block): number {
  return table.fields[table.region[block]];
}

/** Whether a free block is all of a watched region. It is one branch, and in a warm loop seldom taken. */
export function emptiesWatchedRegion(block: Block): boolean {
  const { fields, region, left, right } = table;
  return (left[block] | right[block] | fields[region[block] + Field.unwatched | 0]) === 0;
}
