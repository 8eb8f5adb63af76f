// A range of addresses with pages mapped behind it. This is the only code that creates, maps or destroys a page.
import type { PageBackend } from "../../../backends/backend.ts";
import type { Context } from "../../../device/context.ts";
import type { Handle } from "../../../device/driver.ts";
import { Rollbacks } from "../../../device/rollbacks.ts";
import type { Reserve } from "../reserve.ts";

/** Where a page comes from that is shared with other processes, in place of the backend. */
export interface PageSource {
  create(bytes: number): Handle;
  /** Whether its memory is there already, and needs no room. */
  readonly imported?: boolean;
  readonly readOnly?: boolean;
}

/** Physical memory. It counts against the limit once, however often it is mapped. */
export interface Page {
  /** Undefined while it has no memory, as when its pool sleeps. */
  handle: Handle | undefined;
  readonly bytes: number;
  readonly source?: PageSource;
}

/** A page's place in a mapping. */
export interface Slot {
  readonly address: number;
  readonly page: Page;
  /** Whether the page comes and goes with this slot. Its other slots are mapped later, and unmapped sooner. */
  readonly owner: boolean;
  mapped: boolean;
}

/** The largest page of up to `most` bytes that lies at a multiple of its size, or else the smallest that there is. */
export function pageSize(offset: number, most: number, granularity: number): number {
  let size = granularity;
  while (2 * size <= most && offset % (2 * size) === 0) size *= 2;
  return size;
}

/**
 * The driver's calls for one pool's pages. Whatever takes something back is queued first and run by `settle`, so that
 * if the driver fails, the step is still owed, and the pool's own state is whole.
 */
export class Pager {
  readonly granularity: number;
  /** Pages that are still counted, because destroying them is owed. */
  owedBytes = 0;
  readonly mappings = new Set<Mapping>();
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

  /** The most that the GPU could give now. */
  availableBytes(): number {
    return this.#backend.availableBytes();
  }

  /** The slots of all its mappings. */
  slots(): Slot[] {
    return [...this.mappings].flatMap((mapping) => mapping.slots());
  }

  /** Maps slots, all or none. Returns false if the driver had no memory. */
  map(slots: readonly Slot[]): boolean {
    const bytes = slots.reduce((sum, { page }) => sum + page.bytes, 0);
    const owners = slots.filter(({ owner }) => owner);
    let done = false;
    this.settle();
    try {
      this.#reserve.attempt({ what: "memory", bytes }, () => {
        for (const { page } of owners) this.#create(page);
        for (const slot of slots) this.#map(slot);
        done = true;
      });
    } finally {
      if (!done) this.unmap(slots);
    }
    return done;
  }

  #create(page: Page): void {
    this.#reserve.backendCalls++;
    page.handle = page.source?.create(page.bytes) ?? this.#backend.createPage(page.bytes);
    this.#reserve.add(page.bytes);
  }

  #map(slot: Slot): void {
    const { address, page } = slot;
    this.#reserve.backendCalls++;
    this.#backend.map(address, page.bytes, page.handle!);
    slot.mapped = true;
    this.#backend.grantAccess(address, page.bytes, page.source?.readOnly);
  }

  /** Undoes `map`. No work may be using the slots. */
  unmap(slots: readonly Slot[]): void {
    for (const slot of slots) this.oweUnmap(slot);
    this.settle();
  }

  oweUnmap(slot: Slot): void {
    const { address, page, page: { handle, bytes } } = slot;
    if (slot.mapped) this.#owe(() => this.#backend.unmap(address, bytes));
    slot.mapped = false;
    if (!slot.owner || handle === undefined) return;
    page.handle = undefined;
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
    pager.mappings.add(this);
  }

  /** Undefined if the driver has no addresses. */
  static reserve(pager: Pager, bytes: number): Mapping | undefined {
    const base = pager.reserveRange(bytes);
    return base === undefined ? undefined : new Mapping(pager, base, bytes);
  }

  /** Maps pages one after another, all or none. A number stands for a new page of that many bytes. */
  map(address: number, pages: readonly (Page | number)[], source?: PageSource): boolean {
    const slots = pages.map((wanted): Slot => {
      const owner = typeof wanted === "number";
      const page = owner ? { handle: undefined, bytes: wanted, source } : wanted;
      address += page.bytes;
      return { address: address - page.bytes, page, owner, mapped: false };
    });
    if (!this.#pager.map(slots)) return false;
    for (const slot of slots) this.#enter(slot, slot);
    return true;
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
    const slots: Slot[] = [];
    const last = Math.min(this.#index(end), this.#slots.length);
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
    this.#pager.mappings.delete(this);
  }
}
