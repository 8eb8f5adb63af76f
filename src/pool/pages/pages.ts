import { C } from "../../../ffi/constants.ts";
import { hasCode } from "../../../ffi/errors.ts";
import type { Fence } from "../../device/timeline.ts";
import { type Block, MAX_UNITS, Region, UNIT } from "../../heap/block.ts";
import { FreeList } from "../../heap/free_list.ts";
import { GiB, roundUp } from "../../size.ts";
import type { PoolCore } from "../core.ts";
import type { Lane } from "../lane.ts";
import type { Supply } from "../supply.ts";
import { type Page, PageTable, type Slot } from "./page_table.ts";
import { cutOut, vacate, wholeSlots } from "./reshape.ts";
import { chooseWindow, findGaps, type Window } from "./window.ts";

/** How many vacant blocks ordinary growth considers. Under pressure it considers all. */
const SCAN = 64;
/** Old mappings are kept until there are this many for each page; from then on they are replaced. */
const MOST_MAPPINGS = 4;

/** While the peak is rising, this many misses move pages rather than take the reserve past SLACK times the peak. */
const PATIENCE = 32;
const SLACK = 1.05;

/** Permission to move a lane's free pages, once `allowance` bytes of new ones are spent. */
interface Mover {
  readonly lane: Lane;
  readonly allowance: number;
}

function largeLists(lane: Lane): FreeList[] {
  return lane.shelves.map((shelf) => shelf.large);
}

/**
 * A supply of pages mapped into large address ranges. It grows by mapping new pages beside free blocks. When it cannot,
 * it maps wholly free pages from elsewhere, and leaves their old mappings in place in case they are wanted there again.
 */
export class Pages implements Supply {
  readonly vacant = new FreeList();
  pageMoves = 0;
  readonly table: PageTable;
  readonly #core: PoolCore;
  readonly #rangeUnits: number;
  #peak = { bytes: 0, at: 0, patience: 0 };
  #searches = 0;
  #initialBytes = 0;
  /** Whether the GPU has refused a page, so that growth is better not tried before looking for free ones. */
  #full = false;

  constructor(core: PoolCore, deviceBytes: number) {
    const { backend, reserve } = core, size = backend.granularity / UNIT;
    this.#core = core;
    this.table = new PageTable(backend.pager!, backend.granularity, reserve);
    const wanted = Math.max(GiB, Math.min(MOST_MAPPINGS * 2 * reserve.limit, 2 * deviceBytes)) / UNIT;
    this.#rangeUnits = Math.floor(Math.min(wanted, MAX_UNITS) / size) * size;
  }

  preallocate(units: number): boolean {
    const { heap, cache: { idle } } = this.#core;
    for (let left = units; left > 0; left -= this.#rangeUnits) {
      const block = this.#serve(Math.min(left, this.#rangeUnits), [idle.large]);
      if (block === null) return false;
      heap.put(idle.large, block);
    }
    this.#initialBytes = this.#core.reserve.bytes;
    return true;
  }

  grow(lane: Lane, units: number): Block | null {
    const { usage, reserve } = this.#core, highWater = usage.highWaterBytes(units);
    if (highWater > this.#peak.bytes) this.#peak = { bytes: highWater, at: usage.allocations, patience: PATIENCE };
    // A page that lies across two unmerged blocks would be whole in neither.
    this.#core.cache.merge(lane, "large", Infinity);
    const allowance = Math.max(0, highWater * SLACK - reserve.bytes);
    // A hole that the program has outgrown would be waste for good. One that it still uses is grown again, later.
    const rising = this.#peak.patience > 0 && usage.allocations < 2 * this.#peak.at;
    if (rising && units * UNIT > allowance && allowance < reserve.room) {
      this.#peak.patience--;
      return this.#serve(units, largeLists(lane), { lane, allowance });
    }
    return this.#full ? null : this.#serve(units, largeLists(lane));
  }

  squeeze(lane: Lane, units: number): Block | null {
    return this.#serve(units, largeLists(lane), { lane, allowance: Infinity });
  }

  /** The wholly free pages in some blocks. */
  #pagesIn(blocks: readonly Block[]): Page[] {
    const table = this.table;
    return blocks.flatMap((block) => table.slots(block.region).slice(...wholeSlots(block, table.pageUnits))).map((
      slot,
    ) => slot.page!);
  }

