import type { Context } from "../device/context.ts";
import type { DriverReserve } from "../device/driver.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, fillsRegion, listOf, MAX_UNITS, NONE, UNIT, unitsIn } from "../heap/block.ts";
import { remove } from "../heap/free_list.ts";
import { split, splitOff } from "../heap/heap.ts";
import type { Usage } from "../heap/usage.ts";
import { MiB, roundDown, roundUp } from "../util/size.ts";
import type { Reserve } from "../vm/reserve.ts";
import { FreeLists, PoolRegion } from "./free_lists.ts";
import type { Customer, FreeRun, MemoryResource, Upstream } from "./resource.ts";
import type { SplitBudget } from "./split_budget.ts";

/** While there is another way, no buffer pins more than this many times its size, nor this share of the ceiling. */
const MOST_PINNED = 64;
const MOST_OF_CEILING = 1 / 8;
/** Up to this size a segment takes any request, since CUDA's pool could not give less of it back. */
const OPEN_TO_ALL = 32 * MiB;
/** The end of a segment is often too small to use, so a large pool's segments are made for several requests. */
const MOST_REQUESTS = 8;
const SHARE_OF_RESERVE = 1 / 16;
/** A pool with room for fewer of the driver's steps than this cannot afford to round to them. */
const LEAST_STEPS = 256;

/** One allocation from upstream. */
class Segment extends PoolRegion {
  /** Whether it is from `initialSize`, which takes any request and is given up only under pressure. */
  initial = false;
  readonly #onEmptied: (segment: Segment) => void;

  constructor(base: number, units: number, onEmptied: (segment: Segment) => void) {
    super(base, units);
    this.#onEmptied = onEmptied;
  }

  emptied(): void {
    this.#onEmptied(this);
  }
}

/** What segments have in common with the rest of their pool. */
export interface SegmentPool {
  readonly context: Context;
  readonly usage: Usage;
  readonly reserve: Reserve;
  readonly budget: SplitBudget;
  readonly idle: FreeLists;
}

/** Memory in separate allocations, each made for one request, split for later ones, and given back whole or not at all. */
export class Segments implements MemoryResource {
  readonly #upstream: Upstream;
  readonly #pool: SegmentPool;
  readonly #all = new Set<Segment>();
  /** Every free segment is among these. */
  readonly #emptied = new Set<Segment>();

  constructor(upstream: Upstream, pool: SegmentPool) {
    this.#upstream = upstream;
    this.#pool = pool;
  }

  get releaseBlocks(): boolean {
    return !this.#upstream.streamOrdered;
  }

  get cachedBytes(): number {
    return this.#upstream.cachedBytes;
  }

  get capped(): boolean | undefined {
    return this.#upstream.capped;
  }

