// Fast bins hold freed blocks of up to 1 MiB, unmerged and stacked by exact size. Programs repeat their sizes, and a
// hit here skips the search, the split and the merge. To the heap they are still taken, so empty them before concluding
// that there is no room.
import * as bits from "./bits.ts";
import * as blocks from "./block.ts";
import * as tables from "./table.ts";
import type { Block } from "./table.ts";

const { lowestBit } = bits;
const { NONE } = blocks;
const { Rows, table } = tables;

export type FastBins = number & { readonly row: "fast bins" };

/** The row of a set of fast bins. Between these fields, the top of each stack is at the index of its size. */
const enum Field {
  count = 0,
  /** A bit for each size that has been pushed, so that a walk skips the rest. */
  bitmap = 4097,
  length = bitmap + 129,
}

const enum Limit {
  /** Bounds the work of emptying it. */
  blocks = 2048,
}

const rows = new Rows(Field.length);

export function claimFastBins(): FastBins {
  return rows.claimZeroed() as FastBins;
}

export function releaseFastBins(list: FastBins): void {
  rows.release(list);
}

export function pop(list: FastBins, units: number): Block {
  const { fields, next } = table;
  const top = list + units | 0;
  const block = fields[top] as Block;
  if (block !== NONE) {
    fields[top] = next[block];
    fields[list] = fields[list] - 1 | 0;
  }
  return block;
}

/** Returns whether it is now full, and must be emptied. */
export function push(list: FastBins, block: Block, units: number): boolean {
  const { fields, next } = table;
  const top = list + units | 0;
  next[block] = fields[top] as Block;
  fields[top] = block;
  fields[list + (Field.bitmap + (units >> 5)) | 0] |= 1 << units;
  return (fields[list] = fields[list] + 1 | 0) === Limit.blocks;
}

export function stackedBlocks(list: FastBins): Block[] {
  const { fields, next } = table;
  const stacked: Block[] = [];
  const count = fields[list + Field.count];
  for (let word = 0; stacked.length < count; word++) {
    for (let sizes = fields[list + Field.bitmap + word]; sizes !== 0;) {
      const units = 32 * word + lowestBit(sizes);
      sizes ^= 1 << units;
      for (let block = fields[list + units] as Block; block !== NONE; block = next[block]) stacked.push(block);
    }
  }
  return stacked;
}

/** Empties it, from the smallest size up. */
export function popEach(list: FastBins, visit: (block: Block) => void): void {
  for (let word = 0; table.fields[list + Field.count] > 0; word++) {
    for (let sizes = table.fields[list + Field.bitmap + word]; sizes !== 0;) {
      const units = 32 * word + lowestBit(sizes);
      sizes ^= 1 << units;
      for (let block = pop(list, units); block !== NONE; block = pop(list, units)) visit(block);
    }
    table.fields[list + Field.bitmap + word] = 0;
  }
}
