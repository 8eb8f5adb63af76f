import type { Fence } from "../../../device/timeline.ts";
import {
  type Block,
  bytesOf,
  fillsRegion,
  leftOf,
  listOf,
  MAX_UNITS,
  NONE,
  offsetOf,
  rightOf,
  UNIT,
} from "../../../heap/block.ts";
import { claimList, largestBlocks, releaseList, remove } from "../../../heap/free_list.ts";
import { carve, carveAt, coalesce } from "../../../heap/heap.ts";
import { addressOf, regionOf } from "../../../heap/region.ts";
import { MiB, roundDown, roundUp } from "../../../util/size.ts";
import type { Lane } from "../../cache/lane.ts";
import { Shelf } from "../../cache/shelf.ts";
import type { FreeRun } from "../../cache/survey.ts";
import type { Usage } from "../../cache/usage.ts";
import type { Growth, GrowthFacts } from "../growth.ts";
import type { Reserve } from "../reserve.ts";
import { Loans, SLACK } from "./loans.ts";
import { Mapping, type Pager, pageSize } from "./mapping.ts";
import { freePagesOn, holesOn, lengthOf, Range, shortestRuns, totalLength } from "./range.ts";

/** Mapping costs the same for any size, but only a whole free page can be lent: see docs/backends.md. */
const PAGES_IN_PEAK = 64;
const PAGES_IN_CEILING = 1024;
/** A page that is larger than this is at most half of the request, so that the request's own hole has a whole one. */
const SMALL_PAGE = 8 * MiB;
/** How many of the largest stretches without pages are considered for growth. */
const MOST_GAPS = 64;

export interface PageParts {
  readonly usage: Usage;
  readonly reserve: Reserve;
  readonly idle: Shelf;
}

/** Growth by pages, mapped into a large range of addresses beside the free blocks that are there. */
export class Pages implements Growth {
  readonly pager: Pager;
  /** The blocks that have no pages behind them. */
  readonly vacant = claimList();
  readonly #parts: PageParts;
  readonly #loans: Loans;
  readonly #ranges = new Set<Range>();
  readonly #totalBytes: number;
  #closed = false;

  /** `totalBytes` is the GPU's. */
  constructor(pager: Pager, totalBytes: number, parts: PageParts) {
    this.pager = pager;
    this.#parts = parts;
    this.#loans = new Loans(pager, parts.reserve);
    this.#totalBytes = totalBytes;
  }

  get pageMoves(): number {
    return this.#loans.pagesMapped;
  }

  preallocate(units: number): boolean {
    const bytes = roundUp(units * UNIT, this.pager.granularity);
    if (bytes === 0) return true;
    return bytes <= this.#parts.reserve.measureRoom() && this.#addPages([this.#parts.idle], bytes, units);
  }

  lendPages(lane: Lane, units: number): Block {
    const reused = this.#loans.reuse(lane.shelves, units);
    if (reused !== NONE || this.#bestGap(lane, units).bytes <= this.#slackBytes(units)) return reused;
    return this.#openLoan(lane, units);
  }

  /** Maps no more pages than the free ones fall short by, unless the slack covers a hole that fits. */
  grow(lane: Lane, units: number): Block {
    const { reserve } = this.#parts;
    const { shelves } = lane;
    const { granularity } = this.pager;
    const shortfall = roundUp(units * UNIT - totalLength(freePagesOn(shelves, granularity)), granularity);
    if (shortfall > reserve.room || shortfall > reserve.measureRoom()) return NONE;
    if (this.#ranges.size === 0 && !this.#addRange()) return NONE;
    const extended = this.#extend(lane, units, Math.max(shortfall, this.#slackBytes(units)));
    if (extended !== NONE || !this.#addPages(shelves, shortfall, units)) return extended;
    return lane.takeCached("large", units) || this.#loans.reuse(lane.shelves, units) || this.#openLoan(lane, units) ||
      this.#extend(lane, units, Infinity);
  }

  /** The driver has refused addresses, or memory for its page tables. Views that are not in use take both. */
  reclaim(lane: Lane, units: number): Block {
    if (this.#parts.reserve.refusal === undefined) return NONE;
    this.#loans.retireUnused();
    return this.#openLoan(lane, units);
  }

  /** How much the reserve may grow by before free pages are lent instead. */
  #slackBytes(units: number): number {
    const { usage, reserve } = this.#parts;
    return Math.min(usage.highWaterBytes(units) * SLACK, reserve.ceiling) - reserve.bytes;
  }

  #openLoan(lane: Lane, units: number): Block {
    const freePages = freePagesOn(lane.shelves, this.pager.granularity);
    return totalLength(freePages) < units * UNIT ? NONE : this.#loans.open(freePages, units);
  }

  /** The vacant block where the fewest bytes of new pages would make, with its free neighbours, a hole that fits. */
  #bestGap({ shelves }: Lane, units: number): { gap: Block; bytes: number } {
    const freeBytes = (block: Block) => shelves.includes(Shelf.holding(block)!) ? bytesOf(block) : 0;
    let best = { gap: NONE, bytes: Infinity };
    for (const gap of largestBlocks(this.vacant, MOST_GAPS).sort((a, b) => addressOf(a) - addressOf(b))) {
      const missing = units * UNIT - freeBytes(leftOf(gap));
      const bytes = Math.min(Math.max(missing, 1), bytesOf(gap));
      if (missing <= bytesOf(gap) + freeBytes(rightOf(gap)) && bytes < best.bytes) best = { gap, bytes };
    }
    return best;
  }

  /** Serves a request by mapping pages beside a free block, if `allowance` bytes of them are enough. */
  #extend(lane: Lane, units: number, allowance: number): Block {
    const { reserve } = this.#parts;
    const { gap, bytes } = this.#bestGap(lane, units);
    if (bytes > Math.min(allowance, reserve.ceiling - reserve.bytes)) return NONE;
    const block = this.#fill(gap, bytes, units, lane.shelves);
    return block === NONE ? NONE : carve(block, units);
  }

