import type { Fence } from "../device/timeline.ts";
import { roundUp } from "../util/size.ts";
import { Mapping, type Pager, type PageSource, type Slot } from "./mapping.ts";
import type { Span } from "./reserve.ts";

/** By default a page is at most this share of what lies before it, which bounds what shrinking can leave mapped. */
const SHARE_OF_OFFSET = 1 / 64;

/**
 * Addresses whose pages are committed and decommitted, as with `VirtualAlloc`. It is the home of those pages, and is
 * under `expandable`'s heap, graph memory, and each resizable or shared buffer.
 */
export class VirtualRange extends Mapping {
  committedBytes = 0;
  /** Only for shared memory, which is one page so that one descriptor passes it on. */
  #source: PageSource | undefined;

  /** Undefined if the driver has no addresses. */
  static reserve(pager: Pager, bytes: number, source?: PageSource): VirtualRange | undefined {
    const size = roundUp(Math.max(bytes, 1), pager.granularity);
    const base = pager.reserveAddresses(size);
    if (base === undefined) return undefined;
    const range = new VirtualRange(pager, base, size);
    range.#source = source;
    return range;
  }

  /** The stretches between two addresses that have no pages, rounded outwards. */
  #gaps(start: number, end: number): Span[] {
    const gaps: Span[] = [];
    const last = this.boundaryAfter(end);
    let address = this.boundaryBefore(start);
    for (const slot of this.slots(address, last)) {
      if (slot.address > address) gaps.push({ address, bytes: slot.address - address });
      address = slot.address + slot.page.bytes;
    }
    return address < last ? [...gaps, { address, bytes: last - address }] : gaps;
  }

  /** How many bytes of new pages `commit` would take. */
  missingBytes(start: number, end: number): number {
    return this.#gaps(start, end).reduce((sum, { bytes }) => sum + bytes, 0);
  }

  /**
   * Makes sure of pages between two addresses, those that were retiring included. Returns false, and changes nothing, if
   * the limit or the GPU has no room. A caller that gives `pageBytes` has looked at the GPU's room already, unless it asks for a `check`.
   */
  commit(start: number, end: number, pageBytes?: number, check?: "check"): boolean {
    const { pager, pager: { reserve } } = this;
    const gaps = this.#gaps(start, end);
    const missing = gaps.reduce((sum, { bytes }) => sum + bytes, 0);
    if (missing > 0 && !this.#source?.imported) {
      if (missing > reserve.room || ((check || pageBytes === undefined) && missing > pager.availableBytes())) {
        return false;
      }
    }
    if (!this.add(gaps.flatMap((gap) => this.#newSlots(gap, pageBytes)))) return false;
    this.committedBytes += missing;
    for (const { address, bytes } of gaps) reserve.onChange?.("segment_map", address, bytes);
    for (const slot of this.pager.retiring.size > 0 ? this.slots(start, this.boundaryAfter(end)) : []) {
      this.#revive(slot);
    }
    return true;
  }

  #newSlots(gap: Span, pageBytes: number | undefined): Slot[] {
    const source = this.#source;
    const slots: Slot[] = [];
    for (let done = 0; done < gap.bytes; done += slots.at(-1)!.page.bytes) {
      const address = gap.address + done;
      const left = gap.bytes - done;
      const bytes = source === undefined ? Math.min(left, pageBytes ?? this.#usualPageBytes(address, left)) : left;
      const page = { handle: undefined, bytes, source, aliases: new Set<Slot>() };
      slots.push({ mapping: this, address, page, owner: true, mapped: false });
    }
    return slots;
  }

  /** Mapping costs the same for any size, so it is the largest allowed that lies at a multiple of its size. */
  #usualPageBytes(address: number, mostBytes: number): number {
    const offset = address - this.base;
    let bytes = this.pager.granularity;
    while (2 * bytes <= Math.min(mostBytes, offset * SHARE_OF_OFFSET) && offset % (2 * bytes) === 0) bytes *= 2;
    return bytes;
  }

  #revive(slot: Slot): void {
    if (this.pager.retiring.delete(slot)) this.pager.retiringBytes -= slot.page.bytes;
  }

  /** Gives up the whole pages between two addresses, once some fences have passed: unmapping itself waits for none. */
  decommit(start: number, end: number, fences: readonly Fence[]): void {
    const slots = this.slots(this.boundaryAfter(start), this.boundaryBefore(end))
      .filter((slot) => !this.pager.retiring.has(slot));
    if (slots.length === 0) return;
    const release = this.pager.releases.add(fences, () => {
      this.#removeAll(slots.filter((slot) => this.pager.retiring.get(slot) === release));
    });
    for (const slot of slots) {
      this.pager.retiring.set(slot, release);
      this.pager.retiringBytes += slot.page.bytes;
    }
  }

  #removeAll(slots: readonly Slot[]): void {
    for (const { address, bytes } of spansOf(slots)) this.pager.reserve.onChange?.("segment_unmap", address, bytes);
    for (const slot of slots.toReversed()) {
      this.#revive(slot);
      this.remove(slot);
      this.committedBytes -= slot.page.bytes;
    }
  }

  /** The stretches that have pages. */
  committedSpans(): Span[] {
    return spansOf(this.allSlots());
  }

  /** Gives up its pages and its addresses, once some fences have passed. They must cover all work on it. */
  release(fences: readonly Fence[]): void {
    for (const { address, bytes } of this.committedSpans()) this.decommit(address, address + bytes, fences);
    this.pager.releases.add(fences, () => this.close());
  }

  override close(): void {
    this.#removeAll(this.allSlots());
    super.close();
  }
}

/** Joins the adjacent ones of some slots, which are in address order. */
function spansOf(slots: readonly Slot[]): Span[] {
  const spans: { address: number; bytes: number }[] = [];
  for (const { address, page: { bytes } } of slots) {
    const last = spans.at(-1);
    if (last !== undefined && last.address + last.bytes === address) last.bytes += bytes;
    else spans.push({ address, bytes });
  }
  return spans;
}
