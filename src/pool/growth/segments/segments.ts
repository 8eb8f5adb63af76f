import type { SegmentBackend } from "../../../backends/backend.ts";
import type { Context } from "../../../device/context.ts";
import type { Fence, Timeline } from "../../../device/timeline.ts";
import { type Block, listOf, MAX_UNITS, NONE, totalBytes, UNIT } from "../../../heap/block.ts";
import { remove } from "../../../heap/free_list.ts";
import { carve, split } from "../../../heap/heap.ts";
import { partitionPoint } from "../../../util/search.ts";
import { roundDown, roundUp } from "../../../util/size.ts";
import { SweptSet } from "../../../util/swept_set.ts";
import type { Lane } from "../../cache/lane.ts";
import type { Shelf } from "../../cache/shelf.ts";
import type { SplitBudget, Trading } from "../../cache/splitting.ts";
import type { FreeRun } from "../../cache/survey.ts";
import type { Usage } from "../../cache/usage.ts";
import type { Growth, GrowthFacts } from "../growth.ts";
import type { Reserve } from "../reserve.ts";
import { Segment } from "./segment.ts";

/** The end of a segment is often too small to use, so a large pool's segments are made for several requests. */
const MOST_REQUESTS = 8;
const SHARE_OF_RESERVE = 1 / 16;
/** A pool with room for fewer of the driver's steps than this cannot afford to round to them. */
const LEAST_STEPS = 256;

export interface SegmentParts {
  readonly context: Context;
  readonly usage: Usage;
  readonly reserve: Reserve;
  readonly budget: SplitBudget;
  readonly trading: Trading;
  readonly idle: Shelf;
}

/** Growth by separate allocations, each made for one request and split for later ones. */
export class Segments implements Growth {
  readonly #backend: SegmentBackend;
  readonly #parts: SegmentParts;
  readonly #all = new Set<Segment>();
  /** Every idle segment is among these. */
  readonly #emptied = new Set<Segment>();
  /** The streams in whose order segments were released. The driver has that memory back once they get there. */
  readonly #releasedOn = new SweptSet<Timeline>((timeline) => timeline.exhausted);

  constructor(backend: SegmentBackend, parts: SegmentParts) {
    this.#backend = backend;
    this.#parts = parts;
  }

