// Two-level segregated fit: each power of two is cut into 32 bins, and two bitmaps find the next bin in use.
import type { Block } from "./block.ts";

const LEVELS = 27;
/** How many blocks of a bin a search looks at, which keeps it constant in time. */
const PROBES = 8;

/** The bin for a size. Sizes under 64 have one each; above, a bin spans at most 1/32 of its sizes. */
export function binOf(units: number): number {
  const shift = 26 - Math.clz32(units | 32);
  return (shift << 5) + (units >> shift);
}

function lowestBit(bits: number): number {
  return 31 - Math.clz32(bits & (0 - bits | 0));
}

function admits(block: Block, units: number, picky: boolean): boolean {
  const { region } = block;
  return units >= region.leastOpener || (units >= region.leastRequest && !(picky && block.fillsRegion));
}

const NO_HEADS: readonly (Block | null)[] = Array.from({ length: LEVELS * 32 }, () => null);

/** A set of free blocks, binned by size. Only blocks of the same list merge. */
export class FreeList {
  readonly #heads = NO_HEADS.slice();
  readonly #bins = new Int32Array(LEVELS);
  #levels = 0;

  get empty(): boolean {
    return this.#levels === 0;
  }

  add(block: Block): void {
    const bin = binOf(block.units), head = this.#heads[bin];
    block.list = this;
    block.previous = null;
    block.next = head;
    this.#heads[bin] = block;
    if (head !== null) head.previous = block;
    this.#bins[bin >> 5] |= 1 << bin;
    this.#levels |= 1 << (bin >> 5);
  }

  remove(block: Block): void {
    const { previous, next } = block;
    block.list = null;
    if (next !== null) next.previous = previous;
    if (previous !== null) previous.next = next;
    else {
      const bin = binOf(block.units);
      this.#heads[bin] = next;
      if (next === null && (this.#bins[bin >> 5] &= ~(1 << bin)) === 0) this.#levels &= ~(1 << (bin >> 5));
    }
  }

  /** A block from the lowest bin that has one for the request. */
  find(units: number, picky: boolean): Block | null {
    let bin = binOf(units);
    do {
      // The request's own bin may hold blocks that are too small.
      for (let block = this.#heads[bin], probes = PROBES; block !== null && probes > 0; block = block.next, probes--) {
        if (block.units >= units && admits(block, units, picky)) return block;
      }
      bin = this.#above(bin);
    } while (bin !== 0);
    return null;
  }

  /** The first bin in use above `bin`, or 0. */
  #above(bin: number): number {
    const here = this.#bins[bin >> 5] & (-2 << bin);
    if (here !== 0) return (bin & ~31) + lowestBit(here);
    const levels = this.#levels & (-2 << (bin >> 5));
    if (levels === 0) return 0;
    const level = lowestBit(levels);
    return (level << 5) + lowestBit(this.#bins[level]);
  }

  /** Up to `most` blocks, from the largest bin down. */
  blocks(most = Infinity): Block[] {
    const blocks: Block[] = [];
    for (let level = 31 - Math.clz32(this.#levels); level >= 0; level--) {
      for (let bits = this.#bins[level]; bits !== 0;) {
        const bit = 31 - Math.clz32(bits);
        bits ^= 1 << bit;
        for (let block = this.#heads[(level << 5) + bit]; block !== null; block = block.next) {
          if (blocks.push(block) >= most) return blocks;
        }
      }
    }
    return blocks;
  }
}
