// A miss, from top to bottom: every allocation that its stream's cache does not serve by itself.
import { type Fence, waitUntilOver } from "../device/timeline.ts";
import { type Block, fillsRegion, NONE, stamp, UNIT } from "../heap/block.ts";
import { findWhere } from "../heap/free_list.ts";
import { splitOff } from "../heap/heap.ts";
import { poolRegionOf, type SizeClass } from "../resources/free_lists.ts";
import { PATIENCE } from "../util/rotation.ts";
import { Captures } from "./captures.ts";
import type { PoolMemory } from "./memory.ts";
import { endedWorkers, otherPools, type Reclaimer, Shortage, unreportedMemory } from "./reclaimers.ts";
import type { Request } from "./request.ts";

/** A block, which is `NONE` for a request that needs none; or the work to await before trying again; or no room. */
export type Outcome = Block | Fence[] | undefined;

/** The pool that an allocator works for. */
export interface AllocatorOwner {
  /** Throws if the pool is closed or asleep, as a program's callback may have left it. */
  checkUsable(request?: Request): void;
}

/** Inside, a step returns a taken block or else `NONE`, which is 0, so that `||` goes on to the next. */
export class Allocator {
  readonly memory: PoolMemory<AllocatorOwner>;
  readonly captures: Captures;
  /** The ways of making room, cheapest first. The pool adds those that run the program's own code. */
  readonly reclaimers: Reclaimer[];
  /** The live bytes that could be moved to the host, if the pool has spillable buffers. */
  evictable: { readonly evictableBytes: number } | undefined;

  constructor(memory: PoolMemory<AllocatorOwner>) {
    const { cache } = memory;
    this.memory = memory;
    this.captures = new Captures(memory);
    this.reclaimers = [
      // Free segments or pages go back to the driver, so that the pool can grow again.
      { reclaim: (shortage) => this.#giveBack(shortage) },
      // Every stream is asked, this one too, since only idle memory merges fully and can always be given back.
      { reclaim: () => memory.gatherAll() },
      // A small request settles for a slab of its own size.
      { reclaim: ({ request }) => request.size === "small" && !request.exact && (request.exact = true) },
      { reclaim: ({ request }) => this.#takeAnyHole(request) || false },
      // The stream waits for another, and takes memory that that one is still using.
      { reclaim: ({ request }) => !request.placement && cache.handOver(request.cache, request.size, request.units) },
      // A capture's temporaries can be reused sooner if its stream waits for the side streams that have used them.
      { reclaim: ({ request }) => this.captures.joinSideStreams(request.cache) },
      // The caller waits for the work that uses freed memory. Some may have finished since the streams were asked.
      {
        reclaimable: ({ eventualBytes }) => eventualBytes,
        fences: () => memory.fences(),
        reclaim: () => memory.gatherAll(),
      },
      // CUDA's pool has wasted so much that it is at its cap. That is no reason to fail a request that fits the limit.
      { reclaim: (shortage) => this.#passCap(shortage) },
      ...cache.onHost ? [] : [unreportedMemory(memory), ...otherPools(memory), endedWorkers(memory)],
    ];
  }

  /** Whether a pool with nothing else in it could serve a request. */
  possible({ units, placement }: Request): boolean {
    return (placement?.wholeUnits ?? units) * UNIT <= this.memory.capacity;
  }

  /** The least that the pool would have to hold: the request, live buffers, and what open graphs hold. */
  neededBytes(request: Request): number {
    return this.memory.addedBytes(request) + this.memory.cache.usage.units * UNIT + this.captures.heldBytes;
  }

  /** Looks for room, and goes down the reclaimers for as long as there is none. Whichever helps, it all begins again. */
  attempt(request: Request): Outcome {
    const { cache, reserve } = this.memory;
    for (;;) {
      cache.owner.checkUsable(request);
      if (!this.possible(request)) return undefined;
      cache.activate(request.cache);
      reserve.refusal = undefined;
      reserve.pastCap = request.pastCap ?? false;
      const outcome = this.#find(request) ?? this.#reclaim(new Shortage(this.memory, request));
      if (outcome !== "again") return outcome;
    }
  }

  #find(request: Request): Block | undefined {
    const { cache, size, units, placement } = request;
    if (placement === undefined) {
      if (units === 0) return NONE;
      const cached = this.captures.reuse(request) || cache.takeCached(size, units);
      if (cached !== NONE) return cached;
    }
    this.memory.cache.budget.noteNeed(this.neededBytes(request));
    this.memory.pager?.releases.poll({ patience: PATIENCE });
    if (placement !== undefined) return this.#place(request);
    return this.#takeFinished(request) || (size === "small" ? this.#openSlab(request) : this.#grow(request, units)) ||
      undefined;
  }

  /** Takes in what other streams have finished with, and merges it with this stream's blocks. */
  #takeFinished({ cache, size, units }: Request): Block {
    this.memory.cache.gather(cache, size, units);
    if (size === "small") cache.mergeBins();
    this.memory.cache.mergeLists(cache, size);
    return cache.takeCached(size, units);
  }

  #slabUnits({ size, units, exact }: Request): number {
    return size === "large" || exact ? units : this.memory.slabs.unitsFor(units, this.memory.reserve.limit);
  }