  preallocate(units: number): boolean {
    if (units > 0 && !this.#hasRoom(units * UNIT)) return false;
    for (let left = units; left > 0; left -= MAX_UNITS) {
      const segment = this.#acquire(Math.min(left, MAX_UNITS), undefined, true);
      if (segment === undefined) return false;
      this.#parts.idle.put(segment.first);
    }
    return true;
  }

  grow(lane: Lane, units: number): Block {
    if (!this.#hasRoom(units * UNIT)) return NONE;
    const peakBytes = this.#parts.usage.highWaterBytes(units);
    const bytes = this.#segmentBytes(units * UNIT, peakBytes);
    if (this.#backend.streamOrdered) this.#handBack(lane, units, bytes, peakBytes);
    return this.#serve(lane, units, bytes / UNIT) || (bytes > units * UNIT ? this.#serve(lane, units, units) : NONE);
  }

  /** More than the request only while the budget covers all of the reserve. */
  #segmentBytes(request: number, peakBytes: number): number {
    const { reserve, budget } = this.#parts;
    const { streamOrdered, granularity: step } = this.#backend;
    let bytes = request;
    if (streamOrdered && reserve.bytes + request > step && reserve.ceiling >= LEAST_STEPS * step) {
      // CUDA's pool takes whole steps from the GPU anyway.
      const several = Math.min(MOST_REQUESTS * request, SHARE_OF_RESERVE * reserve.bytes);
      bytes = Math.max(roundUp(request, step), roundDown(several, step));
    } else if (!streamOrdered && reserve.limit === Infinity && reserve.bytes + request > 2 * peakBytes) {
      // Releasing would block, so a size that creeps upwards would leave a segment behind at every step.
      bytes = 2 * request;
    }
    return bytes <= MAX_UNITS * UNIT && budget.covers(reserve.bytes + bytes) ? bytes : request;
  }

  /**
   * Holding idle segments costs nothing up to the most bytes ever live. Past that, those that the request cannot use go
   * back to CUDA's pool, which pieces them together for the new one.
   */
  #handBack(lane: Lane, units: number, newBytes: number, peakBytes: number): void {
    const { reserve, trading } = this.#parts;
    const pastPeak = reserve.bytes + newBytes > peakBytes;
    if (!pastPeak && trading.left === 0) return;
    const idle = this.#releasable(lane).filter((segment) => !segment.initial);
    const traded = idle.filter((segment) => segment.admits(units) && trading.refuses(segment.first, units));
    if (traded.length > 0) trading.left--;
    if (!pastPeak) return;
    const outgrown = idle.filter((segment) => segment.units < units || !segment.splittable);
    if (outgrown.length > 0) trading.restartIfRisen(peakBytes);
    for (const segment of new Set([...outgrown, ...traded])) this.#release(segment, lane);
  }

  reclaim(lane: Lane, units: number, mayBlock: boolean): Block {
    const { reserve } = this.#parts;
    const bytes = units * UNIT;
    if (!this.#canRelease || (!mayBlock && this.#releaseWouldBlock)) return this.#splitRegardless(lane, units);
    const idle = this.#releasable(lane);
    const spareBytes = totalBytes(idle.map((segment) => segment.first));
    // Nothing is given up for a request that would fail anyway.
    if (spareBytes === 0 || bytes > reserve.room + spareBytes) return NONE;
    let room = bytes <= this.#backend.cachedBytes ? reserve.room : reserve.measureRoom();
    if (bytes > room + spareBytes) return NONE;
    // The driver's own waste is not known. If it refuses after the least has gone, the rest goes too.
    for (const wanted of [bytes, Infinity]) {
      if (idle.length === 0) break;
      do {
        room += idle[0].bytes;
        this.#release(idle.shift()!, lane);
      } while (room < wanted && idle.length > 0);
      const block = this.#serve(lane, units, units);
      if (block !== NONE) return block;
    }
    return NONE;
  }

  #hasRoom(bytes: number): boolean {
    const { reserve } = this.#parts;
    const hasRoom = bytes <= reserve.room && (bytes <= this.#backend.cachedBytes || bytes <= reserve.measureRoom());
    this.#updateBudget();
    return hasRoom;
  }

  #updateBudget(): void {
    const { budget, reserve } = this.#parts;
    const wasTight = budget.tight;
    budget.update(reserve.ceiling, reserve.bytes);
    if (budget.tight && !wasTight) { for (const segment of this.#emptied) segment.watched = true; }
  }

  get #canRelease(): boolean {
    return this.#backend.releasesInCapture || this.#parts.context.capture === undefined;
  }

  get #releaseWouldBlock(): boolean {
    return !this.#backend.streamOrdered && this.#parts.context.busy;
  }

  /** Whether the backend can work in the order of a lane's stream. A capture would make the memory the graph's. */
  #inOrder(lane: Lane | undefined): lane is Lane {
    return lane !== undefined && this.#backend.streamOrdered && !lane.stream.timeline.frozen;
  }

