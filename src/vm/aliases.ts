// An alias mapping puts pages from several places side by side, at second addresses. It owns none of them.
import { type Fence, unpassed } from "../device/timeline.ts";
import { Mapping, type Pager } from "./mapping.ts";
import type { VirtualRange } from "./virtual_range.ts";

/** The cached mappings cover at most this many times the reserve, and are at most this many. */
export const MOST_ALIASED = 128;
export const MOST_MAPPINGS = 512;

/** Addresses in a virtual range. */
export interface Stretch {
  readonly range: VirtualRange;
  readonly start: number;
  readonly end: number;
}

export function lengthOf({ start, end }: Stretch): number {
  return end - start;
}

export function totalLength(stretches: readonly Stretch[]): number {
  return stretches.reduce((bytes, stretch) => bytes + lengthOf(stretch), 0);
}

function areDisjoint(stretches: readonly Stretch[]): boolean {
  return stretches.toSorted((a, b) => a.start - b.start).every(({ start }, i, all) =>
    i === 0 || all[i - 1].end <= start
  );
}

/** A part of an alias mapping, and the free memory behind it, in order. */
export interface Window<Hole extends Stretch> {
  readonly mapping: AliasMapping;
  readonly address: number;
  readonly pieces: readonly Hole[];
}

export class AliasMapping extends Mapping {
  /** How many allocations are in it. */
  allocations = 0;
  /** The work that may still touch its addresses, from allocations that have been freed. */
  fences: readonly Fence[] = [];
  #stretches: readonly Stretch[] = [];

  /** Maps runs of whole pages. Undefined if the driver has no addresses or memory for that. */
  static open(pager: Pager, stretches: readonly Stretch[]): AliasMapping | undefined {
    const base = pager.reserveAddresses(totalLength(stretches));
    if (base === undefined) return undefined;
    const mapping = new AliasMapping(pager, base, totalLength(stretches));
    let end = base;
    const slots = stretches.flatMap(({ range, start, end }) => range.slots(start, end)).map(({ page }) => {
      end += page.bytes;
      return { mapping, address: end - page.bytes, page, owner: false, mapped: false };
    });
    try {
      if (mapping.add(slots)) mapping.#stretches = stretches;
    } finally {
      if (mapping.#stretches.length === 0) mapping.close();
    }
    pager.releases.settle();
    return mapping.#stretches.length === 0 ? undefined : mapping;
  }

  /** The first window of `bytes` that is all free. `holeAt` finds the free block, if any, around an address. */
  findWindow<Hole extends Stretch>(
    bytes: number,
    holeAt: (address: number) => Hole | undefined,
  ): Window<Hole> | undefined {
    let pieces: Hole[] = [];
    let missing = bytes;
    let address = 0;
    let stretchEnd = this.base;
    // A window inside one stretch would be a hole that fits, so each runs from the end of one stretch into the next.
    for (const { start, end } of this.#stretches) {
      stretchEnd += end - start;
      const head = pieces.length > 0 ? holeAt(start) : undefined;
      if (head !== undefined) {
        const length = Math.min(Math.min(head.end, end) - start, missing);
        pieces.push({ ...head, start, end: start + length });
        missing -= length;
        // A mapping that began and ended inside one page has that page twice, and a window must not.
        if (missing === 0) return areDisjoint(pieces) ? { mapping: this, address, pieces } : undefined;
        if (head.end >= end) continue;
      }
      const tail = holeAt(end - 1);
      const length = tail === undefined ? 0 : Math.min(end - Math.max(tail.start, start), bytes);
      pieces = tail === undefined ? [] : [{ ...tail, start: end - length, end }];
      missing = bytes - length;
      address = stretchEnd - length;
      if (missing === 0) return { mapping: this, address, pieces };
    }
    return undefined;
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

  /** The latest are tried first: a model's layers meet the same holes one after another. */
  find<Hole extends Stretch>(bytes: number, holeAt: (address: number) => Hole | undefined): Window<Hole> | undefined {
    for (const mapping of [...this.#cached].reverse()) {
      if (mapping.torn) this.#evict(mapping);
      // An allocation keeps its whole mapping, so a much smaller one would break the bound on addresses.
      if (mapping.torn || mapping.bytes < bytes || mapping.bytes > MOST_ALIASED * bytes) continue;
      const window = mapping.findWindow(bytes, holeAt);
      if (window !== undefined) return window;
    }
    return undefined;
  }

  /** A new mapping of some runs of whole pages. Undefined if queued work holds up too many, or the driver refuses. */
  open(stretches: readonly Stretch[]): AliasMapping | undefined {
    const mostBytes = MOST_ALIASED * this.#pager.reserve.bytes;
    const bytes = totalLength(stretches);
    while (!this.empty && (this.#cached.size >= MOST_MAPPINGS || this.#cachedBytes + bytes > mostBytes)) {
      this.#evict(this.#cached.values().next().value!);
    }
    this.#pager.releases.poll();
    const mapping = this.#retiringBytes > mostBytes ? undefined : AliasMapping.open(this.#pager, stretches);
    if (mapping === undefined) return undefined;
    this.#cached.add(mapping);
    this.mappingsOpened++;
    this.#cachedBytes += bytes;
    this.pagesMapped += mapping.allSlots().length;
    return mapping;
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
