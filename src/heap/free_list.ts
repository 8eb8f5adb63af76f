// Two-level segregated fit: each power of two is cut into 32 bins, and two bitmaps find the next bin in use.

const LEVELS = 27;

/** The bin for a size. Sizes under 64 have one each; above, a bin spans at most 1/32 of its sizes. */
export function binOf(units: number): number {
  const shift = 26 - Math.clz32(units | 32);
  return (shift << 5) + (units >> shift);
}

function lowestBit(bits: number): number {
  return 31 - Math.clz32(bits & (0 - bits | 0));
}

/** A set of free blocks, binned by size. Only blocks of the same list merge. `Heap` links the blocks. */
export class FreeList {
  readonly id: number;
  /** The first block of each bin. */
  readonly heads: Int32Array = new Int32Array(LEVELS * 32);
  readonly #bins = new Int32Array(LEVELS + 1);
  #levels = 0;

  constructor(id: number) {
    this.id = id;
  }

  get empty(): boolean {
    return this.#levels === 0;
  }

  markUsed(bin: number): void {
    this.#bins[bin >> 5] |= 1 << bin;
    this.#levels |= 1 << (bin >> 5);
  }

  markEmpty(bin: number): void {
    if ((this.#bins[bin >> 5] &= ~(1 << bin)) === 0) this.#levels &= ~(1 << (bin >> 5));
  }

  /** The first bin in use above `bin`, or 0. */
  above(bin: number): number {
    const here = this.#bins[bin >> 5] & (-2 << bin);
    if (here !== 0) return (bin & ~31) + lowestBit(here);
    const levels = this.#levels & (-2 << (bin >> 5));
    if (levels === 0) return 0;
    const level = lowestBit(levels);
    return (level << 5) + lowestBit(this.#bins[level]);
  }

  /** The last bin in use below `bin`, or 0. */
  below(bin: number = LEVELS * 32): number {
    const here = this.#bins[bin >> 5] & ~(-1 << bin);
    if (here !== 0) return (bin & ~31) + 31 - Math.clz32(here);
    const levels = this.#levels & ~(-1 << (bin >> 5));
    if (levels === 0) return 0;
    const level = 31 - Math.clz32(levels);
    return (level << 5) + 31 - Math.clz32(this.#bins[level]);
  }
}