  #openSlab(request: Request): Block {
    const { cache, units } = request;
    const slabUnits = this.#slabUnits(request);
    const parent = this.memory.resource.setAside?.(cache, slabUnits) || cache.takeCached("large", slabUnits) ||
      this.#grow(request, slabUnits);
    return parent === NONE ? NONE : this.memory.slabs.open(parent, units, cache.recent);
  }

  /** Slabs stay where they are until the pool would have to grow, so that a loop keeps its layout. */
  #grow({ cache }: Request, units: number): Block {
    const { resource, slabs } = this.memory;
    const aliased = resource.alias?.(cache.lists, units);
    if (aliased) return aliased;
    cache.mergeBins();
    slabs.dissolveEmpty();
    this.memory.cache.mergeLists(cache, "large");
    return cache.takeCached("large", units) || resource.grow(cache, units);
  }

  #place({ placement }: Request): Block | undefined {
    const { resource, reserve } = this.memory;
    // What CUDA's pool keeps is lost to the GPU too, and the new pages come from outside it.
    if (resource.cachedBytes > 0 && placement!.missingBytes() + resource.cachedBytes > reserve.room) {
      resource.trim(reserve.bytes);
    }
    return placement!.take();
  }

  #reclaim(shortage: Shortage): Outcome | "again" {
    const { waits, overdue } = shortage.request;
    let awaited: Fence[] | undefined;
    for (const reclaimer of this.reclaimers) {
      if ((reclaimer.reclaimable?.(shortage) ?? Infinity) < shortage.bytes) continue;
      const fences = waits === "never" ? [] : reclaimer.fences?.(shortage) ?? [];
      if (fences.length > 0 && waits === "host") {
        waitUntilOver(fences);
        this.memory.gatherAll();
        return "again";
      }
      if (fences.length > 0) awaited ??= fences;
      if (awaited !== undefined && !overdue) break;
      const result = reclaimer.reclaim(shortage);
      if (result !== false) return result === true ? "again" : result;
    }
    return awaited;
  }

  #passCap({ request, bytes }: Shortage): boolean {
    const { reserve, resource } = this.memory;
    const capped = resource.capped && reserve.refusal !== undefined && bytes === 0 && request.placement === undefined;
    if (!capped || request.pastCap || request.waits === "never") return false;
    return request.pastCap = true;
  }

  #mayGiveBack({ waits }: Request): boolean {
    const { context, resource } = this.memory;
    return !resource.releaseBlocks || (context.capture === undefined && (waits !== "never" || !context.busy));
  }

  #giveBack({ request, bytes }: Shortage): boolean {
    const { memory, memory: { reserve, resource } } = this;
    if (!this.#mayGiveBack(request)) return false;
    if (request.placement === undefined) {
      return resource.makeWay(request.cache, this.#slabUnits(request) * UNIT - (reserve.ceiling - reserve.bytes));
    }
    if (bytes > memory.idleBytes()) return false;
    const { bytes: reserved } = reserve;
    const { cachedBytes } = resource;
    // With no shortfall, the room is in the driver's cache, or else lost to its steps, and then all that is idle goes.
    resource.trim(bytes > 0 || cachedBytes > 0 ? reserved - bytes : 0);
    return reserve.bytes < reserved || resource.cachedBytes < cachedBytes;
  }

  /**
   * Searches every hole. A hit looks at only a few of each bin, and at none in a segment that the request would pin. A
   * free segment is left whole, unless it cannot be given back now.
   */
  #takeAnyHole(request: Request): Block {
    const { cache, size, units, placement } = request;
    if (placement !== undefined) return NONE;
    const stuck = !this.#mayGiveBack(request);
    const usable = (block: Block) => fillsRegion(block) ? stuck : !poolRegionOf(block).sealed;
    const take = (from: SizeClass): Block => {
      const hole = cache.lists.reduce((found, lists) => found || findWhere(lists[from], units, usable), NONE);
      if (hole !== NONE && poolRegionOf(hole).sealed) this.memory.cache.budget.open(poolRegionOf(hole), 0);
      return hole === NONE ? NONE : splitOff(hole, units);
    };
    const block = take(size);
    const parent = block === NONE && size === "small" ? take("large") : NONE;
    return parent === NONE ? block : this.memory.slabs.open(parent, units, cache.recent);
  }

  /** Counts what a request has been given as live. */
  count({ cache, bytes, units, size }: Request, block: Block): void {
    const padding = units * UNIT - bytes | 0;
    if (block !== NONE) stamp(block, cache.stream.timeline.stamp, padding);
    this.memory.cache.usage.add(units, padding, size === "small");
  }
}
