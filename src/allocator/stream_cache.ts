import type { Release, ReleaseQueue } from "../device/release_queue.ts";
import type { GpuStream } from "../device/stream.ts";
import * as blocks from "../heap/block.ts";
import type { Block, FreeList } from "../heap/block.ts";
import * as bins from "../heap/fast_bins.ts";
import type { FastBins } from "../heap/fast_bins.ts";
import * as lists from "../heap/free_list.ts";
import * as heap from "../heap/heap.ts";
import type { Usage } from "../heap/usage.ts";
import * as freeLists from "../resources/free_lists.ts";
import type { FreeLists, SizeClass } from "../resources/free_lists.ts";
import type { Customer } from "../resources/resource.ts";
import type { SplitBudget } from "../resources/split_budget.ts";

const { NONE, paddingOf, stamp, UNIT, unitsOf } = blocks;
const { find, isEmpty } = lists;
const { splitOff } = heap;
const { pop, push } = bins;
const { SMALL_BYTES } = freeLists;
const SMALL_UNITS = SMALL_BYTES / UNIT | 0;
const NO_BINS = 0 as FastBins;

/** What the stream caches of a pool have in common. */
export interface Commons<Owner> {
  /** Whatever the layers above need to reach from a buffer. */
  readonly owner: Owner;
  /** Whether the host writes to the memory, so that a stream's own order does not make a freed block safe. */
  readonly onHost: boolean;
  readonly usage: Usage;
  readonly budget: SplitBudget;
  readonly idle: FreeLists;
  readonly releases: ReleaseQueue;
  /**
   * Whether a miss has ever found free memory tied to another, busy stream. An idle block is tied to a stream once that
   * has used it, and by best fit alone one stream would draw in all of them, and leave the others to grow the pool.
   */
  readonly contended: boolean;
}

/**
 * One stream's part of a pool. A freed block moves from `recent` to `fenced` when another stream runs short and an
 * event is recorded, and on to the pool's `idle` lists when that event has passed. This stream may use all three.
 */
export class StreamCache<Owner = unknown> implements Customer {
  // Declared, since a field that is first undefined costs V8 a type check at every read.
  declare readonly stream: GpuStream;
  declare readonly owner: Owner;
  declare recent: FreeLists;
  declare private readonly commons: Commons<Owner>;
  // These two are copied from `commons`, which saves the hit a load.
  declare private readonly idle: FreeLists;
  declare private readonly usage: Usage;
  declare private readonly bins: FastBins;
  /** Whether `take` and `put` may be used. `Cache` clears it whenever anything needs a closer look. */
  fast = false;
  /** The lists that only this stream may take from, and all that it may. */
  ownLists: readonly FreeLists[];
  lists: readonly FreeLists[];
  #fenced: Release | undefined;

  constructor(stream: GpuStream, commons: Commons<Owner>) {
    const { owner, onHost, usage, idle } = commons;
    this.commons = commons;
    this.stream = stream;
    this.owner = owner;
    this.usage = usage;
    this.idle = idle;
    this.ownLists = onHost ? [] : [new freeLists.FreeLists(stream.timeline), new freeLists.FreeLists(stream.timeline)];
    this.lists = [...this.ownLists, idle];
    this.recent = this.lists[0];
    this.bins = onHost ? NO_BINS : bins.claimFastBins();
  }

  /** The cache hit: a block, counted as live, for a whole number of bytes from 1 to 2^31 - 1. */
  take(bytes: number): Block {
    const units = (bytes - 1 >> 8) + 1;
    const small = bytes < SMALL_BYTES;
    let block = small ? pop(this.bins, units) : NONE;
    if (block === NONE) {
      const { recent, idle } = this;
      const idleList = small ? idle.small : idle.large;
      block = find(small ? recent.small : recent.large, units);
      if (!isEmpty(idleList) && !this.fencedComeFirst()) block = this.orIdle(block, idleList, units);
      if (block === NONE) return NONE;
      splitOff(block, units);
    }
    const padding = 0 - bytes & 255;
    stamp(block, this.stream.timeline.stamp, padding);
    this.usage.add(units, padding, small);
    return block;
  }

  /** The hit does not search the fenced lists, so it leaves idle blocks to the miss, which does. */
  private fencedComeFirst(): boolean {
    return this.commons.contended && !this.ownLists[1].empty;
  }

