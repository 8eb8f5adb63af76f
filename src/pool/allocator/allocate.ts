// What a miss does: every allocation that its lane does not serve by itself. Each list of remedies has the least
// disruptive first, and whatever brings more memory within reach is followed by another try at the earlier ones.
import { type Block, fillsRegion, NONE, stamp, UNIT } from "../../heap/block.ts";
import { findWhere } from "../../heap/free_list.ts";
import { carve } from "../../heap/heap.ts";
import type { Lane } from "../cache/lane.ts";
import { poolRegionOf, type SizeClass } from "../cache/shelf.ts";
import type { SplitBudget } from "../cache/splitting.ts";
import type { Usage } from "../cache/usage.ts";
import type { Graphs } from "./graphs.ts";
import type { Placement, Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";
import { releaseFinished, type TrimParts } from "./trim.ts";

export interface AllocatorParts extends TrimParts {
  readonly usage: Usage;
  readonly budget: SplitBudget;
  readonly graphs: Graphs;
  readonly shortage: Shortage;
  /** Throws if the pool is closed or asleep, as a program's callback may have left it. */
  checkOpen(): void;
}

/**
 * A remedy returns a taken block, or `NONE`, which is 0, so that `||` goes on to the next. The outer steps fail with
 * undefined instead, since for an empty request `NONE` is success.
 */
export class Allocator {
  readonly #parts: AllocatorParts;

  constructor(parts: AllocatorParts) {
    this.#parts = parts;
  }

  /** A block that is counted as live. Throws `OutOfMemoryError`. */
  allocate(request: Request): Block {
    return this.#count(request, this.obtain(request));
  }

  /** The same, or undefined if it would have to wait or fail. */
  tryAllocate(request: Request): Block | undefined {
    const block = this.#withoutWaiting(request);
    return block === undefined ? undefined : this.#count(request, block);
  }

  /** Like `allocate`, but the caller does the counting. */
  obtain(request: Request): Block {
    const { shortage } = this.#parts;
    for (;;) {
      const block = this.#withoutWaiting(request) ?? this.#waitOnHost(request) ?? this.#checkDebugGuards(request);
      if (block !== undefined) return block;
      // `giveUp` returns only if `onOutOfMemory` has made room.
      if (!shortage.relieve(request, { mayBlock: true })) shortage.giveUp(request, true);
    }
  }

  #withoutWaiting(request: Request): Block | undefined {
    this.#begin(request);
    if (request.units === 0 && request.placement === undefined) return NONE;
    return this.#findRoom(request) || this.#joinSideStreams(request) || this.#emptyQuarantine(request) || undefined;
  }

  #findRoom(request: Request): Block {
    if (request.placement !== undefined) return this.#mapInArena(request, request.placement);
    return this.#parts.graphs.reuseTemporary(request) || this.#takeCached(request) || this.#makeRoom(request);
  }

  /** Runs again after every callback, which may have closed anything or emptied the cache. */
  #begin({ lane }: Request): void {
    const { cache, reserve } = this.#parts;
    this.#parts.checkOpen();
    lane.stream.checkOpen();
    cache.activate(lane);
    reserve.refusal = undefined;
  }

  /** The best fit among the stream's own free blocks and the idle ones. */
  #takeCached({ lane, size, units }: Request): Block {
    return lane.takeCached(size, units);
  }

  #makeRoom(request: Request): Block {
    const { prospects, budget } = this.#parts;
    if (!prospects.withinLimit(request)) return NONE;
    budget.noteNeed(prospects.neededBytes(request));
    return this.#gatherFinished(request) || this.#newBlock(request) ||
      this.#gatherAll(request) || this.#waitInStream(request);
  }

  /** Polls events, takes in what other streams have finished with, and merges it with this stream's blocks. */
  #gatherFinished(request: Request): Block {
    const { cache, arenas } = this.#parts;
    const { lane, size, units } = request;
    cache.gather(lane, () => lane.holds(size, units));
    arenas.collect();
    if (size === "small") lane.flush();
    cache.mergeShelves(lane, size);
    return this.#takeCached(request);
  }

  /** A small request gets a new slab, or failing that one of just its size. */
  #newBlock(request: Request): Block {
    const { slabs } = this.#parts;
    const { lane, size, units } = request;
    if (size === "large") return this.#largeBlock(request);
    const slabUnits = slabs.unitsFor(units);
    const parent = this.#largeBlock({ ...request, units: slabUnits }) ||
      (slabUnits > units ? this.#largeBlock(request) : NONE);
    return parent === NONE ? takeAnyHole(lane, size, units) : slabs.open(parent, units, lane.recent);
  }

  /** Slabs stay where they are until the pool would have to grow, so that a loop keeps its layout. */
  #largeBlock({ lane, units, neverBlocks }: Request): Block {
    const { growth } = this.#parts;
    return lane.takeCached("large", units) || growth.lendPages?.(lane, units) || this.#dissolveSlabs(lane, units) ||
      growth.grow(lane, units) || growth.reclaim(lane, units, !neverBlocks) || takeAnyHole(lane, "large", units);
  }

  #dissolveSlabs(lane: Lane, units: number): Block {
    const { cache, slabs } = this.#parts;
    lane.flush();
    slabs.dissolveEmpty();
    cache.mergeShelves(lane, "large");
    return lane.takeCached("large", units);
  }

  /** Asks every stream, this one too, since only idle memory merges fully and can always be released. */
  #gatherAll(request: Request): Block {
    this.#parts.cache.gatherAll(request.lane);
    this.#parts.arenas.collect({ patience: Infinity });
    return this.#takeCached(request) || this.#newBlock(request);
  }

  /** Takes memory that another stream is still using, and makes this stream wait for that one. */
  #waitInStream(request: Request): Block {
    const { lane, size, units } = request;
    if (!this.#parts.cache.handOver(lane, size, units)) return NONE;
    return this.#takeCached(request) || this.#newBlock(request);
  }

  /** An arena needs new pages, so the cache's memory is of use to it only once that has gone back to the driver. */
  #mapInArena(request: Request, { arena, end, take }: Placement): Block {
    const { cache, slabs, reserve, arenas, prospects, budget } = this.#parts;
    const place = () => arena.grow(end()) ? take() : NONE;
    let block = place();
    if (block !== NONE || !prospects.withinReach(request)) return block;
    budget.noteNeed(prospects.neededBytes(request));
    cache.gatherAll();
    arenas.collect({ patience: Infinity });
    slabs.dissolveEmpty();
    const shortfall = prospects.addedBytes(request) - reserve.measureRoom();
    // Nothing is given up for a request that would fail anyway.
    if (shortfall > prospects.idleSpareBytes()) return NONE;
    // CUDA's pool gives back only whole steps. If the least was not enough, the rest goes too.
    for (const keep of [Math.max(0, reserve.bytes - shortfall), 0]) {
      releaseFinished(this.#parts, keep);
      if ((block = place()) !== NONE) break;
    }
    return block;
  }

  /** A capture's temporaries can be reused sooner if its stream waits for the side streams that have used them. */
  #joinSideStreams(request: Request): Block {
    if (!this.#parts.graphs.joinSideStreams(request.lane)) return NONE;
    this.#begin(request);
    return this.#findRoom(request);
  }

  /** In `debug` mode, freed blocks are held back for as long as there is room. */
  #emptyQuarantine(request: Request): Block {
    const { observers } = this.#parts;
    if (observers.withheld().length === 0 || (request.neverBlocks && request.lane.stream.context.busy)) return NONE;
    observers.letGo(false);
    observers.report();
    this.#begin(request);
    return this.#findRoom(request);
  }

  /** Blocks until the streams that hold free memory have finished, but only if that could serve the request. */
  #waitOnHost(request: Request): Block | undefined {
    const { cache, prospects } = this.#parts;
    if (!prospects.waitingCouldHelp(request)) return undefined;
    cache.drain();
    for (const { timeline, ticket } of prospects.fences()) timeline.waitUntilOver(ticket);
    return this.#withoutWaiting(request);
  }

  /** An overrun may be why the program is short of memory, and its report's callback may free some. */
  #checkDebugGuards(request: Request): Block | undefined {
    const { observers } = this.#parts;
    if (!observers.any || request.lane.stream.context.capture !== undefined) return undefined;
    observers.letGo(true);
    observers.report();
    return this.#withoutWaiting(request);
  }

  #count({ lane, bytes, units, size }: Request, block: Block): Block {
    const { usage } = this.#parts;
    const padding = units * UNIT - bytes | 0;
    if (block !== NONE) stamp(block, lane.stream.clock, padding);
    usage.add(units, padding, size === "small");
    return block;
  }
}

/**
 * Searches every hole. A hit looks at only a few of each bin, and at none in a segment that is far larger than the
 * request, which may then be all that keeps that segment from release.
 */
function takeAnyHole(lane: Lane, size: SizeClass, units: number): Block {
  for (const shelf of lane.shelves) {
    const hole = findWhere(shelf[size], units, (block) => !fillsRegion(block) && !poolRegionOf(block).sealed);
    if (hole !== NONE) return carve(hole, units);
  }
  return NONE;
}
