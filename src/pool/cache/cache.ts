import type { GpuStream } from "../../device/stream.ts";
import type { Fence, Timeline } from "../../device/timeline.ts";
import { type Block, listOf, NONE } from "../../heap/block.ts";
import { findWhere, isEmpty, largestBlocks } from "../../heap/free_list.ts";
import { type Commons, Lane } from "./lane.ts";
import { Pending } from "./pending.ts";
import { PATIENCE, visitInTurn } from "./rotation.ts";
import type { Shelf, SizeClass } from "./shelf.ts";

/** How many of a shelf's largest blocks a miss tries to merge with their neighbours on other shelves. */
const MOST_MERGED = 64;

/** In allocations. Gathering costs driver calls, which so many hits pay for. */
const LONG_TURN = 128;

/** A reason for every allocation and free to take the careful path. */
export type Caution = "capture" | "waiters" | "observers" | "asleep" | "closed";

/** A pool's free memory across all streams, and the ways it changes hands. It never calls the backend. */
export class Cache<Owner = unknown> {
  readonly idle: Shelf;
  readonly pending: Pending;
  readonly #commons: Commons<Owner>;
  readonly #ordered: boolean;
  /** The open streams' lanes, by slot. */
  readonly #lanes: (Lane<Owner> | undefined)[] = [];
  /** The lanes that are plain or may hold free blocks. A miss looks at no others. */
  readonly #active = new Set<Lane>();
  /** Closed streams' lanes, until their work is seen to have finished. */
  readonly #closing = new Set<Lane>();
  readonly #cautions = new Set<Caution>();
  #turnBegan = 0;

  /** `onReusable` hears of each freed block that has stopped being pending. */
  constructor(commons: Commons<Owner>, ordered: boolean, onReusable: (block: Block) => void) {
    this.idle = commons.idle;
    this.#commons = commons;
    this.#ordered = ordered;
    this.pending = new Pending((block, lane) => {
      onReusable(block);
      this.activate(lane);
      lane.recent.put(block);
    });
  }

  /** An open stream's lane, if it has one yet. */
  laneOf(stream: GpuStream): Lane<Owner> | undefined {
    const lane = this.#lanes[stream.slot];
    return lane?.stream === stream ? lane : undefined;
  }