  /** Serves a request from `lists`' neighbourhood and new pages; with a `mover`, from its free pages anywhere too. */
  #serve(units: number, lists: readonly FreeList[], mover?: Mover): Block | null {
    const table = this.table, search = ++this.#searches;
    const gaps = findGaps(this.vacant, lists, mover ? Infinity : SCAN);
    const blocks = mover
      ? lists.flatMap((list) => list.blocks())
      : gaps.flatMap((gap) => freeBlocksOf(gap, this.vacant));
    const free = this.#pagesIn(blocks.reverse()),
      room = table.room;
    for (const page of free) page.freeIn = search;
    table.poll();
    const crowded = table.mappings > MOST_MAPPINGS * table.pages.size;
    const request = { units, supply: free.length + room, search, remap: crowded ? 0.9 : 2 };
    let window = chooseWindow(table, gaps, request);
    if (window === undefined) {
      if (request.supply * table.pageUnits < units || (crowded && table.anyHeld)) return null;
      const range = this.#addRange(units);
      window = chooseWindow(table, [{ first: range.first, start: 0, end: range.units }], request)!;
    }
    // Work that is queued by now may still use the addresses that moving pages leave.
    const fence = mover?.lane.stream.timeline.fence();
    return this.#map(window.slots, search, free, mover) ? this.#occupy(window, units, lists, fence) : null;
  }

  #addRange(units: number): Region {
    const { heap, backend, reserve } = this.#core;
    const length = Math.min(MAX_UNITS, Math.max(this.#rangeUnits, roundUp(units, this.table.pageUnits)));
    reserve.backendCalls++;
    const range = new Region(backend.acquire(length * UNIT), length);
    heap.put(this.vacant, heap.addRegion(range));
    return range;
  }

  /**
   * Maps a page into each slot of the window that lacks a free one. The heap does not notice, so failing is harmless.
   */
  #map(slots: Slot[], search: number, free: Page[], mover?: Mover): boolean {
    const table = this.table;
    const ready = (slot: Slot) => slot.page?.freeIn === search && (mover !== undefined || slot.page.home === slot);
    const kept = new Set(slots.filter(ready).map((slot) => slot.page)), needy = slots.filter((slot) => !ready(slot));
    const donors = mover === undefined ? [] : free.filter((page) => !kept.has(page)),
      short = needy.length - donors.length;
    if (short > table.room || needy.some((slot) => slot.page !== undefined && slot.busy > 0)) return false;
    const allowed = Math.floor((mover?.allowance ?? Infinity) / (table.pageUnits * UNIT));
    const wanted = Math.min(needy.length, Math.max(allowed, short));
    const fresh: Page[] = [];
    let mapped = false;
    try {
      for (let page; fresh.length < wanted && (page = table.create()) !== undefined;) fresh.push(page);
      if (wanted > 0) this.#full = fresh.length < wanted && table.room > 0;
      if (fresh.length < short) return false;
      needy.forEach((slot, i) => table.map(slot, i < fresh.length ? fresh[i] : donors[i - fresh.length]));
      this.pageMoves += needy.length - fresh.length;
      return mapped = true;
    } catch (error) {
      // A full GPU can also lack room for its page tables.
      if (hasCode(error, C.cudaErrorMemoryAllocation)) return false;
      throw error;
    } finally {
      if (!mapped) this.#discard(fresh);
    }
  }

  /** Makes the window its pages' home, and takes the request from it. No driver call can fail here. */
  #occupy({ gap, offset, slots }: Window, units: number, lists: readonly FreeList[], fence?: Fence): Block {
    const { heap } = this.#core, size = this.table.pageUnits;
    const arriving = slots.filter((slot) => slot.page!.home !== slot),
      left = arriving.flatMap((slot) => slot.page!.home ?? []);
    this.#record("segment_unmap", left);
    this.#record("segment_map", arriving);
    for (const slot of arriving) slot.page!.home = slot;
    const start = Math.max(gap.start, Math.floor(offset / size) * size);
    const before = cutOut(heap, gap.first, start, Math.min(gap.end, roundUp(offset + units, size)));
    if (left.length > 0) {
      this.table.hold(left, fence!);
      this.#vacateLeft(lists);
    }
    const block = offset > start ? heap.split(before, offset - start) : before;
    if (block !== before) heap.put(lists[0], before);
    if (block.units > units) heap.put(lists[0], heap.split(block, units));
    return block;
  }

  /** Puts slots that gain or lose their pages in the history, adjoining ones as one event. */
  #record(action: "segment_map" | "segment_unmap", slots: readonly Slot[]): void {
    const { recorder } = this.#core, size = this.table.pageUnits * UNIT;
    if (recorder.history === undefined) return;
    const addresses = slots.map((slot) => slot.address).sort((a, b) => a - b);
    for (let from = 0, to = 1; from < addresses.length; to++) {
      if (addresses[to] === addresses[to - 1] + size) continue;
      recorder.segment(action, addresses[from], (to - from) * size);
      from = to;
    }
  }

  #discard(pages: readonly Page[]): void {
    this.#core.context.ignoringFault(() => this.table.destroy(pages));
  }

  /** Makes the free blocks let go of the slots whose pages serve elsewhere now, or nowhere. */
  #vacateLeft(lists: readonly FreeList[]): void {
    const table = this.table;
    for (const block of lists.flatMap((list) => list.blocks()).filter(({ units }) => units >= table.pageUnits)) {
      const slots = table.slots(block.region);
      vacate(this.#core.heap, this.vacant, block, table.pageUnits, (i) => slots[i].page?.home !== slots[i]);
    }
  }

  releaseIdle(keepInitial: boolean): void {
    const { reserve, cache: { idle } } = this.#core, table = this.table;
    const pages = this.#pagesIn(idle.large.blocks());
    if (!keepInitial) this.#initialBytes = 0;
    pages.length = Math.min(pages.length, Math.max(0, reserve.bytes - this.#initialBytes) / (table.pageUnits * UNIT));
    this.#record("segment_unmap", pages.map((page) => page.home!));
    for (const page of pages) page.home = undefined;
    this.#vacateLeft([idle.large]);
    this.#full = false;
    table.destroy(pages);
    for (const { region, fillsRegion } of this.vacant.blocks()) {
      if (fillsRegion && table.extent(region) === 0) this.#removeRange(region);
    }
  }

  #removeRange(range: Region): void {
    const { heap, backend, context, reserve } = this.#core;
    reserve.release(0, () => context.ignoringFault(() => backend.release(range.base, range.units * UNIT)));
    heap.removeRegion(range);
    this.table.forget(range);
  }

  releasableBytes(range: Region, address: number, bytes: number): number {
    const size = this.table.pageUnits * UNIT, offset = address - range.base;
    return Math.max(0, Math.floor((offset + bytes) / size) - Math.ceil(offset / size)) * size;
  }

  close(): void {
    const { heap, reserve } = this.#core;
    this.#discard([...this.table.pages]);
    reserve.bytes = 0;
    for (const region of heap.regions) if (region.parent === null) this.#removeRange(region);
  }
}

function freeBlocksOf({ first, end }: Window["gap"], vacant: FreeList): Block[] {
  const blocks: Block[] = [];
  for (let block: Block | null = first; block !== null && block.offset < end; block = block.right) {
    if (block.list !== vacant) blocks.push(block);
  }
  return blocks;
}