  /** The idle segments on some shelves, largest first. */
  #idleOn(shelves: readonly Shelf[]): Segment[] {
    const wanted = new Set(shelves);
    const idle: Segment[] = [];
    for (const segment of this.#emptied) {
      const shelf = segment.idleOn;
      if (shelf === undefined) segment.forget();
      else if (wanted.has(shelf)) idle.push(segment);
    }
    return idle.sort((a, b) => b.units - a.units);
  }

  /** The idle segments that can be released on a lane's behalf without waiting. */
  #releasable(lane: Lane): Segment[] {
    return this.#idleOn(this.#inOrder(lane) ? lane.shelves : [this.#parts.idle]);
  }

  /** Splits an idle segment whatever the budget says, where it cannot be traded for one of the right size. */
  #splitRegardless(lane: Lane, units: number): Block {
    const segment = this.#idleOn(lane.shelves).findLast((segment) => segment.units >= units);
    if (segment === undefined) return NONE;
    segment.setSplittable(true);
    return carve(segment.first, units);
  }

  #serve(lane: Lane, units: number, segmentUnits: number): Block {
    const segment = this.#acquire(segmentUnits, lane, false);
    if (segment === undefined) return NONE;
    if (segmentUnits > units) {
      lane.recent.put(split(segment.first, units));
      segment.found();
    }
    return segment.first;
  }

  #acquire(units: number, lane: Lane | undefined, initial: boolean): Segment | undefined {
    const { reserve, budget } = this.#parts;
    const bytes = units * UNIT;
    const stream = this.#inOrder(lane) ? lane.stream.handle : undefined;
    reserve.backendCalls++;
    const base = reserve.attempt({ what: "memory", bytes }, () => this.#backend.acquire(bytes, stream));
    if (base === undefined) return undefined;
    const segment = new Segment(base, units, initial, budget, this.#emptied);
    this.#all.add(segment);
    reserve.add(bytes);
    reserve.onChange?.("segment_alloc", base, bytes);
    this.#updateBudget();
    return segment;
  }

  #release(segment: Segment, lane?: Lane): void {
    const { reserve } = this.#parts;
    const { base, bytes, first } = segment;
    const stream = this.#inOrder(lane) ? lane.stream : undefined;
    reserve.backendCalls++;
    this.#backend.release(base, bytes, stream?.handle);
    if (stream !== undefined) this.#releasedOn.add(stream.timeline);
    remove(listOf(first), first);
    this.#discard(segment);
    reserve.onChange?.("segment_free", base, bytes);
  }

  #discard(segment: Segment): void {
    segment.setSplittable(false);
    segment.forget();
    segment.discard();
    this.#all.delete(segment);
    this.#parts.reserve.bytes -= segment.bytes;
  }

  fences(): Fence[] {
    for (const timeline of this.#releasedOn) if (timeline.idle()) this.#releasedOn.delete(timeline);
    return [...this.#releasedOn].map((timeline) => timeline.fence());
  }

  spareBlocks(shelves: readonly Shelf[]): Block[] {
    return this.#idleOn(shelves).map((segment) => segment.first);
  }

  spareBytes({ region, units }: FreeRun): number {
    return region instanceof Segment && units === region.units ? region.bytes : 0;
  }

  releaseIdle(keep: number): void {
    const { reserve, idle } = this.#parts;
    const segments = this.#canRelease ? this.#idleOn([idle]) : [];
    while (reserve.bytes > keep && segments.length > 0) {
      // The smallest that is enough, or else the largest.
      const enough = partitionPoint(segments, ({ bytes }) => bytes >= reserve.bytes - keep);
      this.#release(segments.splice(Math.max(0, enough - 1), 1)[0]);
    }
    this.#backend.trim?.();
    this.#updateBudget();
  }

  limitChanged(): void {
    this.#updateBudget();
  }

  layout(): Block[][] {
    return [...this.#all].map((segment) => segment.blocks());
  }

  facts(): GrowthFacts {
    return { driver: this.#backend.driverReserve?.(), releasesInCapture: this.#backend.releasesInCapture };
  }

  resetPeak(): void {
    this.#backend.resetPeak?.();
  }

  close(abandoned: readonly number[]): void {
    const { reserve, context } = this.#parts;
    for (const segment of this.#all) {
      const { base, bytes } = segment;
      reserve.backendCalls++;
      const keep = abandoned.some((address) => address >= base && address < base + bytes);
      if (!keep) context.ignoringFault(() => this.#backend.release(base, bytes));
      this.#discard(segment);
    }
    this.#backend.close?.();
  }
}
