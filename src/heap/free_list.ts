// A free list is a set of free blocks, binned by size: two-level segregated fit (TLSF). Each power of two is a level of
// 32 bins. One bitmap for each level and one of the levels find the next bin in use, in constant time.
// `| 0` tells V8 that a sum cannot overflow, which saves it a check.
import * as bits from "./bits.ts";
import * as blocks from "./block.ts";
import * as regions from "./region.ts";
import * as tables from "./table.ts";
import type { Block, FreeList } from "./table.ts";

const { lowestBit } = bits;
const { NONE, TAKEN } = blocks;
const { leastRequestOf } = regions;
const { Rows, table } = tables;

/** A list's row: the first block of each bin, then the bitmaps. */
const enum Field {
  levels = 27,
  bins = 32 * levels,
  binBitmaps = bins,
  levelBitmap = binBitmaps + levels,
  length,
}

const enum Search {
  /** How many blocks of a bin a search looks at, which keeps it constant in time. */
  probes = 8,
}

const rows = new Rows(Field.length);

export function claimList(): FreeList {
  return rows.claimZeroed() as FreeList;
}

export function releaseList(list: FreeList): void {
  rows.release(list);
}

export function isEmpty(list: FreeList): boolean {
  return table.fields[list + Field.levelBitmap | 0] === 0;
}

/** The bin for a size. Sizes under 64 have one each; above, a bin spans at most 1/32 of its sizes. */
function binOf(units: number): number {
  const shift = 26 - Math.clz32(units | 32);
  return (shift << 5) + (units >> shift) | 0;
}

/** For tests. Calls to an exported name are slower, even from its own file. */
export const binFor = binOf;

/** A bin's head has a block's `next` and no other field, and stands before the bin's first block. */
function headOf(list: FreeList, bin: number): Block {
  return (list + bin | 0) as Block;
}

/** Adds a block of `units` to the front of its bin. */
export function insert(list: FreeList, block: Block, units: number): void {
  const { fields, next, previous } = table;
  const bin = binOf(units);
  const head = headOf(list, bin);
  const first = next[head];
  table.list[block] = list;
  previous[block] = head;
  next[block] = first;
  previous[first] = block;
  next[head] = block;
  fields[list + (Field.binBitmaps + (bin >> 5)) | 0] |= 1 << bin;
  fields[list + Field.levelBitmap | 0] |= 1 << (bin >> 5);
}

export function remove(list: FreeList, block: Block): void {
  const { fields, next, previous } = table;
  const before = previous[block];
  const after = next[block];
  const bin = before - list | 0;
  table.list[block] = TAKEN;
  next[before] = after;
  previous[after] = before;
  // It was alone in its bin if nothing came after it, and the bin's head before it.
  if (after === NONE && bin >= 0 && bin < Field.bins) {
    const bins = fields[list + (Field.binBitmaps + (bin >> 5)) | 0] ^= 1 << bin;
    // Clears the level's bit if no bin is left, without a branch that the processor would often guess wrong.
    fields[list + Field.levelBitmap | 0] ^= Math.clz32(bins) >> 5 << (bin >> 5);
  }
}

/** The first bin in use above `bin`, or 0, which is always empty. */
function binAbove(list: FreeList, bin: number): number {
  const { fields } = table;
  const bitmaps = list + Field.binBitmaps | 0;
  let level = bin >> 5;
  let bins = fields[bitmaps + level | 0] & (-2 << bin);
  if (bins === 0) {
    const levels = fields[list + Field.levelBitmap | 0] & (-2 << level);
    if (levels === 0) return 0;
    level = lowestBit(levels);
    bins = fields[bitmaps + level | 0];
  }
  return (level << 5) + lowestBit(bins) | 0;
}

/**
 * A block from the lowest bin that has one which holds the request, and whose region admits it. It looks at only the
 * first few of each bin, so it can miss one that `findWhere` finds.
 */
export function find(list: FreeList, units: number): Block {
  const { next } = table;
  let bin = binOf(units);
  let block = next[headOf(list, bin)];
  let probes: number = Search.probes;
  // The request's own bin may hold blocks that are too small. `NONE` is too small for anything.
  while (table.units[block] < units || leastRequestOf(block) > units) {
    block = next[block];
    if (--probes > 0 && block !== NONE) continue;
    bin = binAbove(list, bin);
    if (bin === 0) return NONE;
    block = next[headOf(list, bin)];
    probes = Search.probes;
  }
  return block;
}

/** The best fit among all the blocks that `accept` takes. */
export function findWhere(list: FreeList, units: number, accept: (block: Block) => boolean): Block {
  const { next } = table;
  let bin = binOf(units);
  do {
    for (let block = next[headOf(list, bin)]; block !== NONE; block = next[block]) {
      if (table.units[block] >= units && accept(block)) return block;
    }
    bin = binAbove(list, bin);
  } while (bin !== 0);
  return NONE;
}

/** Up to `most` blocks, from the largest bin down to that of `leastUnits`. */
export function largestBlocks(list: FreeList, most = Infinity, leastUnits = 1): Block[] {
  const { fields, next } = table;
  const found: Block[] = [];
  const lastBin = binOf(leastUnits);
  for (let level = 31 - Math.clz32(fields[list + Field.levelBitmap]); level >= 0; level--) {
    for (let bins = fields[list + Field.binBitmaps + level]; bins !== 0;) {
      const bin = (level << 5) + 31 - Math.clz32(bins);
      if (bin < lastBin) return found;
      bins ^= 1 << bin;
      for (let block = next[headOf(list, bin)]; block !== NONE; block = next[block]) {
        if (found.push(block) >= most) return found;
      }
    }
  }
  return found;
}
