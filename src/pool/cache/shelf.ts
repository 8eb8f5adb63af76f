import type { Timeline } from "../../device/timeline.ts";
import { type Block, type FreeList, leftOf, listOf, NONE, rightOf, TAKEN } from "../../heap/block.ts";
import { claimList, isEmpty, largestBlocks, releaseList, remove } from "../../heap/free_list.ts";
import * as heap from "../../heap/heap.ts";
import * as regions from "../../heap/region.ts";
import { MiB } from "../../util/size.ts";

const { coalesce, joinNext } = heap;
const { emptiesWatchedRegion, regionOf } = regions;

/** Requests under this size are small, and are served from slabs. */
export const SMALL_BYTES = MiB;

/** To find the largest block, this many of a list stand for all: the sizes in one bin differ by 3% at most. */
export const MOST_COMPARED = 64;

export type SizeClass = "small" | "large";

export function sizeClassOf(bytes: number): SizeClass {
  return bytes < SMALL_BYTES ? "small" : "large";
}

/** A region of a pool: a segment, a range of pages, a slab, a loan or the blocks of an arena. */
export abstract class PoolRegion extends regions.Region {
  /** The class of the requests that it serves. */
  readonly size: SizeClass = "large";
  /** Whether its blocks, once freed, can serve other requests. */
  readonly reusable: boolean = true;
  /** For a slab or a loan, the taken blocks of other regions whose memory it is. */
  readonly parents: readonly Block[] = [];

  /** The slabs that are in it, by the block that each takes. */
  readonly children = new Map<Block, PoolRegion>();
  /** A block whose buffer has to be freed through `Shelf.put`, so that `aboutToFree` hears of it. */
  founder = NONE;

  /** Hears that one of its blocks is about to be shelved, unless that is by `Shelf.putIn`. */
  aboutToFree(_block: Block): void {}

  /** Whether no buffer or graph has a part of it, but for `except`. Its free blocks may be on several shelves. */
  holdsNothing(except: Block): boolean {
    for (let block = this.first; block !== NONE; block = rightOf(block)) {
      const held = listOf(block) === TAKEN || Shelf.holding(block)!.user === "graph";
      if (held && block !== except && !this.children.get(block)?.holdsNothing(except)) return false;
    }
    return true;
  }

  /** Keeps out every request but one for all of it. */
  seal(): void {
    this.leastRequest = this.units;
    for (const child of this.children.values()) child.seal();
  }

  get sealed(): boolean {
    return regions.leastRequestOf(this.first) >= this.units;
  }

  /** Hears, while it is `watched`, that all of it has become one free block on a shelf. */
  abstract emptied(shelf: Shelf): void;
}

export function poolRegionOf(block: Block): PoolRegion {
  return regionOf(block) as PoolRegion;
}

const shelves = new Map<FreeList, Shelf>();

/** Free blocks that the same streams may use: a list for each size class. Blocks merge only within a shelf. */
export class Shelf {
  small: FreeList = claimList();
  large: FreeList = claimList();
  /** The work that may still be using its blocks: a stream's, a graph's, or none. */
  readonly user: Timeline | "graph" | undefined;

  constructor(user?: Timeline | "graph") {
    this.user = user;
    this.#register();
  }

  #register(): void {
    shelves.set(this.small, this).set(this.large, this);
  }

  /** The shelf that a block is on, if it is free. */
  static holding(block: Block): Shelf | undefined {
    return shelves.get(listOf(block));
  }

  get empty(): boolean {
    return isEmpty(this.small) && isEmpty(this.large);
  }

  blocks(mostOfEachSize = Infinity): Block[] {
    return largestBlocks(this.small, mostOfEachSize).concat(largestBlocks(this.large, mostOfEachSize));
  }

  /** Frees a taken block. */
  put(block: Block): void {
    const region = poolRegionOf(block);
    if (this.user !== "graph") region.aboutToFree(block);
    this.putIn(this[region.size], block);
  }

  /** The same, for a caller that knows which of its lists the block belongs in. */
  putIn(list: FreeList, block: Block): void {
    const merged = coalesce(list, block);
    if (emptiesWatchedRegion(merged)) poolRegionOf(merged).emptied(this);
  }

  /** Takes over all of another shelf's blocks, in a time that depends only on the shorter of each two lists. */
  absorb(other: Shelf): void {
    for (const size of ["small", "large"] as const) {
      if (isLonger(other[size], this[size])) [this[size], other[size]] = [other[size], this[size]];
    }
    this.#register();
    other.#register();
    for (const block of other.blocks()) {
      remove(listOf(block), block);
      this.put(block);
    }
  }

  /**
   * Merges a free block with the free blocks beside it on any of `among`, and puts the result here. Returns it, unless
   * it emptied its region.
   */
  mergeAround(block: Block, among: readonly Shelf[]): Block {
    const mergeable = (neighbour: Block) => among.includes(Shelf.holding(neighbour)!);
    if (!mergeable(leftOf(block)) && !mergeable(rightOf(block))) return block;
    while (mergeable(leftOf(block))) block = leftOf(block);
    remove(listOf(block), block);
    for (let right = rightOf(block); mergeable(right); right = rightOf(block)) {
      remove(listOf(right), right);
      joinNext(block);
    }
    this.put(block);
    return block;
  }

  /** Gives its rows back. */
  discard(): void {
    for (const list of [this.small, this.large]) {
      shelves.delete(list);
      releaseList(list);
    }
  }
}

function isLonger(list: FreeList, other: FreeList): boolean {
  for (let most = 1;; most *= 8) {
    const [length, otherLength] = [largestBlocks(list, most).length, largestBlocks(other, most).length];
    if (length < most || otherLength < most) return length > otherLength;
  }
}
