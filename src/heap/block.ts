import type { FreeList } from "./free_list.ts";

/** Sizes and offsets count in units of this many bytes, which is also the alignment. */
export const UNIT = 256;
/** The largest block, just under 512 GiB: up to here V8 keeps sizes as small integers. */
export const MAX_UNITS = 2 ** 31 - 1;

export function unitsFor(bytes: number): number {
  return Math.ceil(bytes / UNIT);
}

/** A contiguous range of addresses. Blocks never merge across regions. */
export class Region {
  /** Smaller requests are kept out, so that none of them pins the whole region. */
  leastRequest = 0;
  /** While the heap is `picky`, smaller requests are kept out as long as all of the region is free. */
  leastOpener = 0;
  /** From `initialSize`, and so given up only under pressure. */
  initial = false;
  readonly base: number;
  readonly units: number;
  /** For a slab of the small pool, the large block that it lives in. */
  readonly parent: Block | null;
  /** The block at offset 0, which no merge removes. */
  readonly first: Block = new Block(this);

  constructor(base: number, units: number, parent: Block | null = null) {
    this.base = base;
    this.units = units;
    this.parent = parent;
    this.first.units = units | 0;
  }
}

/** A piece of a region, free or taken. Only `Heap` and the lists change it. */
export class Block {
  units = 0;
  offset = 0;
  /** The list that holds it while it is free. */
  list: FreeList | null = null;
  /** Its neighbours by address. */
  left: Block | null = null;
  right: Block | null = null;
  /** Its neighbours in a bin or a quick list. */
  previous: Block | null = null;
  next: Block | null = null;
  /** For the owner of a taken block: when it was handed out, and how many of its bytes were not asked for. */
  born = 0;
  padding = 0;
  declare region: Region;

  constructor(region: Region) {
    this.region = region;
  }

  get address(): number {
    return this.region.base + this.offset * UNIT;
  }

  get bytes(): number {
    return this.units * UNIT;
  }

  get fillsRegion(): boolean {
    return this.left === null && this.right === null;
  }
}

export function totalBytes(blocks: readonly Block[]): number {
  return blocks.reduce((sum, block) => sum + block.bytes, 0);
}
