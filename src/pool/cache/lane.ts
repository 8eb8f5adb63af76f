import type { GpuStream } from "../../device/stream.ts";
import type { Fence } from "../../device/timeline.ts";
import * as blocks from "../../heap/block.ts";
import type { Block } from "../../heap/block.ts";
import * as lists from "../../heap/free_list.ts";
import * as heap from "../../heap/heap.ts";
import * as quickLists from "../../heap/quick_list.ts";
import type { QuickList } from "../../heap/quick_list.ts";
import * as shelves from "./shelf.ts";
import type { Shelf, SizeClass } from "./shelf.ts";
import type { SplitBudget, Trading } from "./splitting.ts";
import type { Usage } from "./usage.ts";

const { NONE, paddingOf, stamp, UNIT, unitsOf } = blocks;
const { find, isEmpty } = lists;
const { carve } = heap;
const { pop, push } = quickLists;
const { SMALL_BYTES } = shelves;
const SMALL_UNITS = SMALL_BYTES / UNIT | 0;

/** What the lanes of a pool have in common. */
export interface Commons<Owner> {
  /** Whatever the layers above need to reach from a lane. */
  readonly owner: Owner;
  readonly usage: Usage;
  readonly budget: SplitBudget;
  readonly trading: Trading;
  readonly idle: Shelf;
}

const NO_QUICK_LIST = 0 as QuickList;

/**
 * One stream's part of a pool. A freed block moves from `recent` to `fenced` when another stream runs short and an
 * event is recorded, and on to the pool's `idle` shelf when that event has passed. This stream may use all three.
 */
export class Lane<Owner = unknown> {
  // Declared, since a field that is first undefined costs V8 a type check at every read.
  declare readonly stream: GpuStream;
  declare readonly owner: Owner;
  declare recent: Shelf;
  declare private readonly idle: Shelf;
  declare private readonly usage: Usage;
  declare private readonly budget: SplitBudget;
  declare private readonly trading: Trading;
  declare private readonly quick: QuickList;
  /** Whether `take` and `put` may be used. `Cache` clears it whenever anything needs a closer look. */
  plain = false;
  #fenced: Shelf;
  #ticket = 0;

  /** A lane that is not `ordered` is for memory that the host writes to, which needs idle blocks. */
  constructor(stream: GpuStream, { owner, usage, budget, trading, idle }: Commons<Owner>, ordered: boolean) {
    this.stream = stream;
    this.owner = owner;
    this.usage = usage;
    this.budget = budget;
    this.trading = trading;
    this.idle = idle;
    this.recent = ordered ? new shelves.Shelf(stream.timeline) : idle;
    this.#fenced = ordered ? new shelves.Shelf(stream.timeline) : idle;
    this.quick = ordered ? quickLists.claimQuickList() : NO_QUICK_LIST;
  }

  /** The cache hit: a block, counted as live, for a whole number of bytes from 1 to 2^31 - 1. */
  take(bytes: number): Block {
    const units = (bytes - 1 >> 8) + 1;
    const small = bytes < SMALL_BYTES;
    const block = (small ? pop(this.quick, units) : NONE) || this.#takeBestFit(small, units);
    if (block === NONE) return NONE;
    const padding = 0 - bytes & 255;
    stamp(block, this.stream.clock, padding);
    this.usage.add(units, padding, small);
    return block;
  }

  #takeBestFit(small: boolean, units: number): Block {
    const { recent, idle, trading } = this;
    const idleList = small ? idle.small : idle.large;
    let block = find(small ? recent.small : recent.large, units);
    if (!isEmpty(idleList)) block = smaller(block, find(idleList, units));
    return block === NONE || (trading.left > 0 && trading.refuses(block, units)) ? NONE : carve(block, units);
  }

  /** A second try: in a warm loop, merging the quick list nearly always makes room for a small request. */
  takeAfterMerging(bytes: number): Block {
    if (bytes >= SMALL_BYTES) return NONE;
    this.flush();
    return this.take(bytes);
  }

  /** The plain free. Large blocks merge at once, since where they go decides how much memory the pool needs. */
  put(block: Block): void {
    const { usage, recent } = this;
    const units = unitsOf(block);
    const padding = paddingOf(block);
    // This is whether its bytes are under `SMALL_BYTES`, in small integers.
    const small = units - (padding + UNIT - 1 >> 8) < SMALL_UNITS;
    usage.remove(units, padding, small);
    if (this.budget.tight) recent.put(block);
    else if (!small) recent.putIn(recent.large, block);
    else if (push(this.quick, block, units)) this.flush();
  }

  /** The best block on any of its shelves, taken but not counted. */
  takeCached(size: SizeClass, units: number): Block {
    const exact = size === "small" && units <= SMALL_UNITS && this.ordered ? pop(this.quick, units) : NONE;
    if (exact !== NONE) return exact;
    const best = this.shelves.map((shelf) => find(shelf[size], units)).reduce(smaller);
    return best === NONE || this.trading.refuses(best, units) ? NONE : carve(best, units);
  }

  holds(size: SizeClass, units: number): boolean {
    return this.shelves.some((shelf) => find(shelf[size], units) !== NONE);
  }

  /** Shelves the small blocks that were set aside unmerged. */
  flush(): void {
    if (this.ordered) quickLists.popEach(this.quick, (block) => this.recent.putIn(this.recent.small, block));
  }

  unmergedBlocks(): Block[] {
    return this.ordered ? quickLists.stackedBlocks(this.quick) : [];
  }

  /** Whether its free blocks are still tied to its stream. */
  get ordered(): boolean {
    return this.recent !== this.idle;
  }

  /** The shelves that this stream may take from. */
  get shelves(): Shelf[] {
    return this.ordered ? [this.recent, this.#fenced, this.idle] : [this.idle];
  }

  /** The shelves that only this stream may take from. */
  get ownShelves(): Shelf[] {
    return this.ordered ? [this.recent, this.#fenced] : [];
  }

  /** Whether no block is on its own shelves, after a `flush`. */
  get empty(): boolean {
    return !this.ordered || (this.recent.empty && this.#fenced.empty);
  }

  /** Makes idle what its stream has finished with, and starts the clock on the rest. Returns whether that was all. */
  makeIdle(): boolean {
    if (this.stream.timeline.idle()) {
      for (const shelf of this.ownShelves) this.idle.absorb(shelf);
      return true;
    }
    this.collect();
    if (this.#fenced.empty && !this.recent.empty) this.fence();
    return false;
  }

  /** Puts all its free blocks behind one event. */
  fence(): Fence {
    const fence = this.stream.timeline.fence();
    this.#ticket = fence.ticket;
    this.flush();
    this.#fenced.absorb(this.recent);
    return fence;
  }

  /** Makes the fenced blocks idle if their event has passed. */
  collect(): void {
    if (!this.#fenced.empty && this.stream.timeline.reached(this.#ticket)) this.idle.absorb(this.#fenced);
  }

  /** Gives up its own shelves. Nothing more runs on its stream, so its remaining buffers are idle once freed. */
  retire(): void {
    for (const shelf of this.ownShelves) shelf.discard();
    quickLists.releaseQuickList(this.quick);
    this.recent = this.#fenced = this.idle;
    this.plain = false;
  }
}

/** The smaller of two blocks, or the first if they are equal. */
function smaller(a: Block, b: Block): Block {
  return a === NONE || (b !== NONE && unitsOf(b) < unitsOf(a)) ? b : a;
}