  /** Maps at least `bytes` of new pages, wherever there are addresses. */
  #addPages(shelves: readonly Shelf[], bytes: number, requestUnits: number): boolean {
    const { reserve } = this.#parts;
    for (const goal = reserve.bytes + bytes; reserve.bytes < goal;) {
      const [gap] = largestBlocks(this.vacant, 1);
      if (
        gap === undefined ? !this.#addRange() : this.#fill(gap, goal - reserve.bytes, requestUnits, shelves) === NONE
      ) {
        return false;
      }
    }
    return true;
  }

  #addRange(): boolean {
    const most = Math.min(this.#parts.reserve.limit, this.#totalBytes, MAX_UNITS * UNIT);
    const mapping = Mapping.reserve(this.pager, roundDown(most, this.pager.granularity));
    if (mapping === undefined) return false;
    const range = new Range(mapping);
    this.#ranges.add(range);
    coalesce(this.vacant, range.first);
    return true;
  }

  /** Maps new pages at the start of a vacant block. Returns the free block, on the first shelf, that they are part of. */
  #fill(gap: Block, bytes: number, requestUnits: number, shelves: readonly Shelf[]): Block {
    const { reserve } = this.#parts;
    const address = addressOf(gap);
    const most = Math.min(bytesOf(gap), reserve.ceiling - reserve.bytes);
    const sizes = this.#pageSizes(offsetOf(gap) * UNIT, Math.min(bytes, most), most, requestUnits);
    if (!(regionOf(gap) as Range).mapping.map(address, sizes)) return NONE;
    const mappedBytes = sizes.reduce((sum, size) => sum + size, 0);
    reserve.onChange?.("segment_map", address, mappedBytes);
    const [shelf] = shelves;
    return shelf.mergeAround(coalesce(shelf.large, carve(gap, mappedBytes / UNIT)), shelves);
  }

  /** Pages that cover `bytes` from `offset` on, and no more than `most`. Each lies at a multiple of its size. */
  #pageSizes(offset: number, bytes: number, most: number, requestUnits: number): number[] {
    const { usage, reserve } = this.#parts;
    const sizes: number[] = [];
    const peak = Math.max(usage.highWaterBytes(requestUnits), reserve.bytes);
    const forRequest = Math.max(SMALL_PAGE, requestUnits * UNIT / 2);
    const largest = Math.min(peak / PAGES_IN_PEAK, reserve.ceiling / PAGES_IN_CEILING, forRequest);
    for (let done = 0; done < bytes; done += sizes.at(-1)!) {
      sizes.push(pageSize(offset + done, Math.min(largest, most - done), this.pager.granularity));
    }
    return sizes;
  }

  fences(): Fence[] {
    return this.#loans.fences();
  }

  spareBlocks(shelves: readonly Shelf[]): Block[] {
    return holesOn(shelves, this.pager.granularity).map((hole) => hole.block);
  }

  spareBytes({ region, offset, units }: FreeRun): number {
    const start = region.base + offset * UNIT;
    return region instanceof Range ? lengthOf(region.wholePages(start, start + units * UNIT)) : 0;
  }

  releaseIdle(keep: number): void {
    const { idle, reserve } = this.#parts;
    if (keep === 0) this.#loans.retireUnused();
    const all = freePagesOn([idle], this.pager.granularity);
    const freePages = keep === 0 ? all : shortestRuns(all, reserve.bytes - keep);
    const slots = freePages.map(({ range, start, end }) => range.mapping.slots(start, end));
    this.#loans.withdraw(new Set(slots.flat().map((slot) => slot.page)));
    freePages.forEach((pages, i) => {
      const { range, block, start } = pages;
      range.mapping.unmap(slots[i]);
      coalesce(this.vacant, carveAt(block, (start - addressOf(block)) / UNIT, lengthOf(pages) / UNIT));
      reserve.onChange?.("segment_unmap", start, lengthOf(pages));
    });
    for (const range of this.#ranges) {
      if (!fillsRegion(range.first) || listOf(range.first) !== this.vacant) continue;
      remove(this.vacant, range.first);
      this.#closeRange(range);
    }
    this.pager.settle();
  }

  #closeRange(range: Range): void {
    range.mapping.close();
    range.discard();
    this.#ranges.delete(range);
  }

  /** Lent memory is where its buffer is, and not at home. */
  layout(): Block[][] {
    const loans = [...this.#loans.all];
    const lent = new Set(loans.flatMap((loan) => loan.parents));
    const absent = (block: Block) => block === NONE || listOf(block) === this.vacant || lent.has(block);
    const stretches: Block[][] = [];
    for (const block of [...this.#ranges].flatMap((range) => range.blocks())) {
      if (absent(block)) continue;
      if (absent(leftOf(block))) stretches.push([]);
      stretches.at(-1)!.push(block);
    }
    return stretches.concat(loans.map((loan) => loan.blocks()));
  }

  facts(): GrowthFacts {
    return { pageBytes: this.pager.granularity, releasesInCapture: true };
  }

  resetPeak(): void {}

  close(): void {
    this.#loans.close();
    for (const range of this.#ranges) this.#closeRange(range);
    if (!this.#closed) releaseList(this.vacant);
    this.#closed = true;
    this.pager.settle();
  }
}
