// What to evict, and what to fetch ahead.
//
// Layers are used in a cycle, where evicting the least recently used misses every time. So the victim is the buffer that
// will be needed last, as in Belady's algorithm. By itself that leaves one long run of layers on the host: the bus would
// idle through the others, and the GPU through those. So each buffer gives up only its share, and all layers are alike.
import type { SpillableStorage, SpillPage } from "./storage.ts";

/** A victim may be passed over for one that is needed up to this many times sooner. */
const LEEWAY = 4;
/** Fetching this share of a cycle ahead evens out the layers, and adds as much to the copies. */
const SHARE_AHEAD = 1 / 64;
/** It looks no further than this many uses. */
const MOST_AHEAD = 64;

export interface Ranked {
  readonly storage: SpillableStorage;
  readonly distance: number;
}

export interface Victim {
  readonly storage: SpillableStorage;
  readonly page: SpillPage;
}

export function distanceOf(storage: SpillableStorage, now: number, cycle: number): number {
  return storage.prefetched === undefined ? storage.forecast.distance(now, cycle) : 0;
}

/** The buffers that come next, and can arrive while another runs: at least the bytes of the largest. */
export function comingNext(all: ReadonlySet<SpillableStorage>, now: number): Ranked[] {
  const soon: Ranked[] = [];
  let largest = 0;
  let total = 0;
  for (const storage of all) {
    if (!storage.forecast.isDue(now, all.size)) continue;
    const distance = storage.forecast.distance(now, all.size);
    largest = Math.max(largest, storage.pageBytes);
    total += storage.pageBytes;
    if (storage.pins === 0 && distance <= MOST_AHEAD) soon.push({ storage, distance });
  }
  const next: Ranked[] = [];
  let bytes = Math.max(largest, SHARE_AHEAD * total);
  for (const each of soon.sort((a, b) => a.distance - b.distance)) {
    if (bytes <= 0) break;
    next.push(each);
    bytes -= each.storage.pageBytes;
  }
  return next;
}

/** The pages that may be evicted, in the order in which they should be. */
export class Victims {
  /** Farthest first. */
  readonly #ranked: Ranked[];
  readonly #share: number;
  #first = 0;

  /** `missingBytes` is how much will then be on the host in all. */
  constructor(candidates: Ranked[], missingBytes: number) {
    this.#ranked = candidates.sort((a, b) => a.distance === b.distance ? 0 : b.distance - a.distance);
    this.#share = missingBytes / candidates.reduce((sum, { storage }) => sum + storage.pageBytes, 0);
  }

  /** One whose frame has `bytes` if that is about as good, and best of all the very frame that is `mapped`. */
  next(bytes?: number, mapped?: unknown): Victim | undefined {
    const ranked = this.#ranked;
    while (this.#first < ranked.length && !residentPage(ranked[this.#first].storage)) this.#first++;
    const farthest = ranked.at(this.#first);
    if (farthest === undefined) return undefined;
    let best = { storage: farthest.storage, page: residentPage(farthest.storage)!, cost: Infinity };
    for (let at = this.#first; at < ranked.length; at++) {
      const { storage, distance } = ranked[at];
      // While a model is loaded all give their share, since the pages that go first go on taking turns.
      if (LEEWAY * distance < farthest.distance && storage.forecast.hasInterval) break;
      const page = residentPage(storage, bytes, mapped);
      if (page === undefined) continue;
      if (storage.forecast.irregular || distance === Infinity) return { storage, page };
      // Pinning a page takes twenty times as long as copying it, which matters more than an even share.
      const cost = (needsPinning(page) ? 2 : 0) + (this.#hasGivenShare(storage) ? 1 : 0);
      if (cost < best.cost) best = { storage, page, cost };
      if (cost === 0) break;
    }
    return best;
  }

  #hasGivenShare({ missingBytes, dither, pages, pageBytes }: SpillableStorage): boolean {
    return missingBytes + dither * pages[0].bytes >= this.#share * pageBytes;
  }
}

function needsPinning({ dirty, host }: SpillPage): boolean {
  return dirty && host === undefined;
}

/** The first pages go first, so that the same ones take turns and the pinned memory stays near the excess. */
function residentPage(storage: SpillableStorage, bytes?: number, mapped?: unknown): SpillPage | undefined {
  let best: SpillPage | undefined;
  if (storage.missingBytes === storage.pageBytes) return undefined;
  for (const page of storage.pages) {
    if (page.frame === undefined || page.bytes !== (bytes ?? page.bytes)) continue;
    if (page.frame.page === mapped && (page.host !== undefined || !page.dirty)) return page;
    best ??= page;
  }
  return best;
}
