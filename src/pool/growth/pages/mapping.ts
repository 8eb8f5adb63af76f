// A range of addresses with pages mapped behind it. This is the only code that creates, maps or destroys a page.
import type { PageBackend } from "../../../backends/backend.ts";
import type { Context } from "../../../device/context.ts";
import type { Handle } from "../../../device/driver.ts";
import { Rollbacks } from "../../../device/rollbacks.ts";
import type { Reserve } from "../reserve.ts";

/** Physical memory. It counts against the limit once, however often it is mapped. */
export interface Page {
  readonly handle: Handle;
  readonly bytes: number;
}

/** A page where it is mapped. */
export interface Slot {
  readonly address: number;
  readonly page: Page;
  /** Whether the page goes when this mapping of it does. Any other mapping of it must have gone before. */
  readonly owner: boolean;
}

/**
 * The driver's calls for one pool's pages. Whatever takes something back is queued first and run by `settle`, so that
 * if the driver fails, the step is still owed, and the pool's own state is whole.
 */
export class Pager {
  readonly granularity: number;
  /** Pages that are still counted, because destroying them is owed. */
  owedBytes = 0;
  readonly #backend: PageBackend;
  readonly #reserve: Reserve;
  readonly #owed: Rollbacks;

  constructor(backend: PageBackend, reserve: Reserve, context: Context) {
    this.granularity = backend.granularity;
    this.#backend = backend;
    this.#reserve = reserve;
    this.#owed = new Rollbacks(context);
  }

  /** Fresh addresses, or undefined if the driver has none. */
  reserveRange(bytes: number): number | undefined {
    this.settle();
    this.#reserve.backendCalls++;
    return this.#reserve.attempt({ what: "addresses", bytes }, () => this.#backend.reserveRange(bytes));
  }

  /** Maps pages one after another, all or none. A number stands for a new page of that many bytes. */
  mapAll(address: number, pages: readonly (Page | number)[]): Slot[] | undefined {
    const bytes = pages.reduce((sum: number, page) => sum + (typeof page === "number" ? page : page.bytes), 0);
    const slots: Slot[] = [], undo: (() => void)[] = [];
    this.settle();
    try {
      return this.#reserve.attempt({ what: "memory", bytes }, () => {
        for (const wanted of pages) {
          const owner = typeof wanted === "number", page = owner ? this.#create(wanted) : wanted;
          const slot = { address, page, owner };
          if (owner) undo.push(() => this.#oweDestroy(page));
          this.#reserve.backendCalls++;
          this.#backend.map(address, page.bytes, page.handle);
          undo.push(() => this.#oweUnmap(slot));
          this.#backend.grantAccess(address, page.bytes);
          slots.push(slot);
          address += page.bytes;
        }
        undo.length = 0;
        return slots;
      });
    } finally {
      for (const step of undo.reverse()) step();
      this.settle();
    }
  }

  #create(bytes: number): Page {
    this.#reserve.backendCalls++;
    const page = { handle: this.#backend.createPage(bytes), bytes };
    this.#reserve.add(bytes);
    return page;
  }

  oweUnmap(slot: Slot): void {
    this.#oweUnmap(slot);
    if (slot.owner) this.#oweDestroy(slot.page);
  }

  #oweUnmap({ address, page }: Slot): void {
    this.#owe(() => this.#backend.unmap(address, page.bytes));
  }

  #oweDestroy({ handle, bytes }: Page): void {
    this.owedBytes += bytes;
    this.#owe(() => {
      this.#backend.destroyPage(handle);
      this.owedBytes -= bytes;
      this.#reserve.bytes -= bytes;
    });
  }

  oweFreeRange(address: number, bytes: number): void {
    this.#owe(() => this.#backend.freeRange(address, bytes));
  }

  #owe(step: () => void): void {
    this.#owed.owe(() => {
      this.#reserve.backendCalls++;
      step();
    });
  }

  settle(): void {
    this.#owed.settle();
  }
}

/** Reserved addresses, and the pages that are mapped in them. */
export class Mapping {
  readonly base: number;
  readonly bytes: number;
  readonly #pager: Pager;
  /** One entry for each step of the granularity, so a larger page has several. */
  readonly #slots: (Slot | undefined)[] = [];

  private constructor(pager: Pager, base: number, bytes: number) {
    this.#pager = pager;
    this.base = base;
    this.bytes = bytes;
  }

  /** Undefined if the driver has no addresses. */
  static reserve(pager: Pager, bytes: number): Mapping | undefined {
    const base = pager.reserveRange(bytes);
    return base === undefined ? undefined : new Mapping(pager, base, bytes);
  }

  /** Maps pages from `address` on, as `Pager.mapAll` does. Returns false if the driver had no memory. */
  map(address: number, pages: readonly (Page | number)[]): boolean {
    const slots = this.#pager.mapAll(address, pages);
    for (const slot of slots ?? []) this.#enter(slot, slot);
    return slots !== undefined;
  }

  #enter({ address, page }: Slot, entry: Slot | undefined): void {
    const end = this.#index(address + page.bytes);
    while (this.#slots.length < end) this.#slots.push(undefined);
    this.#slots.fill(entry, this.#index(address), end);
  }

  #index(address: number): number {
    return Math.floor((address - this.base) / this.#pager.granularity);
  }

  /** The slots that lie between two page boundaries. */
  slots(start = this.base, end = this.base + this.bytes): Slot[] {
    const slots: Slot[] = [], last = Math.min(this.#index(end), this.#slots.length);
    for (let index = this.#index(start); index < last;) {
      const slot = this.#slots[index];
      if (slot !== undefined) slots.push(slot);
      index += slot === undefined ? 1 : slot.page.bytes / this.#pager.granularity;
    }
    return slots;
  }

  /** The first page boundary at or after an address that is mapped, or ends something mapped. */
  boundaryAfter(address: number): number {
    const slot = this.#slots[this.#index(address)];
    return slot === undefined || slot.address === address ? address : slot.address + slot.page.bytes;
  }

  /** The last at or before it. */
  boundaryBefore(address: number): number {
    return this.#slots[this.#index(address)]?.address ?? address;
  }

  /** No work may be using the slots. `Pager.settle` completes this. */
  unmap(slots: readonly Slot[]): void {
    for (const slot of slots) {
      this.#enter(slot, undefined);
      this.#pager.oweUnmap(slot);
    }
  }

  /** Unmaps everything and gives the addresses back. `Pager.settle` completes this. */
  close(): void {
    this.unmap(this.slots());
    this.#pager.oweFreeRange(this.base, this.bytes);
  }
}
