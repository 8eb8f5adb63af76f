import type { Backend } from "../backends/backend.ts";
import type { Handle } from "../device/driver.ts";
import type { FreeList } from "../heap/free_list.ts";
import { type Block, MAX_UNITS, NONE, UNIT } from "../heap/heap.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { admission, SegmentPolicy } from "./segment_policy.ts";
import type { PoolRegion, Supply } from "./supply.ts";

/** How many of the largest free blocks an ordinary miss looks through for idle segments. */
const SCAN = 128;

/** A supply of separate allocations, each made for one request and split for later ones. */
export class Segments implements Supply {
  readonly #core: PoolCore;
  readonly #backend: Backend;
  readonly #policy: SegmentPolicy;
  #initialBytes = 0;

  constructor(core: PoolCore, backend: Backend) {
    this.#core = core;
    this.#backend = backend;
    this.#policy = new SegmentPolicy(backend.granularity, core.reserve.limit);
  }

  preallocate(units: number): boolean {
    for (let left = units; left > 0; left -= MAX_UNITS) {
      const block = this.#acquire(Math.min(left, MAX_UNITS), undefined, 0);
      if (block === NONE) return false;
      this.#core.heap.put(this.#core.cache.idle.large, block);
    }
    this.#initialBytes = units * UNIT;
    return true;
  }

  /** The stream in whose order the backend can work for a lane. A capture would make the memory the graph's. */
  #order(lane: Lane): Handle | undefined {
    return this.#backend.streamOrdered && lane.stream.graph === undefined ? lane.stream.handle : undefined;
  }

  /** The idle segments that can be released on a lane's behalf without waiting, largest first. */
  #idleSegments(lane: Lane, most: number): { list: FreeList; block: Block }[] {
    const { heap, cache, context } = this.#core;
    if (context.capture !== undefined && !this.#backend.releasesInCapture) return [];
    return (this.#order(lane) === undefined ? [cache.idle] : lane.shelves)
      .flatMap(({ large: list }) =>
        heap.blocksIn(list, most).filter((b) => heap.fillsRegion(b)).map((block) => ({ list, block }))
      )
      .sort((a, b) => heap.units(b.block) - heap.units(a.block));
  }

  grow(lane: Lane, units: number): Block {
    const { heap, reserve, usage } = this.#core, wasPicky = heap.picky;
    const bytes = this.#policy.size(units * UNIT, reserve.bytes);
    const highWater = Math.max(usage.highWaterBytes, (usage.units + units) * UNIT);
    // Holding idle segments is free up to the most ever live. Past that, the driver gets to reuse them for the new one.
    const shed = this.#backend.streamOrdered && reserve.bytes + bytes > Math.max(highWater, this.#initialBytes)
      ? this.#idleSegments(lane, SCAN).filter(({ block }) => !heap.region(block).initial)
      : [];
    heap.picky = false;
    const refused = wasPicky && lane.shelves.some((shelf) => heap.find(shelf.large, units) !== NONE);
    heap.picky = this.#policy.picky({ highWater, refused, shed: shed.length > 0 });
    if (refused && !heap.picky) return this.#core.cache.take(lane, "large", units);
    for (const { list, block } of shed) this.#release(list, block, this.#order(lane));
    return this.#serve(lane, units, bytes / UNIT);
  }

  squeeze(lane: Lane, units: number): Block {
    const { heap, reserve } = this.#core, idle = this.#idleSegments(lane, Infinity);
    const releasable = idle.reduce((bytes, { block }) => bytes + heap.units(block) * UNIT, 0);
    if (units * UNIT > reserve.room + releasable) return NONE;
    // Only as much goes as has to. Each refusal by the driver is slow, so after one, twice as much goes.
    for (let wanted = Math.max(0, units * UNIT - reserve.room); idle.length > 0; wanted = 2 * wanted || units * UNIT) {
      for (let released = 0; released < wanted && idle.length > 0;) {
        const { list, block } = idle.shift()!;
        released += heap.units(block) * UNIT;
        this.#release(list, block, this.#order(lane));
      }
      const block = this.#serve(lane, units, units);
      if (block !== NONE) return block;
    }
    this.#backend.trim?.();
    return this.#serve(lane, units, units);
  }

  #serve(lane: Lane, units: number, segmentUnits: number): Block {
    const { heap } = this.#core, block = this.#acquire(segmentUnits, this.#order(lane), units);
    if (block !== NONE && segmentUnits > units) heap.put(lane.recent.large, heap.split(block, units));
    return block;
  }

  /** `request` is what the segment is made for; 0 for `initialSize`, which admits all. */
  #acquire(units: number, stream: Handle | undefined, request: number): Block {
    const bytes = units * UNIT, base = this.#core.reserve.acquire(bytes, () => this.#backend.acquire(bytes, stream));
    if (base === undefined) return NONE;
    return this.#core.heap.addRegion({ base, units, ...admission(request), initial: request === 0 });
  }

  #release(list: FreeList, block: Block, stream?: Handle): void {
    const { heap, reserve } = this.#core, { base, units, initial } = heap.region(block);
    reserve.release(units * UNIT, () => this.#backend.release(base, stream));
    if (initial) this.#initialBytes -= units * UNIT;
    heap.claim(list, block);
    heap.removeRegion(block);
  }

  releaseIdle(keepInitial: boolean): void {
    const { heap, cache: { idle } } = this.#core;
    for (const block of heap.blocksIn(idle.large)) {
      if (heap.fillsRegion(block) && !(keepInitial && heap.region(block).initial)) this.#release(idle.large, block);
    }
    this.#backend.trim?.();
  }

  releasableBytes(region: PoolRegion, _address: number, bytes: number): number {
    return bytes === region.units * UNIT ? bytes : 0;
  }

  close(): void {
    const { heap, reserve, context, abandoned } = this.#core;
    for (const block of heap.firstBlocks()) {
      const { base, units, parent } = heap.region(block), bytes = units * UNIT;
      if (parent !== undefined) continue;
      const keep = abandoned.some((address) => address >= base && address < base + bytes);
      reserve.release(bytes, () => keep || context.ignoringFault(() => this.#backend.release(base)));
      heap.removeRegion(block);
    }
    this.#backend.close?.();
  }
}
