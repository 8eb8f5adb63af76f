// Addresses with pages mapped behind them. This is the only code that creates, maps or destroys a page.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import type { Driver, Handle } from "../device/driver.ts";
import { type Release, ReleaseQueue } from "../device/release_queue.ts";
import { partitionPoint } from "../util/search.ts";
import { roundDown } from "../util/size.ts";
import type { Reserve } from "./reserve.ts";

/** Where a page comes from that is shared with other processes. */
export interface PageSource {
  create(driver: Driver, bytes: number): Handle;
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
  /** Its other slots. Its memory returns only when the last mapping has gone, so they go when it does. */
  readonly aliases: Set<Slot>;
}

/** A page's place in a mapping. */
export interface Slot {
  readonly mapping: Mapping;
  readonly address: number;
  readonly page: Page;
  /** Whether the page comes and goes with this slot. */
  readonly owner: boolean;
  mapped: boolean;
}

/** The driver's calls for one pool's pages. None of them waits for queued work. */
export class Pager {
  readonly granularity: number;
  readonly reserve: Reserve;
  /** Whatever takes something back goes through here, so that the pool's state is whole even if the driver fails. */
  readonly releases: ReleaseQueue;
  readonly mappings = new Set<Mapping>();
  /** The pages that are decommitted once their work has finished. */
  readonly retiring = new Map<Slot, Release>();
  retiringBytes = 0;
  /** The bytes of its pages, and the most that there have been. */
  bytes = 0;
  peakBytes = 0;
  readonly #context: Context;

  /** `advice` is for a GPU that has no virtual memory. */
  constructor(context: Context, reserve: Reserve, advice: string) {
    if (!context.supports("pages")) {
      const message = `GPU ${context.ordinal} or its driver has no virtual memory management; ${advice}`;
      throw new CudaError(C.cudaErrorNotSupported, message);
    }
    this.granularity = context.call((driver) => driver.pageGranularity(context.ordinal));
    this.reserve = reserve;
    this.releases = new ReleaseQueue(context);
    this.#context = context;
  }

  #call<T>(action: (driver: Driver) => T): T {
    this.reserve.backendCalls++;
    return this.#context.call(action);
  }

  /** Fresh addresses, or undefined if the driver has none. */
  reserveAddresses(bytes: number): number | undefined {
    this.releases.settle();
    return this.reserve.attempt({ what: "addresses", bytes }, () => this.#call((driver) => driver.reserveRange(bytes)));
  }

  /** The most that the GPU could give now. */
  availableBytes(): number {
    return roundDown(this.#context.freeBytes(), this.granularity);
  }

  /** Maps slots, all or none. Returns false if the driver had no memory. */
  map(slots: readonly Slot[]): boolean {
    const bytes = slots.reduce((sum, { page }) => sum + page.bytes, 0);
    let done = false;
    this.releases.settle();
    try {
      this.reserve.attempt({ what: "memory", bytes }, () => {
        for (const { page, owner } of slots) if (owner) this.#create(page);
        for (const slot of slots) this.#map(slot);
        done = true;
      });
    } finally {
      if (!done) {
        for (const slot of slots) this.unmap(slot);
        this.releases.settle();
      }
    }
    return done;
  }

  #create(page: Page): void {
    const { bytes, source } = page;
    const { ordinal } = this.#context;
    page.handle = this.#call((driver) => source?.create(driver, bytes) ?? driver.createPage(ordinal, bytes));
    this.reserve.add(bytes);
    this.bytes += bytes;
    this.peakBytes = Math.max(this.peakBytes, this.bytes);
  }

  #map(slot: Slot): void {
    const { address, page } = slot;
    this.#call((driver) => {
      driver.mapPage(address, page.bytes, page.handle!);
      slot.mapped = true;
      driver.grantAccess(address, page.bytes, this.#context.ordinal, page.source?.readOnly);
    });
  }

  /** Undoes `map`, at the next `releases.settle()`. No work may be using the slot. */
  unmap(slot: Slot): void {
    const { address, page, page: { handle, bytes } } = slot;
    if (slot.mapped) this.releases.add([], () => this.#call((driver) => driver.unmapPage(address, bytes)));
    slot.mapped = false;
    if (!slot.owner || handle === undefined) return;
    page.handle = undefined;
    this.releases.add([], () => {
      this.#call((driver) => driver.releasePage(handle));
      this.reserve.bytes -= bytes;
      this.bytes -= bytes;
    });
  }

  freeAddresses(address: number, bytes: number): void {
    this.releases.add([], () => this.#call((driver) => driver.freeRange(address, bytes)));
  }

  /** Gives everything back. No work may be using it. */
  close(): void {
    this.releases.drain();
    for (const mapping of this.mappings) mapping.close();
    this.releases.settle();
  }
}

/** Reserved addresses, and the pages that are mapped in them. */
export class Mapping {
  readonly pager: Pager;
  readonly base: number;
  readonly bytes: number;
  /** Whether a page that it aliased has been destroyed. */
  torn = false;
  /** In address order. */
  readonly #slots: Slot[] = [];

  /** `base` is from `pager.reserveAddresses`. */
  constructor(pager: Pager, base: number, bytes: number) {
    this.pager = pager;
    this.base = base;
    this.bytes = bytes;
    pager.mappings.add(this);
  }

  /** Maps slots of its own, all or none. */
  protected add(slots: readonly Slot[]): boolean {
    if (!this.pager.map(slots)) return false;
    for (const slot of slots) {
      if (!slot.owner) slot.page.aliases.add(slot);
      this.#slots.splice(this.#indexAt(slot.address), 0, slot);
    }
    return true;
  }

  /** Unmaps a slot for good, at the next `releases.settle()`. No work may be using it. */
  protected remove(slot: Slot): void {
    const { aliases } = slot.page;
    for (const alias of slot.owner ? aliases : []) {
      alias.mapping.torn = true;
      alias.mapping.remove(alias);
    }
    aliases.delete(slot);
    this.#slots.splice(this.#indexAt(slot.address), 1);
    this.pager.unmap(slot);
  }

  /** Of the first slot that ends after an address. */
  #indexAt(address: number): number {
    return partitionPoint(this.#slots, (slot) => slot.address + slot.page.bytes <= address);
  }

  slotAt(address: number): Slot | undefined {
    const slot = this.#slots.at(this.#indexAt(address));
    return slot !== undefined && slot.address <= address ? slot : undefined;
  }

  allSlots(): Slot[] {
    return this.#slots.slice();
  }

  /** The slots that lie between two page boundaries. */
  slots(start: number, end: number): Slot[] {
    return this.#slots.slice(this.#indexAt(start), this.#indexAt(end));
  }

  /** The first page boundary at or after an address. Where there is no page, one of the least size is assumed. */
  boundaryAfter(address: number): number {
    const before = this.boundaryBefore(address);
    return before === address ? address : before + (this.slotAt(address)?.page.bytes ?? this.pager.granularity);
  }

  /** The last at or before it. */
  boundaryBefore(address: number): number {
    return this.slotAt(address)?.address ?? this.base + roundDown(address - this.base, this.pager.granularity);
  }

  /** Unmaps everything and gives the addresses back, at the next `releases.settle()`. No work may be using it. */
  close(): void {
    if (!this.pager.mappings.delete(this)) return;
    for (const slot of this.#slots.toReversed()) this.remove(slot);
    this.pager.freeAddresses(this.base, this.bytes);
  }
}
