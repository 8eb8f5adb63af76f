// What a miss does: every allocation that `Lane.take` does not serve. The remedies stand cheapest first.
import { type Block, fillsRegion, NONE, stamp, UNIT } from "../../heap/block.ts";
import { findWhere } from "../../heap/free_list.ts";
import { carve } from "../../heap/heap.ts";
import type { Cache } from "../cache/cache.ts";
import type { Lane } from "../cache/lane.ts";
import { poolRegionOf, type SizeClass } from "../cache/shelf.ts";
import type { Slabs } from "../cache/slabs.ts";
import type { SplitBudget } from "../cache/splitting.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import type { GraphMemory } from "./graph_memory.ts";
import type { Prospects } from "./prospects.ts";
import type { Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";

export interface AllocatorParts {
  readonly usage: Usage;
  readonly budget: SplitBudget;
  readonly cache: Cache;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly graphs: GraphMemory;
  readonly observers: Observers;
  readonly prospects: Prospects;
  readonly shortage: Shortage;
  /** Throws if the pool is closed, as a program's callback may have left it. */
  checkOpen(): void;
}

/** Each remedy returns a taken block, or `NONE`, which is 0, so that `||` goes on to the next. */
export class Allocator {
  readonly #parts: AllocatorParts;

  constructor(parts: AllocatorParts) {
    this.#parts = parts;
  }

  /** A block that is counted as live, or `NONE` for an empty request. Throws `OutOfMemoryError`. */
  allocate(request: Request): Block {
    for (;;) {
      const block = this.tryAllocate(request) ?? this.#waitOnHost(request) ?? this.#checkDebugGuards(request);
      if (block !== undefined) return block;
      // This returns only if `onOutOfMemory` has made room.
      this.#parts.shortage.giveUp(request, true);
    }
  }

  /** The same, or undefined if it would have to wait or fail. */
  tryAllocate(request: Request): Block | undefined {
    this.#begin(request);
    if (request.units === 0) return this.#count(request, NONE);
    const block = this.#parts.graphs.reuseTemporary(request) || this.#takeCached(request) || this.#makeRoom(request) ||
      this.#emptyQuarantine(request);
    return block === NONE ? undefined : this.#count(request, block);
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
    const { cache } = this.#parts, { lane, size, units } = request;
    cache.gather(lane, () => lane.holds(size, units));
    if (size === "small") lane.flush();
    cache.mergeShelves(lane, size);
    return this.#takeCached(request);
  }

  /** A small request gets a new slab, or failing that one of just its size. */
  #newBlock({ lane, size, units }: Request): Block {
    if (size === "large") return this.#largeBlock(lane, units);
    const { slabs } = this.#parts, slabUnits = slabs.unitsFor(units);
    const parent = this.#largeBlock(lane, slabUnits) || (slabUnits > units ? this.#largeBlock(lane, units) : NONE);
    return parent === NONE ? takeAnyHole(lane, size, units) : slabs.open(parent, units, lane.recent);
  }

  /** Slabs stay where they are until the pool would have to grow, so that a loop keeps its layout. */
  #largeBlock(lane: Lane, units: number): Block {
    const { growth } = this.#parts;
    return lane.takeCached("large", units) || growth.lendPages?.(lane, units) || this.#dissolveSlabs(lane, units) ||
      growth.grow(lane, units) || growth.reclaim(lane, units) || takeAnyHole(lane, "large", units);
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
    return this.#takeCached(request) || this.#newBlock(request);
  }

  /** Takes memory that another stream is still using, and makes this stream wait for that one. */
  #waitInStream(request: Request): Block {
    const { lane, size, units } = request;
    if (!this.#parts.cache.handOver(lane, size, units)) return NONE;
    return this.#takeCached(request) || this.#newBlock(request);
  }

  /** In `debug` mode, freed blocks are held back for as long as there is room. */
  #emptyQuarantine(request: Request): Block {
    const { observers } = this.#parts;
    if (observers.withheld().length === 0) return NONE;
    observers.letGo(false);
    observers.report();
    this.#begin(request);
    return this.#takeCached(request) || this.#makeRoom(request);
  }

  /** Blocks until the streams that hold free memory have finished, but only if that could serve the request. */
  #waitOnHost(request: Request): Block | undefined {
    const { cache, growth, prospects } = this.#parts;
    if (!prospects.waitingCouldHelp(request)) return undefined;
    cache.drain();
    for (const { timeline, ticket } of growth.fences()) timeline.waitUntilOver(ticket);
    return this.tryAllocate(request);
  }

  /** An overrun may be why the program is short of memory, and its report's callback may free some. */
  #checkDebugGuards(request: Request): Block | undefined {
    const { observers } = this.#parts;
    if (!observers.any || request.lane.stream.context.capture !== undefined) return undefined;
    observers.letGo(true);
    observers.report();
    return this.tryAllocate(request);
  }

  #count({ lane, bytes, units, size }: Request, block: Block): Block {
    const { usage } = this.#parts, padding = units * UNIT - bytes | 0;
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
