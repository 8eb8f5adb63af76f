// Giving memory back on request: `emptyCache` and `setLimit`.
import { formatSize } from "../../util/size.ts";
import type { Cache } from "../cache/cache.ts";
import type { Slabs } from "../cache/slabs.ts";
import type { Growth } from "../growth/growth.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import type { Prospects } from "./prospects.ts";

export interface TrimParts {
  readonly cache: Cache;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly observers: Observers;
  readonly prospects: Prospects;
}

/** Releases the memory that no work is using, until the reserve is down to `keep`. It waits for nothing. */
export function releaseFinished({ cache, slabs, growth, arenas }: TrimParts, keep: number): void {
  cache.gatherAll();
  arenas.collect({ patience: Infinity });
  slabs.dissolveEmpty();
  growth.releaseIdle(keep);
}

/** The same, but if that is not enough it waits for the pool's streams. */
export function trim(parts: TrimParts, keep: number): void {
  const { cache, reserve, growth, arenas, observers } = parts;
  if (keep > 0) {
    releaseFinished(parts, keep);
    if (reserve.bytes <= keep) return;
  }
  observers.letGo(true);
  for (const timeline of cache.timelines()) timeline.waitUntilOver(timeline.mark());
  cache.drain();
  for (const { timeline, ticket } of [...growth.fences(), ...arenas.fences()]) timeline.waitUntilOver(ticket);
  releaseFinished(parts, keep);
}

/** Brings the reserve down to a new limit. If it cannot, it throws before it has released anything. */
export function trimToLimit(parts: TrimParts, limit: number): void {
  const { reserve, arenas, observers, prospects } = parts;
  arenas.settle();
  const least = prospects.leastReserve(observers.withheld());
  if (least <= limit) trim(parts, limit);
  if (reserve.bytes <= limit) return;
  const floor = least > limit ? least : reserve.bytes;
  throw new RangeError(
    `Cannot lower the limit to ${formatSize(limit)} (${limit} bytes): live buffers and graphs keep ` +
      `${formatSize(floor)} (${floor} bytes) reserved`,
  );
}
