import type { Pager } from "../../backends/backend.ts";
import type { Handle } from "../../device/driver.ts";
import type { Fence } from "../../device/timeline.ts";
import { type Region, UNIT } from "../../heap/block.ts";
import type { Reserve } from "../supply.ts";

/** Physical memory. It serves at its `home`, and stays mapped at the slots that it has served at before. */
export class Page {
  readonly handle: Handle;
  readonly slots = new Set<Slot>();
  home: Slot | undefined = undefined;
  /** Scratch for a search: the search in which it was last seen to be free, and its slots in the current window. */
  freeIn = 0;
  count = 0;

  constructor(handle: Handle) {
    this.handle = handle;
  }
}

/** One page's worth of addresses. */
export interface Slot {
  readonly address: number;
  page: Page | undefined;
  /** Its page has left, but queued work may still come through this address, so it must not be unmapped. */
  busy: number;
}

/** Which page is mapped where. Each step is whole or, if the driver fails, not taken. */
export class PageTable {
  readonly pageUnits: number;
  readonly pages = new Set<Page>();
  /** Pages that are still held because destroying them failed. They are the first to be used again. */
  readonly orphans = new Set<Page>();
  mappings = 0;
  readonly #pager: Pager;
  readonly #reserve: Reserve;
  readonly #slots = new Map<Region, Slot[]>();
  #leaving: { fence: Fence; slots: Slot[] }[] = [];

  constructor(pager: Pager, pageBytes: number, reserve: Reserve) {
    this.pageUnits = pageBytes / UNIT;
    this.#pager = pager;
    this.#reserve = reserve;
  }

  /** A range's slots: all that were ever used, and at least `count`. */
  slots(range: Region, count = 0): Slot[] {
    let slots = this.#slots.get(range);
    if (slots === undefined) this.#slots.set(range, slots = []);
    while (slots.length < count) {
      slots.push({ address: range.base + slots.length * this.pageUnits * UNIT, page: undefined, busy: 0 });
    }
    return slots;
  }

  /** How many of a range's slots there are up to the last that is mapped. */
  extent(range: Region): number {
    return this.slots(range).findLastIndex((slot) => slot.page !== undefined) + 1;
  }

  forget(range: Region): void {
    this.#slots.delete(range);
  }

  /** How many more pages the limit allows. */
  get room(): number {
    return Math.floor(this.#reserve.room / (this.pageUnits * UNIT)) + this.orphans.size;
  }

  /** A new page, or undefined if the limit or the GPU has no room. */
  create(): Page | undefined {
    for (const orphan of this.orphans) if (this.orphans.delete(orphan)) return orphan;
    const page = this.#reserve.acquire(this.pageUnits * UNIT, () => new Page(this.#pager.create()));
    if (page !== undefined) this.pages.add(page);
    return page;
  }

  /** Destroys pages that no work is using, and any that are left over from a failure. */
  destroy(pages: Iterable<Page>): void {
    for (const page of pages) this.orphans.add(page);
    for (const page of this.orphans) {
      for (const slot of page.slots) this.unmap(slot);
      this.#reserve.release(this.pageUnits * UNIT, () => this.#pager.destroy(page.handle));
      this.pages.delete(page);
      this.orphans.delete(page);
    }
  }

  map(slot: Slot, page: Page): void {
    this.unmap(slot);
    this.#reserve.backendCalls++;
    this.#pager.map(slot.address, page.handle);
    slot.page = page;
    page.slots.add(slot);
    this.mappings++;
  }

  unmap(slot: Slot): void {
    if (slot.page === undefined) return;
    this.#reserve.backendCalls++;
    this.#pager.unmap(slot.address);
    slot.page.slots.delete(slot);
    slot.page = undefined;
    this.mappings--;
  }

  /** Keeps slots mapped until a fence has passed. */
  hold(slots: Slot[], fence: Fence): void {
    for (const slot of slots) slot.busy++;
    this.#leaving.push({ fence, slots });
  }

  get anyHeld(): boolean {
    return this.#leaving.length > 0;
  }

  /** Lets go of the slots whose fences have passed. */
  poll(): void {
    const stalled = new Set();
    const passed = this.#leaving.map(({ fence: { timeline, ticket } }) =>
      !stalled.has(timeline) && (timeline.over(ticket) || !stalled.add(timeline))
    );
    this.#leaving = this.#leaving.filter(({ slots }, i) => {
      if (passed[i]) { for (const slot of slots) slot.busy--; }
      return !passed[i];
    });
  }
}
