import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, UNIT } from "../heap/block.ts";
import type { Heap } from "../heap/heap.ts";
import { smaller } from "../heap/bulk.ts";
import type { FreeList } from "../heap/free_list.ts";
import { QuickList } from "../heap/quick_list.ts";
import type { PoolCore } from "./core.ts";
import { Shelf } from "./shelf.ts";
import { SMALL_BYTES, type Usage } from "./usage.ts";

/**
 * One stream's part of a pool. A freed block moves from `recent` to `fenced` when another stream runs short and an
 * event is recorded, and on to the pool's `idle` shelf when that event has passed. This stream may use all three.
 */
export class Lane {
  readonly core: PoolCore;
  // Declared, since a field that is first undefined costs V8 a type check at every read.
  declare readonly stream: GpuStream;
  declare readonly heap: Heap;
  declare recent: Shelf;
  /** False whenever anything needs a closer look than the fast paths take: a capture, a waiter, a closed pool. */
  plain = false;
  declare private readonly usage: Usage;
  readonly #quick = new QuickList();
  declare private readonly idle: Shelf;
  #fenced: Shelf;
  #ticket = 0;

  /** A lane that is not `ordered` is for memory that the host writes to, which needs idle blocks. */
  constructor(core: PoolCore, stream: GpuStream, idle: Shelf, ordered: boolean) {
    this.core = core;
    this.stream = stream;
    this.heap = core.heap;
    this.usage = core.usage;
    this.idle = idle;
    this.recent = ordered ? new Shelf() : idle;
    this.#fenced = ordered ? new Shelf() : idle;
  }

  /** The cache hit: a block, counted as live, for a whole number of bytes from 1 to 2^31 - 1. */
  take(bytes: number): Block | null {
    const units = (bytes - 1 >> 8) + 1;
    const block = bytes < SMALL_BYTES
      ? this.#quick.pop(units) ?? this.#search(this.recent.small, this.idle.small, units)
      : this.#search(this.recent.large, this.idle.large, units);
    if (block !== null) this.hand(block, bytes, units);
    return block;
  }

  /** Counts a taken block as a live buffer's. */
  hand(block: Block, bytes: number, units: number): void {
    block.born = this.stream.clock;
    block.padding = -bytes & UNIT - 1;
    this.usage.add(bytes, units);
  }

  #search(own: FreeList, idle: FreeList, units: number): Block | null {
    const { heap } = this;
    let block = own.find(units, heap.picky);
    if (!idle.empty) {
      if (block === null && this.core.cache.shouldGather(this)) return null;
      block = smaller(block, idle.find(units, heap.picky));
    }
    return block === null ? null : heap.carve(block, units);
  }

  /** The plain free. Large blocks merge at once, since where they go decides how much memory the pool needs. */
  put(block: Block, bytes: number): void {
    const { units } = block;
    this.usage.remove(bytes, units);
    if (bytes >= SMALL_BYTES) this.heap.put(this.recent.large, block);
    else if (this.#quick.push(block, units)) this.flush();
  }

  /** Shelves the small blocks that were set aside unmerged. */
  flush(): void {
    this.#quick.flush(this.heap, this.recent.small);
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

  /** Offers other streams what has finished, without waiting, and starts the clock on the rest. */
  share(): void {
    const { timeline, closed } = this.stream;
    this.flush();
    if (!this.ordered || (this.recent.empty && this.#fenced.empty && !closed)) return;
    if (timeline.idle()) return this.#shareAll();
    this.collect();
    if (this.#fenced.empty && !this.recent.empty) this.fence();
  }

  #shareAll(): void {
    for (const shelf of this.ownShelves) shelf.moveTo(this.heap, this.idle);
    if (!this.stream.closed) return;
    // Nothing more can run on it, so its remaining buffers are idle the moment they are freed.
    this.recent = this.#fenced = this.idle;
  }

  /** Puts all its free blocks behind one event. */
  fence(): Fence {
    const fence = this.stream.timeline.fence();
    this.#ticket = fence.ticket;
    this.flush();
    if (this.#fenced.empty) [this.recent, this.#fenced] = [this.#fenced, this.recent];
    else if (this.ordered) this.recent.moveTo(this.heap, this.#fenced);
    return fence;
  }

  /** Shares the fenced blocks if their event has passed. */
  collect(): void {
    if (this.ordered && !this.#fenced.empty && this.stream.timeline.reached(this.#ticket)) {
      this.#fenced.moveTo(this.heap, this.idle);
    }
  }
}
