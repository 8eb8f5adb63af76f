// An alias mapping puts pages from several places side by side, at second addresses. It owns none of them.
import { type Fence, unpassed } from "../device/timeline.ts";
import { roundDown } from "../util/size.ts";
import { Mapping, type Pager, type Slot } from "./mapping.ts";
import { lengthOf, overlap, pagesAround, type Stretch, totalLength } from "./stretch.ts";

/** The cached mappings have addresses for at most this many times the reserve, and are at most this many. */
export const MOST_ALIASED = 128;
export const MOST_MAPPINGS = 512;
/** A mapping has addresses for this many times its first pages, so that later requests can add to it. */
const ROOM_TO_GROW = 4;

/** Where memory is free. */
export interface FreeMemory {
  /** The free block around an address, if there is one. */
  at(address: number): Stretch | undefined;
}

/** A part of an alias mapping, and the free memory behind it, in order. It may be shorter than a request, until extended. */
export interface Window {
  readonly mapping: AliasMapping;
  readonly address: number;
  readonly pieces: readonly Stretch[];
}

export class AliasMapping extends Mapping {
  /** How many allocations are in it. */
  allocations = 0;
  /** The work that may still touch its addresses, from allocations that have been freed. */
  fences: readonly Fence[] = [];
  /** Its pages fill this much of its addresses, from the start. */
  #mappedBytes = 0;
  readonly #stretches: Stretch[] = [];

  /** Maps runs of whole pages after those that it has. Returns how many: none if it lacks addresses, or the driver memory. */
  append(stretches: readonly Stretch[]): number {
    if (this.#mappedBytes + totalLength(stretches) > this.bytes) return 0;
    const slots: Slot[] = [];
    let end = this.#mappedBytes;
    for (const stretch of stretches) {
      for (const { page } of stretch.range.slots(stretch.start, stretch.end)) {
        slots.push({ mapping: this, address: this.base + end, page, owner: false, mapped: false });
        end += page.bytes;
      }
    }
    if (!this.add(slots)) return 0;
    this.#stretches.push(...stretches);
    this.#mappedBytes = end;
    return slots.length;
  }

  /** The first window of `bytes` that is all free; or else the shorter one, perhaps empty, that ends where its pages do. */
  findWindow(bytes: number, free: FreeMemory): Window {
    let pieces: Stretch[] = [];
    let found = 0;
    let address = this.base;
    // A window inside one stretch would be a hole that fits, so each runs from the end of one stretch into the next.
    for (const { range, start, end } of this.#stretches) {
      const head = found > 0 ? free.at(start) : undefined;
      if (head !== undefined) {
        let piece = { range, start, end: Math.min(head.end, end, start + bytes - found) };
        // A mapping may have a page twice, and a window must not, so it then begins later.
        while (pieces.some((earlier) => overlap(earlier, piece))) {
          found -= lengthOf(pieces.shift()!);
          piece = { range, start, end: Math.min(head.end, end, start + bytes - found) };
        }
        pieces.push(piece);
        found += lengthOf(piece);
        if (found === bytes) return { mapping: this, address: address + lengthOf(piece) - bytes, pieces };
      }
      address += end - start;
      if (head !== undefined && head.end >= end) continue;
      const tail = free.at(end - 1);
      found = tail === undefined ? 0 : Math.min(end - Math.max(tail.start, start), bytes);
      if (found > 0) pieces = [{ range, start: end - found, end }];
      if (found === bytes) break;
    }
    return { mapping: this, address: address - found, pieces: found > 0 ? pieces : [] };
  }
}

/** Keeps alias mappings after their allocations are freed, since a program is likely to meet the same holes again. */
export class AliasCache {
  /** How many pages have been mapped a second time. */
  pagesMapped = 0;
  mappingsOpened = 0;
  readonly #pager: Pager;
  /** The least recently used first. One that is evicted lives on until its allocations are freed and their work has finished. */
  readonly #cached = new Set<AliasMapping>();
  #cachedBytes = 0;
  #retiringBytes = 0;

