import type { Backend } from "../backends/backend.ts";
import type { Handle } from "../device/driver.ts";
import { type Block, MAX_UNITS, Region, UNIT } from "../heap/block.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { restrict, SegmentPolicy } from "./segment_policy.ts";
import type { Supply } from "./supply.ts";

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
    this.#policy = new SegmentPolicy(backend.granularity, core.reserve.limit, core.capacity === Infinity);
  }

  preallocate(units: number): boolean {
    for (let left = units; left > 0; left -= MAX_UNITS) {
      const block = this.#acquire(Math.min(left, MAX_UNITS), undefined, 0);
      if (block === null) return false;
      this.#core.heap.put(this.#core.cache.idle.large, block);
    }
    this.#initialBytes = units * UNIT;
    return true;
  }

  /** The stream in whose order the backend can work for a lane. A capture would make the memory the graph's. */
  #order(lane: Lane): Handle | undefined {
    return this.#backend.streamOrdered && !lane.stream.timeline.frozen ? lane.stream.handle : undefined;
  }

  /** The idle segments that can be released on a lane's behalf without waiting, largest first. */
  #idleSegments(lane: Lane, most: number): Region[] {
    const { cache, context } = this.#core;
    if (context.capture !== undefined && !this.#backend.releasesInCapture) return [];
    return (this.#order(lane) === undefined ? [cache.idle] : lane.shelves)
      .flatMap((shelf) => shelf.large.blocks(most))
      .flatMap((block) => block.fillsRegion ? block.region : [])
      .sort((a, b) => b.units - a.units);
  }

  grow(lane: Lane, units: number): Block | null {
    const { heap, reserve, usage } = this.#core;
    const highWater = usage.highWaterBytes(units), bytes = this.#policy.size(units * UNIT, reserve.bytes, highWater);
    // Holding idle segments is free up to the most ever live. Past that, the driver gets to reuse them for the new one.
    const shed = this.#backend.streamOrdered && reserve.bytes + bytes > Math.max(highWater, this.#initialBytes)
      ? this.#idleSegments(lane, SCAN).filter((segment) => !segment.initial)
      : [];
    const refused = heap.picky && lane.shelves.some((shelf) => shelf.large.find(units, false) !== null);
    heap.picky = this.#policy.picky({ highWater, refused, shed: shed.length > 0 });
    if (refused && !heap.picky) return this.#core.cache.take(lane, "large", units);
    for (const segment of shed) this.#release(segment, this.#order(lane));
    return this.#serve(lane, units, bytes / UNIT);
  }

  squeeze(lane: Lane, units: number): Block | null {
    const { reserve } = this.#core, idle = this.#idleSegments(lane, Infinity);
    const releasable = idle.reduce((bytes, segment) => bytes + segment.units * UNIT, 0);
    if (units * UNIT > reserve.room + releasable) return null;
    // Only as much goes as has to. Each refusal by the driver is slow, so after one, twice as much goes.
    for (let wanted = Math.max(0, units * UNIT - reserve.room); idle.length > 0; wanted = 2 * wanted || units * UNIT) {
      for (let released = 0; released < wanted && idle.length > 0;) {
        released += idle[0].units * UNIT;
        this.#release(idle.shift()!, this.#order(lane));
      }
      const block = this.#serve(lane, units, units);
      if (block !== null) return block;
    }
    this.#backend.trim?.();
    return this.#serve(lane, units, units);
  }

  #serve(lane: Lane, units: number, segmentUnits: number): Block | null {
    const { heap } = this.#core, block = this.#acquire(segmentUnits, this.#order(lane), units);
    if (block !== null && segmentUnits > units) heap.put(lane.recent.large, heap.split(block, units));
    return block;
  }

  /** `request` is what the segment is made for; 0 for `initialSize`, which admits all. */
  #acquire(units: number, stream: Handle | undefined, request: number): Block | null {
    const bytes = units * UNIT, base = this.#core.reserve.acquire(bytes, () => this.#backend.acquire(bytes, stream));
    if (base === undefined) return null;
    this.#core.recorder.segment("segment_alloc", base, bytes);
    const segment = new Region(base, units);
    segment.initial = request === 0;
    restrict(segment, request);
    return this.#core.heap.addRegion(segment);
  }

  #release(segment: Region, stream?: Handle): void {
    const bytes = segment.units * UNIT;
    this.#core.reserve.release(bytes, () => this.#backend.release(segment.base, bytes, stream));
    this.#core.recorder.segment("segment_free", segment.base, bytes);
    if (segment.initial) this.#initialBytes -= bytes;
    this.#core.heap.removeRegion(segment);
  }

  releaseIdle(keepInitial: boolean): void {
    for (const block of this.#core.cache.idle.large.blocks()) {
      if (block.fillsRegion && !(keepInitial && block.region.initial)) this.#release(block.region);
    }
    this.#backend.trim?.();
  }

  releasableBytes(region: Region, _address: number, bytes: number): number {
    return bytes === region.units * UNIT ? bytes : 0;
  }

  close(): void {
    const { heap, reserve, context, abandoned } = this.#core;
    for (const region of heap.regions) {
      const { base, units, parent } = region, bytes = units * UNIT;
      if (parent !== null) continue;
      const keep = abandoned.some((address) => address >= base && address < base + bytes);
      reserve.release(bytes, () => keep || context.ignoringFault(() => this.#backend.release(base, bytes)));
      heap.removeRegion(region);
    }
    this.#backend.close?.();
  }
}