  preallocate(units: number): boolean {
    if (units > 0 && !this.#hasRoom(units * UNIT)) return false;
    for (let left = units; left > 0; left -= MAX_UNITS) {
      if (!this.#stock(Math.min(left, MAX_UNITS), true)) return false;
    }
    return true;
  }

  /** Puts a new segment into the idle lists, or into a customer's own. */
  #stock(units: number, initial: boolean, customer?: Customer): boolean {
    const segment = this.#acquire(units, customer?.stream);
    if (segment === undefined) return false;
    segment.initial = initial;
    if (initial) this.#allowSplitting(segment);
    (customer?.lists[0] ?? this.#pool.idle).put(segment.first);
    return true;
  }

  /**
   * One slab would pin the whole segment of `initialSize`. If the pool could not grow by as much again, that segment is
   * released and acquired as two, of which the small one is for slabs.
   */
  setAside(customer: Customer, units: number): Block {
    const { reserve, usage, context } = this.#pool;
    if (!usage.tight || (this.releaseBlocks && context.capture !== undefined)) return NONE;
    const head = units * Math.ceil((usage.small.units + 1) / units);
    const [whole] = this.#freeSegments(this.#releasable(customer), ({ initial }) => initial).take(1);
    if (whole === undefined || whole.units <= MOST_PINNED * head || reserve.room >= whole.bytes) return NONE;
    if (this.releaseBlocks && context.busy) return NONE;
    this.#release(whole, customer.stream);
    this.#stock(whole.units - head, true, customer);
    const first = this.#stock(head, true, customer) ? [...this.#emptied].at(-1)!.first : NONE;
    return first === NONE ? NONE : splitOff(first, units);
  }

  grow(customer: Customer, units: number): Block {
    if (!this.#hasRoom(units * UNIT)) return NONE;
    const peakBytes = this.#pool.usage.highWaterBytes(units);
    const bytes = this.#segmentBytes(units * UNIT, peakBytes);
    if (!this.releaseBlocks && this.#pool.reserve.bytes + bytes > peakBytes) this.#releaseOutgrown(customer, units);
    return this.#serve(customer, units, unitsIn(bytes)) ||
      (bytes > units * UNIT ? this.#serve(customer, units, units) : NONE);
  }

  /** The rule for growing: a segment has room for more than its request, while the budget covers all of the reserve. */
  #segmentBytes(request: number, peakBytes: number): number {
    const { reserve, budget } = this.#pool;
    const step = this.#upstream.granularity;
    let bytes = request;
    if (this.releaseBlocks) {
      // Outgrown segments stay, so a size that creeps upwards would leave one behind at every step.
      if (reserve.limit === Infinity && reserve.bytes + request > 2 * peakBytes) bytes = 2 * request;
    } else if (reserve.bytes + request > step && reserve.ceiling >= LEAST_STEPS * step) {
      const several = Math.min(MOST_REQUESTS * request, SHARE_OF_RESERVE * reserve.bytes);
      bytes = Math.max(roundUp(request, step), roundDown(several, step));
    }
    return bytes <= MAX_UNITS * UNIT && budget.covers(reserve.bytes + bytes) ? bytes : request;
  }

  /**
   * The rule for releasing: holding free segments costs nothing up to the most bytes ever live. Past that, those that a
   * request has outgrown go back to CUDA's pool, which pieces them together for the new one.
   */
  #releaseOutgrown(customer: Customer, units: number): void {
    const outgrown = (segment: Segment) => !segment.initial && (segment.units < units || segment.sealed);
    for (const segment of this.#freeSegments(this.#releasable(customer), outgrown)) {
      this.#release(segment, customer.stream);
    }
  }

  makeWay(customer: Customer, shortfall: number): boolean {
    const chosen: Segment[] = [];
    let bytes = 0;
    for (const segment of this.#freeSegments(this.#releasable(customer))) {
      chosen.push(segment);
      bytes += segment.bytes;
      // The driver's own waste is not known. If it has refused although there was room, all of them go.
      if (bytes >= shortfall && this.#pool.reserve.refusal === undefined) break;
    }
    if (bytes < shortfall) return false;
    for (const segment of chosen) this.#release(segment, customer.stream);
    return chosen.length > 0;
  }

  #hasRoom(bytes: number): boolean {
    const { reserve, budget } = this.#pool;
    const hasRoom = bytes <= reserve.room && (bytes <= this.cachedBytes || bytes <= reserve.measureRoom());
    budget.update(reserve.ceiling, reserve.bytes);
    return hasRoom;
  }

  /** The stream, if upstream can work in its order. A capture would make the memory the graph's. */
  #inOrderOf(stream: GpuStream | undefined): GpuStream | undefined {
    return this.#upstream.streamOrdered && !stream?.timeline.frozen ? stream : undefined;
  }

  /** The lists whose segments can be released on a customer's behalf without waiting. */
  #releasable({ stream, lists }: Customer): readonly FreeLists[] {
    return this.#inOrderOf(stream) === undefined ? [this.#pool.idle] : lists;
  }

  /** The wholly free segments in some lists, in the order in which they first became so. */
  *#freeSegments(among: readonly FreeLists[], wanted = (_segment: Segment) => true): Generator<Segment> {
    for (const segment of this.#emptied) {
      const lists = fillsRegion(segment.first) ? FreeLists.holding(segment.first) : undefined;
      if (lists === undefined) {
        this.#emptied.delete(segment);
        segment.watched = true;
      } else if (among.includes(lists) && wanted(segment)) yield segment;
    }
  }

  readonly #onEmptied = (segment: Segment): void => {
    this.#emptied.add(segment);
    if (segment.strandableBytes === 0 && (segment.initial || this.#pool.budget.allows(segment.bytes))) {
      this.#allowSplitting(segment);
    }
    segment.watched = segment.strandableBytes === 0;
  };

