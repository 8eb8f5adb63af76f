import { type Block, fillsRegion, listOf, MAX_UNITS, UNIT, unitsIn } from "../heap/block.ts";
import { remove } from "../heap/free_list.ts";
import { coalesce, splitOffAt } from "../heap/heap.ts";
import { addressOf } from "../heap/region.ts";
import type { Usage } from "../heap/usage.ts";
import { MiB, roundDown, roundUp } from "../util/size.ts";
import type { AliasMapping } from "../vm/aliases.ts";
import type { Pager } from "../vm/mapping.ts";
import { lengthOf, pagesIn } from "../vm/stretch.ts";
import { VirtualRange } from "../vm/virtual_range.ts";
import type { FreeLists } from "./free_lists.ts";
import { freePagesIn, holesIn, PagedRegion } from "./holes.ts";
import { PagedHeap, SLACK } from "./paged_heap.ts";
import type { Customer, FreeRun, MemoryResource } from "./resource.ts";

/** Mapping costs the same for any size, but only a whole free page can be aliased or released. */
const PAGES_IN_PEAK = 32;
const PAGES_IN_CEILING = 1024;
/** Small requests share pages of up to this size. A young heap is likely to grow a lot, so it gets them early. */
const SMALL_PAGE = 16 * MiB;
const SMALL_PAGES_IN_PEAK = 8;

/** The `expandable` backend: a heap of pages, in ranges as large as the pool could ever be. */
export class Pages extends PagedHeap implements MemoryResource {
  readonly releaseBlocks = false;
  readonly cachedBytes = 0;
  readonly #usage: Usage;
  readonly #idle: FreeLists;
  readonly #totalBytes: number;

  /** `totalBytes` is the GPU's. */
  constructor(pager: Pager, usage: Usage, idle: FreeLists, totalBytes: number) {
    super(pager);
    this.#usage = usage;
    this.#idle = idle;
    this.#totalBytes = totalBytes;
  }

  get pageMoves(): number {
    return this.aliases.pagesMapped;
  }

  preallocate(units: number): boolean {
    const bytes = roundUp(units * UNIT, this.pager.granularity);
    return bytes === 0 || (this.hasRoom(bytes) && this.addPages([this.#idle], bytes, units));
  }

  grow({ lists }: Customer, units: number): Block {
    return this.extend(lists, units);
  }

  protected slackBytes(units: number): number {
    const { reserve } = this.pager;
    return Math.min(this.#usage.highWaterBytes(units) * SLACK, reserve.ceiling) - reserve.bytes;
  }

  protected hasRoom(bytes: number): boolean {
    const { reserve } = this.pager;
    return bytes <= reserve.room && bytes <= reserve.measureRoom();
  }

  protected addRange(): boolean {
    const most = Math.min(this.pager.reserve.limit, this.#totalBytes, MAX_UNITS * UNIT);
    const range = VirtualRange.reserve(this.pager, roundDown(most, this.pager.granularity));
    if (range !== undefined) this.addRegion(range);
    return range !== undefined;
  }

  /** A request's pages end where it does, so that freeing it leaves them whole. A small request gets a page to share. */
  protected commit(range: VirtualRange, start: number, bytes: number, most: number, units: number): number {
    const { reserve, granularity } = this.pager;
    const mostPageBytes = this.#mostPageBytes(units);
    const leastBytes = Math.min(SMALL_PAGE, mostPageBytes, this.slackBytes(units));
    const room = Math.min(most, roundDown(reserve.ceiling - reserve.bytes, granularity));
    const added = Math.min(roundUp(Math.max(bytes, leastBytes), granularity), room);
    if (added < bytes) return 0;
    const pageBytes = roundUp(added / Math.ceil(added / mostPageBytes), granularity);
    return range.commit(start, start + added, pageBytes) ? added : 0;
  }

  #mostPageBytes(units: number): number {
    const { reserve, granularity } = this.pager;
    const peak = Math.max(this.#usage.highWaterBytes(units), reserve.bytes);
    const wanted = Math.max(Math.min(SMALL_PAGE, peak / SMALL_PAGES_IN_PEAK), peak / PAGES_IN_PEAK);
    // What a part of a page strands matters less while no limit is in sight.
    const roomy = reserve.limit === Infinity && reserve.bytes < reserve.ceiling / 2;
    const share = (roomy ? 2 : 1) * reserve.ceiling / PAGES_IN_CEILING;
    // The largest pages are a power of two, as many of the buffers are that may later be split from them.
    const largest = granularity * 2 ** Math.floor(Math.log2(share / granularity));
    return Math.max(granularity, roundDown(Math.min(wanted, largest), granularity));
  }

  /** A capture's temporary stays aliased, since the graph uses those addresses on every run. */
  protected aliasFreed(mapping: AliasMapping, { user }: FreeLists): boolean {
    if (user !== "graph") this.aliases.release(mapping, user === undefined ? [] : [user.now()]);
    return user !== "graph";
  }

  /** If the driver has refused addresses, or memory for its page tables, it may help that cached mappings take both. */
  makeWay(): boolean {
    return this.pager.reserve.refusal !== undefined && this.aliases.evictUnused();
  }

  /** The shortest runs go first, since the long ones serve the most requests. */
  trim(keep: number): void {
    const { reserve, granularity, releases } = this.pager;
    // While the pool sleeps, its pages count for nothing.
    let excess = keep === 0 ? Infinity : reserve.bytes - keep;
    if (keep === 0) this.aliases.evictUnused();
    for (const run of freePagesIn([this.#idle], granularity).reverse()) {
      if (excess <= 0) break;
      const start = run.range.boundaryBefore(Math.max(run.start, run.end - excess));
      coalesce(this.vacant, splitOffAt(run.block, unitsIn(start - addressOf(run.block)), unitsIn(run.end - start)));
      run.range.decommit(start, run.end, []);
      excess -= run.end - start;
    }
    for (const region of this.regions) {
      if (!fillsRegion(region.first) || listOf(region.first) !== this.vacant) continue;
      remove(this.vacant, region.first);
      this.regions.delete(region);
      region.discard();
      region.range.release([]);
    }
    releases.poll();
  }

  spareBlocks(lists: readonly FreeLists[]): Block[] {
    return holesIn(lists, this.pager.granularity).map((hole) => hole.block);
  }

  spareBytes({ region, offset, units }: FreeRun): number {
    if (!(region instanceof PagedRegion)) return 0;
    const start = region.base + offset * UNIT;
    return lengthOf(pagesIn({ range: region.range, start, end: start + units * UNIT }));
  }

  close(): void {
    this.discard();
  }
}
