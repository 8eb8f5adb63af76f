import type { Timeline } from "../device/timeline.ts";
import { type Block, type FreeList, leftOf, listOf, NONE, rightOf } from "../heap/block.ts";
import { claimList, isEmpty, largestBlocks, releaseList, remove } from "../heap/free_list.ts";
import * as heap from "../heap/heap.ts";
import * as regions from "../heap/region.ts";
import { MiB } from "../util/size.ts";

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

/** A region of a pool: a segment, a range of pages, a slab or an aliased allocation. */
export abstract class PoolRegion extends regions.Region {
  /** The class of the requests that it serves. */
  readonly size: SizeClass = "large";
  /** For a slab or an aliased allocation, the taken blocks of other regions whose memory it is. */
  readonly parents: readonly Block[] = [];
  /** The slabs that are in it, by the block that each takes. */
  readonly children = new Map<Block, PoolRegion>();
  /** What it takes of the split budget. */
  strandableBytes = 0;

  /** Whether it keeps out every request but one for all of it. */
  get sealed(): boolean {
    return regions.leastRequestOf(this.first) >= this.units;
  }

  /** Hears, while it is `watched`, that all of it has become one free block. */
  abstract emptied(lists: FreeLists): void;
}

export function poolRegionOf(block: Block): PoolRegion {
  return regionOf(block) as PoolRegion;
}

const owners = new Map<FreeList, FreeLists>();

/** Free blocks that the same streams may use: a list for each size class. Blocks merge only within a list. */
export class FreeLists {
  small: FreeList = claimList();
  large: FreeList = claimList();
  /** The work that may still be using its blocks: a stream's, a graph's, or none. */
  readonly user: Timeline | "graph" | undefined;

  constructor(user?: Timeline | "graph") {
    this.user = user;
    this.#register();
  }

  #register(): void {
    owners.set(this.small, this).set(this.large, this);
  }

  /** The lists that a block is in, if it is free. */
  static holding(block: Block): FreeLists | undefined {
    return owners.get(listOf(block));
  }

  get empty(): boolean {
    return isEmpty(this.small) && isEmpty(this.large);
  }

  blocks(mostOfEachSize = Infinity): Block[] {
    return largestBlocks(this.small, mostOfEachSize).concat(largestBlocks(this.large, mostOfEachSize));
  }

  /** Frees a taken block. */
  put(block: Block): void {
    this.putIn(poolRegionOf(block).size === "small" ? this.small : this.large, block);
  }

  /** The same, for a caller that knows which of its lists the block belongs in. */
  putIn(list: FreeList, block: Block): void {
    const merged = coalesce(list, block);
    if (emptiesWatchedRegion(merged)) tellEmptied(merged, this);
  }

  /** Takes over all of another's blocks, in a time that depends only on the shorter of each two lists. */
  absorb(other: FreeLists): void {
    if (other.empty) return;
    if (isLonger(other.small, this.small)) [this.small, other.small] = [other.small, this.small];
    if (isLonger(other.large, this.large)) [this.large, other.large] = [other.large, this.large];
    this.#register();
    other.#register();
    for (const block of other.blocks()) {
      remove(listOf(block), block);
      this.put(block);
    }
  }

  /** Merges a free block with the free blocks beside it in any of `among`, and puts the result here. */
  mergeAround(block: Block, among: readonly FreeLists[]): void {
    const mergeable = (neighbour: Block) => among.includes(FreeLists.holding(neighbour)!);
    if (!mergeable(leftOf(block)) && !mergeable(rightOf(block))) return;
    while (mergeable(leftOf(block))) block = leftOf(block);
    remove(listOf(block), block);
    for (let right = rightOf(block); right !== NONE && mergeable(right); right = rightOf(block)) {
      remove(listOf(right), right);
      joinNext(block);
    }
    this.put(block);
  }

  /** Frees the lists' rows in the table. */
  discard(): void {
    for (const list of [this.small, this.large]) {
      owners.delete(list);
      releaseList(list);
    }
  }
}

/** Apart from the free, which V8 would otherwise compile again for each kind of region that it meets. */
function tellEmptied(block: Block, lists: FreeLists): void {
  poolRegionOf(block).emptied(lists);
}

function isLonger(list: FreeList, other: FreeList): boolean {
  for (let most = 1;; most *= 8) {
    const length = largestBlocks(list, most).length;
    const otherLength = largestBlocks(other, most).length;
    if (length < most || otherLength < most) return length > otherLength;
  }
}