  addLane(stream: GpuStream): Lane<Owner> {
    visitInTurn(this.#closing, PATIENCE, (lane) => this.#makeIdle(lane));
    while (this.#lanes.length < stream.slot) this.#lanes.push(undefined);
    return this.#lanes[stream.slot] = new Lane(stream, this.#commons, this.#ordered);
  }

  streamClosed(slot: number): void {
    const lane = this.#lanes[slot];
    if (lane === undefined) return;
    this.#lanes[slot] = undefined;
    lane.plain = false;
    if (lane.ordered) this.#closing.add(lane);
  }

  /** Call it before a lane gets free blocks. It also opens the lane's fast paths, unless something speaks against. */
  activate(lane: Lane): void {
    if (!lane.ordered) return;
    this.#active.add(lane);
    lane.plain = this.#cautions.size === 0 && !lane.stream.closed;
  }

  /**
   * Notes that another stream than the last is about to allocate. After a long turn, all that has finished is
   * merged first. Otherwise the next would begin in the scraps that are idle, and pin them.
   */
  beginTurn(lane: Lane): void {
    const { allocations } = this.#commons.usage;
    const long = allocations - this.#turnBegan >= LONG_TURN;
    this.#turnBegan = allocations;
    if (!long || !lane.ordered || lane.stream.closed) return;
    this.gather(lane, () => true);
    this.#makeIdle(lane);
  }

  /** While there is any caution, no lane is plain. Afterwards each becomes so again when it is next used. */
  setCaution(caution: Caution, applies: boolean): void {
    if (!applies) return void this.#cautions.delete(caution);
    this.#cautions.add(caution);
    for (const lane of this.#active) lane.plain = false;
  }

  /** Makes idle what a lane's stream has finished with. Returns whether the lane is left with nothing. */
  #makeIdle(lane: Lane): boolean {
    lane.flush();
    if (!lane.ordered || (lane.empty && !lane.stream.closed)) return true;
    if (!lane.makeIdle()) return false;
    if (lane.stream.closed) {
      lane.retire();
      this.#closing.delete(lane);
      this.#active.delete(lane);
    }
    return true;
  }

  /**
   * Brings within `lane`'s reach what other streams have finished with, and waits for nothing. With many streams it
   * looks at only as many as it takes for there to be `enough`.
   */
  gather(lane: Lane, enough: () => boolean): void {
    this.pending.poll(PATIENCE);
    let visits = 0;
    visitInTurn(this.#active, PATIENCE, (other) => {
      if (other === lane || (++visits > PATIENCE && enough())) return false;
      return this.#makeIdleOrRest(other);
    });
  }

  /** The same for every stream, so that all that has finished is merged on the idle shelf. */
  gatherAll(lane?: Lane): void {
    this.pending.poll();
    visitInTurn(this.#active, Infinity, (other) => this.#makeIdleOrRest(other));
    if (lane !== undefined) this.activate(lane);
  }

  /** A lane that is left with nothing stops being active, until its next allocation or free. */
  #makeIdleOrRest(lane: Lane): boolean {
    if (!this.#makeIdle(lane)) return false;
    lane.plain = false;
    return true;
  }

  /** Merges adjacent blocks that are on different shelves of those that `lane` may use. */
  mergeShelves(lane: Lane, size: SizeClass): void {
    const { shelves } = lane;
    if (shelves.filter((shelf) => !isEmpty(shelf[size])).length < 2) return;
    for (const shelf of lane.ownShelves) {
      for (const block of largestBlocks(shelf[size], MOST_MERGED)) {
        // An earlier merge may have swallowed it.
        if (listOf(block) === shelf[size]) lane.recent.mergeAround(block, shelves);
      }
    }
  }

  /**
   * Gives `lane` memory that could serve a request but that other work may still be using, and makes its stream wait
   * for that work. Returns whether there was any.
   */
  handOver(lane: Lane, size: SizeClass, units: number): boolean {
    // The host cannot wait in stream order, and a capture's waits would cover only its graph.
    if (!lane.ordered || lane.stream.timeline.frozen) return false;
    const serves = (shelf: Shelf) =>
      [shelf[size], shelf.large].some((list) => findWhere(list, units, () => true) !== NONE);
    for (const other of this.#active) {
      if (other === lane || !other.ownShelves.some(serves)) continue;
      lane.stream.follow(other.stream.timeline.fence());
      for (const shelf of other.ownShelves) lane.recent.absorb(shelf);
      return true;
    }
    return this.pending.handOver(lane, size, units);
  }

  /** First half of making every free block idle: returns what to wait for. Pending blocks pass through their lanes. */
  fenceAll(): Fence[] {
    this.pending.poll();
    const lanes = [...this.#active].filter((lane) => (lane.flush(), !lane.empty));
    return [...this.pending.fences(), ...lanes.map((lane) => lane.fence())];
  }

  /** Blocks until every free block is idle, but for those that open graphs hold. */
  drain(): void {
    for (const { timeline, ticket } of this.pending.fences()) timeline.waitUntilOver(ticket);
    for (const { timeline, ticket } of this.fenceAll()) timeline.waitUntilOver(ticket);
    this.gatherAll();
  }

  /** The same without waiting, for a caller that knows that no work is using the pool's memory. */
  assumeIdle(): void {
    this.pending.finishAll();
    for (const lane of this.#active) {
      lane.flush();
      for (const shelf of lane.ownShelves) this.idle.absorb(shelf);
    }
  }

  /** The timelines of all the streams that have allocated, and may still have work. */
  timelines(): Timeline[] {
    return this.#orderedLanes().map((lane) => lane.stream.timeline);
  }

  #orderedLanes(): Lane[] {
    return [...this.#lanes, ...this.#closing].filter((lane) => lane?.ordered) as Lane[];
  }

  /** The shelves that may hold blocks. */
  shelves(): Shelf[] {
    return [this.idle, ...[...this.#active].flatMap((lane) => lane.ownShelves)];
  }

  /** The free blocks that are on no shelf yet. */
  unmergedBlocks(): Block[] {
    return [...this.#active].flatMap((lane) => lane.unmergedBlocks());
  }

  /** Gives back its rows. */
  close(): void {
    this.pending.clear();
    for (const lane of this.#orderedLanes()) lane.retire();
    this.#active.clear();
    this.#closing.clear();
    this.idle.discard();
  }
}
