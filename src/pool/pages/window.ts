// Chooses the addresses for a request that no free block holds: those that need the least mapping.
import type { Block, Region } from "../../heap/block.ts";
import type { FreeList } from "../../heap/free_list.ts";
import type { PageTable, Slot } from "./page_table.ts";

/** A longest run of blocks that are free or vacant, with its ends in units. */
export interface Gap {
  readonly first: Block;
  readonly start: number;
  readonly end: number;
}

export interface Window {
  readonly gap: Gap;
  /** In units. */
  readonly offset: number;
  /** The slots that need a whole page. One shared with a live neighbour has its page already, and is left out. */
  readonly slots: Slot[];
}

export function findGaps(vacant: FreeList, usable: readonly FreeList[], most: number): Gap[] {
  const open = (block: Block | null): block is Block =>
    block !== null && (block.list === vacant || usable.includes(block.list!));
  const gaps: Gap[] = [], seen = new Set<Block>();
  for (const block of vacant.blocks(most)) {
    if (seen.has(block)) continue;
    let first = block, last = block;
    while (open(first.left)) seen.add(first = first.left);
    while (open(last.right)) seen.add(last = last.right);
    gaps.push({ first, start: first.offset, end: last.offset + last.units });
  }
  return gaps.sort((a, b) => a.first.address - b.first.address);
}

/** Sums what it would cost to fill a run of slots, as the run slides along. */
class Tally {
  cost = 0;
  readonly #search: number;
  readonly #remap: number;

  constructor(search: number, remap: number) {
    this.#search = search;
    this.#remap = remap;
  }

  change(slot: Slot, by: 1 | -1): void {
    const { page } = slot;
    // A free page that is mapped here costs nothing, but can only fill one slot of a window.
    const available = page?.freeIn === this.#search, fits = available && (by > 0 ? page.count++ : --page.count) === 0;
    if (fits) return;
    this.cost += by *
      (page === undefined ? 1 : available || slot.busy > 0 || page.home === slot ? BLOCKED : this.#remap);
  }
}

const BLOCKED = 2 ** 30;

/**
 * The cheapest window that needs no more than `supply` pages. Free pages have `freeIn` set to `search`. `remap` is the
 * cost of replacing an old mapping, where making a new one costs 1.
 */
export function chooseWindow(
  table: PageTable,
  gaps: readonly Gap[],
  request: { units: number; supply: number; search: number; remap: number },
): Window | undefined {
  const { units, supply } = request, size = table.pageUnits;
  let best: { gap: Gap; offset: number; from: number; to: number; range: Region } | undefined, least = BLOCKED;
  for (const gap of gaps) {
    if (gap.end - gap.start < units) continue;
    const range = gap.first.region, low = Math.ceil(gap.start / size), high = Math.floor(gap.end / size);
    const extent = table.extent(range) * size, tally = new Tally(request.search, request.remap);
    let from = low, to = low;
    const consider = (offset: number): void => {
      const first = Math.max(low, Math.floor(offset / size)), end = Math.min(high, Math.ceil((offset + units) / size));
      const slots = table.slots(range, end);
      while (to < end) tally.change(slots[to++], 1);
      while (from < first) tally.change(slots[from++], -1);
      // Away from a gap's ends, a buffer leaves part of a page that nothing else is likely to fill.
      const loose = offset !== gap.start && offset + units !== gap.end ? 0.5 : 0;
      if (to - from > supply || tally.cost + loose >= least) return;
      [best, least] = [{ gap, offset, from, to, range }, tally.cost + loose];
    };
    consider(gap.start);
    // Past the last mapping, one place is as good as another.
    const last = Math.min(gap.end - units, extent);
    for (let offset = low * size; offset <= last; offset += size) consider(offset);
    if (gap.end <= extent) consider(gap.end - units);
    while (from < to) tally.change(table.slots(range)[from++], -1);
  }
  return best && { gap: best.gap, offset: best.offset, slots: table.slots(best.range).slice(best.from, best.to) };
}
