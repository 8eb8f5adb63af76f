import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { mergeAcross, smaller } from "../heap/bulk.ts";
import type { FreeList } from "../heap/free_list.ts";
import type { Block } from "../heap/block.ts";
import type { Heap } from "../heap/heap.ts";
import type { PoolCore } from "./core.ts";
import { Lane } from "./lane.ts";
import { Pending } from "./pending.ts";
import { Shelf, SIZE_CLASSES, type SizeClass } from "./shelf.ts";

/** Gathering that no miss forces costs driver calls, and happens at most once in this many allocations. */
const GATHER_EVERY = 128;

/** A pool's free memory across all streams, and the ways it changes hands. It never calls the backend. */
export class Cache {
  /** Blocks that no queued work touches. */
  readonly idle = new Shelf();
  readonly pending: Pending;
  /** By the stream's slot. An entry may be a closed stream's, until a new one takes the slot. */
  readonly bySlot: (Lane | undefined)[] = [];
  /** Every lane that may hold free blocks or get allocations. */
  readonly lanes = new Set<Lane>();
  readonly #core: PoolCore;
  readonly #heap: Heap;
  readonly #ordered: boolean;
  #gatheredAt = 0;

  constructor(core: PoolCore, ordered: boolean) {
    this.#core = core;
    this.#heap = core.heap;
    this.#ordered = ordered;
    this.pending = new Pending(core.heap, (block) => core.recorder.reusable(block));
  }

  addLane(stream: GpuStream): Lane {
    for (const lane of this.lanes) if (lane.stream.closed) this.#share(lane);
    const lane = new Lane(this.#core, stream, this.idle, this.#ordered);
    while (this.bySlot.length < stream.slot) this.bySlot.push(undefined);
    this.bySlot[stream.slot] = lane;
    this.lanes.add(lane);
    return lane;
  }

  #share(lane: Lane): void {
    lane.share();
    if (lane.stream.closed && !lane.ordered) this.lanes.delete(lane);
  }

  /** Takes the best block that `lane` may use as things stand. */
  take(
    lane: Lane,
    size: SizeClass,
    units: number,
    find = (list: FreeList, n: number) => list.find(n, this.#heap.picky),
  ): Block | null {
    const best = lane.shelves.map((shelf) => find(shelf[size], units)).reduce(smaller);
    return best && this.#heap.carve(best, units);
  }

  /**
   * Whether a stream that has nothing cached should gather before it takes idle memory. Otherwise it would start its
   * turn in the scraps that the last stream left, and pin them: over many turns that doubles the reserve.
   */
  shouldGather(lane: Lane): boolean {
    return this.lanes.size > 1 && lane.recent.large.empty &&
      this.#core.usage.allocations >= this.#gatheredAt + GATHER_EVERY;
  }

  /** Brings within `lane`'s reach whatever other streams have finished with. Waits for nothing. */
  gather(lane: Lane): void {
    this.pending.poll();
    this.#gatheredAt = this.#core.usage.allocations;
    lane.flush();
    for (const other of this.lanes) if (other !== lane) this.#share(other);
  }

  /** Merges adjacent blocks on different shelves that `lane` may use, looking at up to `most` of its own. */
  merge(lane: Lane, size: SizeClass, most: number): void {
    const lists = lane.shelves.map((shelf) => shelf[size]);
    if (lists.filter((list) => !list.empty).length < 2) return;
    for (const shelf of lane.ownShelves) mergeAcross(this.#heap, shelf[size], lists, most);
  }

  /** Takes a block that other work may still be using, and makes `lane`'s stream wait for that work. */
  borrow(lane: Lane, size: SizeClass, units: number): Block | null {
    // The host cannot wait in stream order, and a capture's waits would not cover the rest of the block.
    if (!lane.ordered || lane.stream.timeline.frozen) return null;
    for (const other of this.lanes) {
      for (const shelf of other === lane ? [] : other.ownShelves) {
        const block = shelf[size].find(units, false);
        if (block === null) continue;
        lane.stream.follow(other.stream.timeline.fence());
        return this.#heap.carve(block, units);
      }
    }
    return this.pending.borrow(lane, size, units);
  }

  /** First half of making every free block idle: returns what to wait for. Pending blocks pass through their lanes. */
  fenceAll(): Fence[] {
    this.pending.poll();
    const lanes = [...this.lanes].filter((lane) => lane.ordered);
    return [...this.pending.fences(), ...lanes.map((lane) => lane.fence())];
  }

  /** Second half, once the fences have passed. */
  collectAll(): void {
    this.pending.poll();
    for (const lane of this.lanes) {
      lane.collect();
      this.#share(lane);
    }
  }

  /** Blocks until every free block is idle, but for those that open graphs hold. */
  drain(): void {
    for (const { timeline, ticket } of this.pending.fences()) timeline.waitUntilOver(ticket);
    for (const { timeline, ticket } of this.fenceAll()) timeline.waitUntilOver(ticket);
    this.collectAll();
  }

  /** Every shelf, with all free blocks on them. */
  shelves(): Shelf[] {
    for (const lane of this.lanes) lane.flush();
    return [this.idle, ...[...this.lanes].flatMap((lane) => lane.ownShelves)];
  }

  largestFreeBytes(): number {
    const lists = this.shelves().flatMap((shelf) => SIZE_CLASSES.map((size) => shelf[size]));
    return lists.flatMap((list) => list.blocks(64)).reduce((most, block) => Math.max(most, block.bytes), 0);
  }
}