  #allowSplitting(segment: Segment): void {
    const { budget, reserve } = this.#pool;
    const least = Math.max(segment.bytes / MOST_PINNED, segment.bytes - MOST_OF_CEILING * reserve.ceiling);
    budget.open(segment, segment.initial || segment.bytes <= OPEN_TO_ALL ? 0 : Math.floor(least / UNIT));
  }

  #serve({ stream, lists }: Customer, units: number, segmentUnits: number): Block {
    const segment = this.#acquire(segmentUnits, stream);
    if (segment === undefined) return NONE;
    if (segmentUnits > units) {
      this.#allowSplitting(segment);
      lists[0].put(split(segment.first, units));
    }
    return segment.first;
  }

  #acquire(units: number, stream: GpuStream | undefined): Segment | undefined {
    const { reserve, budget } = this.#pool;
    const bytes = units * UNIT;
    reserve.backendCalls++;
    const base = reserve.attempt(
      { what: "memory", bytes },
      () => this.#upstream.acquire(bytes, this.#inOrderOf(stream), reserve.pastCap),
    );
    if (base === undefined) return undefined;
    const segment = new Segment(base, units, this.#onEmptied);
    this.#all.add(segment);
    reserve.add(bytes);
    reserve.onChange?.("segment_alloc", base, bytes);
    budget.seal(segment);
    budget.update(reserve.ceiling, reserve.bytes);
    return segment;
  }

  #release(segment: Segment, stream?: GpuStream): void {
    const { base, bytes, first } = segment;
    this.#pool.reserve.backendCalls++;
    // A segment that work may still use goes back in stream order, even if another thread has begun a capture since.
    const idle = FreeLists.holding(first) === this.#pool.idle;
    this.#upstream.release(base, bytes, idle ? this.#inOrderOf(stream) : stream);
    remove(listOf(first), first);
    this.#discard(segment);
    this.#pool.reserve.onChange?.("segment_free", base, bytes);
  }

  #discard(segment: Segment): void {
    this.#pool.budget.seal(segment);
    this.#pool.reserve.bytes -= segment.bytes;
    this.#emptied.delete(segment);
    this.#all.delete(segment);
    segment.discard();
  }

  /** Segments go whole, largest first. What the last one takes below `keep` is taken again. */
  trim(keep: number): void {
    const { reserve, budget, idle, context } = this.#pool;
    const forbidden = this.releaseBlocks && context.capture !== undefined;
    const before = reserve.bytes;
    for (const segment of forbidden ? [] : [...this.#freeSegments([idle])].sort((a, b) => b.units - a.units)) {
      if (reserve.bytes > keep) this.#release(segment);
    }
    const refill = roundDown(keep - reserve.bytes, this.#upstream.granularity);
    if (reserve.bytes < before && refill > 0) this.#stock(unitsIn(refill), false);
    this.#upstream.trim?.();
    budget.update(reserve.ceiling, reserve.bytes);
  }

  spareBlocks(lists: readonly FreeLists[]): Block[] {
    return Array.from(this.#freeSegments(lists), (segment) => segment.first);
  }

  spareBytes({ region, units }: FreeRun): number {
    return region instanceof Segment && units === region.units ? region.bytes : 0;
  }

  fences(): Fence[] {
    return this.#upstream.fences?.() ?? [];
  }

  layout(): Block[][] {
    return [...this.#all].map((segment) => segment.blocks());
  }

  driverReserve(): DriverReserve | undefined {
    return this.#upstream.driverReserve?.();
  }

  resetPeak(): void {
    this.#upstream.resetPeak?.();
  }

  setLimit(bytes: number): void {
    this.#upstream.setLimit?.(bytes);
  }

  close(abandoned: readonly number[]): void {
    for (const segment of this.#all) {
      const { base, bytes } = segment;
      this.#pool.reserve.backendCalls++;
      const keep = abandoned.some((address) => address >= base && address < base + bytes);
      if (!keep) this.#pool.context.ignoringFault(() => this.#upstream.release(base, bytes));
      this.#discard(segment);
    }
    this.#upstream.close?.();
  }
}