  /** The better of a block of its own and an idle one. Once streams are `contended`, an idle block comes last. */
  private orIdle(own: Block, idleList: FreeList, units: number): Block {
    return this.commons.contended && own !== NONE ? own : smaller(own, find(idleList, units));
  }

  /** A second try: in a warm loop, merging the fast bins nearly always makes room for a small request. */
  takeAfterMerging(bytes: number): Block {
    if (bytes >= SMALL_BYTES) return NONE;
    this.mergeBins();
    return this.take(bytes);
  }

  /** The fast free. Large blocks merge at once, since where they go decides how much memory the pool needs. */
  put(block: Block): void {
    const { usage, recent } = this;
    const units = unitsOf(block);
    const padding = paddingOf(block);
    // This is whether its bytes are under `SMALL_BYTES`, in small integers.
    const small = units - (padding + UNIT - 1 >> 8) < SMALL_UNITS;
    usage.remove(units, padding, small);
    if (usage.tight) this.putChecked(block);
    else if (!small) recent.putIn(recent.large, block);
    else if (push(this.bins, block, units)) this.mergeBins();
  }

  /** Frees a block that is no longer counted, and tells the split budget. */
  putChecked(block: Block): void {
    if (this.usage.tight) this.mergeBins();
    this.commons.budget.noteFree(block);
    this.recent.put(block);
  }

  /** The best fit in any of its lists, still free. */
  bestFit(size: SizeClass, units: number): Block {
    let best = NONE;
    for (const lists of this.ownLists) best = smaller(best, find(lists[size], units));
    return this.orIdle(best, this.idle[size], units);
  }

  /** The same, taken but not counted. */
  takeCached(size: SizeClass, units: number): Block {
    const binned = size === "small" && units <= SMALL_UNITS && this.ordered ? pop(this.bins, units) : NONE;
    if (binned !== NONE) return binned;
    const best = this.bestFit(size, units);
    return best === NONE ? NONE : splitOff(best, units);
  }

  mergeBins(): void {
    if (this.ordered) bins.popEach(this.bins, (block) => this.recent.putIn(this.recent.small, block));
  }

  binnedBlocks(): Block[] {
    return this.ordered ? bins.stackedBlocks(this.bins) : [];
  }

  /** Whether its free blocks are tied to its stream. */
  get ordered(): boolean {
    return this.recent !== this.idle;
  }

  /** Whether no block is in its own lists, after `mergeBins`. */
  get empty(): boolean {
    return this.ownLists.every((lists) => lists.empty);
  }

  /** Makes its blocks idle if its stream has finished, and returns whether it has. If not, an event is recorded for them. */
  makeIdle(): boolean {
    const idle = this.stream.timeline.idle();
    if (idle) this.passOnTo(this.idle);
    else if (this.ownLists[1].empty) this.fence();
    return idle;
  }

  /** Gives up its free blocks to lists whose users are ordered after its stream. */
  passOnTo(taker: FreeLists): void {
    this.mergeBins();
    if (this.#fenced !== undefined) this.commons.releases.cancel(this.#fenced);
    for (const lists of this.ownLists) taker.absorb(lists);
  }

  /** Puts all its free blocks behind one event. */
  fence(): void {
    this.mergeBins();
    if (this.recent.empty) return;
    const [recent, fenced] = this.ownLists;
    const fence = this.stream.timeline.mark();
    if (this.#fenced !== undefined) this.commons.releases.cancel(this.#fenced);
    fenced.absorb(recent);
    this.#fenced = this.commons.releases.add([fence], () => this.idle.absorb(fenced));
  }

  /** Frees its lists' rows in the table. Nothing more runs on its stream, so its remaining buffers are idle once freed. */
  retire(): void {
    if (!this.ordered) return;
    for (const lists of this.ownLists) lists.discard();
    bins.releaseFastBins(this.bins);
    this.recent = this.idle;
    this.ownLists = [];
    this.lists = [this.idle];
    this.fast = false;
  }
}

/** The smaller of two blocks, or the first if they are equal. */
function smaller(a: Block, b: Block): Block {
  return a === NONE || (b !== NONE && unitsOf(b) < unitsOf(a)) ? b : a;
}
