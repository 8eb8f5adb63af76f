import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, type Heap, NONE, unitsFor } from "../heap/heap.ts";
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
  readonly stream: GpuStream;
  readonly heap: Heap;
  /** False whenever anything needs a closer look than the fast paths take: a capture, a waiter, a closed pool. */
  plain = false;
  recent: Shelf;
  readonly #usage: Usage;
  readonly #quick: QuickList;
  readonly #idle: Shelf;
  #fenced: Shelf;
  #ticket = 0;

  /** A lane that is not `ordered` is for memory that the host writes to, which needs idle blocks. */
  constructor(core: PoolCore, stream: GpuStream, idle: Shelf, ordered: boolean) {
    this.core = core;
    this.stream = stream;
    this.heap = core.heap;
    this.#usage = core.usage;
    this.#quick = new QuickList(core.heap);
    this.#idle = idle;
    this.recent = ordered ? new Shelf(core.heap) : idle;
    this.#fenced = ordered ? new Shelf(core.heap) : idle;
  }

  /** The cache hit: a block for a valid size, counted as live, or NONE. */
  take(bytes: number): Block {
    const units = unitsFor(bytes) | 0;
    const block = bytes < SMALL_BYTES
      ? this.#quick.pop(units) || this.heap.take(this.recent.small, units)
      : this.#takeLarge(units);
    if (block !== NONE) this.#usage.add(bytes, units);
    return block;
  }

  #takeLarge(units: number): Block {
    const heap = this.heap, own = this.recent.large, idle = this.#idle.large, block = heap.find(own, units);
    const other = idle.empty ? NONE : heap.find(idle, units);
    const better = other !== NONE && (block === NONE || heap.units(other) < heap.units(block));
    return better || block !== NONE ? heap.carve(better ? idle : own, better ? other : block, units) : NONE;
  }

  /** The plain free. Large blocks merge at once, since where they go decides how much memory the pool needs. */
  put(block: Block, bytes: number): void {
    // Not read from the block, which after a long life is a cache miss away.
    const units = unitsFor(bytes) | 0;
    this.#usage.remove(bytes, units);
    if (bytes >= SMALL_BYTES) this.heap.put(this.recent.large, block);
    else if (!this.#quick.push(block, units)) this.heap.put(this.recent.small, block);
  }

  /** Shelves the small blocks that were set aside unmerged. */
  flush(): void {
    this.#quick.flush(this.recent.small);
  }

  /** Whether its free blocks are still tied to its stream. */
  get ordered(): boolean {
    return this.recent !== this.#idle;
  }

  /** The shelves that this stream may take from. */
  get shelves(): Shelf[] {
    return this.ordered ? [this.recent, this.#fenced, this.#idle] : [this.#idle];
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
    for (const shelf of this.ownShelves) shelf.moveTo(this.#idle);
    if (!this.stream.closed) return;
    // Nothing more can run on it, so its remaining buffers are idle the moment they are freed.
    for (const shelf of this.ownShelves) shelf.destroy();
    this.recent = this.#fenced = this.#idle;
  }

  /** Puts all its free blocks behind one event. */
  fence(): Fence {
    const fence = this.stream.timeline.fence();
    this.#ticket = fence.ticket;
    this.flush();
    if (this.#fenced.empty) [this.recent, this.#fenced] = [this.#fenced, this.recent];
    else if (this.ordered) this.recent.moveTo(this.#fenced);
    return fence;
  }

  /** Shares the fenced blocks if their event has passed. */
  collect(): void {
    if (this.ordered && !this.#fenced.empty && this.stream.timeline.reached(this.#ticket)) {
      this.#fenced.moveTo(this.#idle);
    }
  }
}