  constructor(pager: Pager) {
    this.#pager = pager;
  }

  get empty(): boolean {
    return this.#cached.size === 0;
  }

  /**
   * A free window of `bytes`, or else the longest that could be extended to that. The latest mappings are tried first: a
   * model's layers meet the same holes one after another.
   */
  find(bytes: number, free: FreeMemory): Window | undefined {
    let longest: Window | undefined;
    let longestBytes = 0;
    for (const mapping of [...this.#cached].reverse()) {
      if (mapping.torn) this.#evict(mapping);
      // An allocation keeps its whole mapping, so a much smaller one would break the bound on addresses.
      if (mapping.torn || mapping.bytes < bytes || mapping.bytes > MOST_ALIASED * bytes) continue;
      const window = mapping.findWindow(bytes, free);
      const found = totalLength(window.pieces);
      if (found === bytes) return window;
      if (found <= longestBytes || window.address + bytes > mapping.base + mapping.bytes) continue;
      longest = window;
      longestBytes = found;
    }
    return longest;
  }

  /** Adds pieces to a window that reaches its mapping's end. Undefined if the mapping has no room, or the driver refuses. */
  extend({ mapping, address, pieces }: Window, more: readonly Stretch[]): Window | undefined {
    const pages = mapping.append(more.map(pagesAround));
    if (pages === 0) return undefined;
    this.pagesMapped += pages;
    return { mapping, address, pieces: pieces.concat(more) };
  }

  /** A window in a new mapping. Undefined if queued work holds up too many mappings, or the driver refuses. */
  open(pieces: readonly Stretch[]): Window | undefined {
    const pager = this.#pager;
    const mostBytes = MOST_ALIASED * pager.reserve.bytes;
    const pages = pieces.map(pagesAround);
    // With more addresses than this, `find` would pass it over for the very request that it is made for.
    const mostFound = roundDown(MOST_ALIASED * totalLength(pieces), pager.granularity);
    const bytes = Math.max(totalLength(pages), Math.min(ROOM_TO_GROW * totalLength(pages), mostFound));
    while (!this.empty && (this.#cached.size >= MOST_MAPPINGS || this.#cachedBytes + bytes > mostBytes)) {
      this.#evict(this.#cached.values().next().value!);
    }
    pager.releases.poll();
    const base = this.#retiringBytes > mostBytes ? undefined : pager.reserveAddresses(bytes);
    if (base === undefined) return undefined;
    const mapping = new AliasMapping(pager, base, bytes);
    let window: Window | undefined;
    try {
      window = this.extend({ mapping, address: base + pieces[0].start - pages[0].start, pieces: [] }, pieces);
    } finally {
      if (window === undefined) mapping.close();
    }
    pager.releases.settle();
    if (window === undefined) return undefined;
    this.#cached.add(mapping);
    this.mappingsOpened++;
    this.#cachedBytes += bytes;
    return window;
  }

  acquire(mapping: AliasMapping): void {
    mapping.allocations++;
    this.#cached.delete(mapping);
    this.#cached.add(mapping);
  }

  release(mapping: AliasMapping, fences: readonly Fence[]): void {
    mapping.allocations--;
    mapping.fences = unpassed(mapping.fences, fences);
    this.#retireIfUnused(mapping);
  }

  #evict(mapping: AliasMapping): void {
    this.#cached.delete(mapping);
    this.#cachedBytes -= mapping.bytes;
    this.#retireIfUnused(mapping);
  }

  #retireIfUnused(mapping: AliasMapping): void {
    if (mapping.allocations > 0 || this.#cached.has(mapping)) return;
    this.#retiringBytes += mapping.bytes;
    this.#pager.releases.add(mapping.fences, () => {
      this.#retiringBytes -= mapping.bytes;
      mapping.close();
    });
  }

  /** Evicts the mappings that have no allocation, and returns whether there were any. */
  evictUnused(): boolean {
    const unused = [...this.#cached].filter(({ allocations }) => allocations === 0);
    for (const mapping of unused) this.#evict(mapping);
    return unused.length > 0;
  }
}
