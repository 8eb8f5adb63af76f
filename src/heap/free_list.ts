// A free list is a set of free blocks, binned by size: two-level segregated fit (TLSF). Each power of two is a level of
// 32 bins. One bitmap for each level and one of the levels find the next bin in use, in constant time.
import * as blocks from "./block.ts";
import type { Block, FreeList } from "./block.ts";
import * as regions from "./region.ts";
import * as tables from "./table.ts";

const { nextOf, NONE, previousOf, setList, setNext, setPrevious, TAKEN, unitsOf } = blocks;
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

function lowestBit(bits: number): number {
  return 31 - Math.clz32(bits & (0 - bits | 0));
}

/** A bin's head has a block's `next` and no other field, and stands before the bin's first block. */
function headOf(list: FreeList, bin: number): Block {
  return (list + bin | 0) as Block;
}

/** Adds a block of `units` to the front of its bin. */
export function insert(list: FreeList, block: Block, units: number): void {
  const bin = binOf(units), head = headOf(list, bin), next = nextOf(head);
  setList(block, list);
  setPrevious(block, head);
  setNext(block, next);
  setPrevious(next, block);
  setNext(head, block);
  table.fields[list + Field.binBitmaps + (bin >> 5) | 0] |= 1 << bin;
  table.fields[list + Field.levelBitmap | 0] |= 1 << (bin >> 5);
}

export function remove(list: FreeList, block: Block): void {
  const previous = previousOf(block), next = nextOf(block), bin = previous - list | 0;
  setList(block, TAKEN);
  setNext(previous, next);
  setPrevious(next, previous);
  const wasFirst = bin >>> 0 < Field.bins;
  if (wasFirst && next === NONE) {
    const bins = table.fields[list + Field.binBitmaps + (bin >> 5) | 0] &= ~(1 << bin);
    // Clears the level's bit if no bin is left, without a branch that the processor would often guess wrong.
    table.fields[list + Field.levelBitmap | 0] &= ~(Math.clz32(bins) >> 5 << (bin >> 5));
  }
}

/** The first bin in use above `bin`, or 0, which is always empty. */
function binAbove(list: FreeList, bin: number): number {
  let level = bin >> 5, bins = table.fields[list + Field.binBitmaps + level | 0] & (-2 << bin);
  if (bins === 0) {
    const levels = table.fields[list + Field.levelBitmap | 0] & (-2 << level);
    if (levels === 0) return 0;
    level = lowestBit(levels);
    bins = table.fields[list + Field.binBitmaps + level | 0];
  }
  return (level << 5) + lowestBit(bins) | 0;
}

/** The best fit: a block from the lowest bin that has one which holds the request, and whose region admits it. */
export function find(list: FreeList, units: number): Block {
  const bin = binOf(units);
  let block = nextOf(headOf(list, bin));
  // Nearly always it is the first of the request's own bin, or else the first of the next bin in use.
  if (unitsOf(block) < units) {
    if (nextOf(block) !== NONE) return search(list, units);
    block = nextOf(headOf(list, binAbove(list, bin)));
  }
  return leastRequestOf(block) <= units ? block : search(list, units);
}

function search(list: FreeList, units: number): Block {
  let bin = binOf(units);
  do {
    // The request's own bin may hold blocks that are too small.
    let block = nextOf(headOf(list, bin));
    for (let probes = Search.probes; block !== NONE && probes > 0; probes--) {
      if (unitsOf(block) >= units && leastRequestOf(block) <= units) return block;
      block = nextOf(block);
    }
    bin = binAbove(list, bin);
  } while (bin !== 0);
  return NONE;
}

/** Like `find`, but `accept` decides in the regions' place, and no block is passed over unseen. */
export function findWhere(list: FreeList, units: number, accept: (block: Block) => boolean): Block {
  let bin = binOf(units);
  do {
    for (let block = nextOf(headOf(list, bin)); block !== NONE; block = nextOf(block)) {
      if (unitsOf(block) >= units && accept(block)) return block;
    }
    bin = binAbove(list, bin);
  } while (bin !== 0);
  return NONE;
}

/** Up to `most` blocks, from the largest bin down to that of `leastUnits`. */
export function largestBlocks(list: FreeList, most = Infinity, leastUnits = 1): Block[] {
  const blocks: Block[] = [], lastBin = binOf(leastUnits);
  for (let level = 31 - Math.clz32(table.fields[list + Field.levelBitmap]); level >= 0; level--) {
    for (let bins = table.fields[list + Field.binBitmaps + level]; bins !== 0;) {
      const bin = (level << 5) + 31 - Math.clz32(bins);
      if (bin < lastBin) return blocks;
      bins ^= 1 << bin;
      for (let block = nextOf(headOf(list, bin)); block !== NONE; block = nextOf(block)) {
        if (blocks.push(block) >= most) return blocks;
      }
    }
  }
  return blocks;
}
