// What follows a cache miss, from the cheapest remedy to the dearest. None of it blocks the host.
import { findAny } from "../heap/bulk.ts";
import type { Block } from "../heap/block.ts";
import type { Lane } from "./lane.ts";
import type { SizeClass } from "./shelf.ts";

/** How many blocks an ordinary miss looks at when it tidies up. Under pressure it looks at all. */
const TIDY = 64;

/** A taken block for a request, or null if only waiting on the host or freeing buffers could make room. */
export function place(lane: Lane, size: SizeClass, units: number): Block | null {
  if (lane.core.cache.shouldGather(lane)) lane.core.cache.gather(lane);
  if (size === "small") return placeSmall(lane, units);
  return lane.core.cache.take(lane, "large", units) || gatherOrGrow(lane, units) || underPressure(lane, units) ||
    lane.core.cache.borrow(lane, "large", units);
}

function placeSmall(lane: Lane, units: number): Block | null {
  const { cache, slabs } = lane.core;
  let block = cache.take(lane, "small", units);
  if (block !== null) return block;
  cache.gather(lane);
  cache.merge(lane, "small", TIDY);
  if ((block = cache.take(lane, "small", units)) !== null) return block;

  const slabUnits = slabs.unitsFor(units),
    open = (parent: Block | null) => parent && slabs.open(parent, units, lane.recent);
  return open(cache.take(lane, "large", slabUnits) || tidyOrGrow(lane, slabUnits)) ||
    cache.take(lane, "small", units, findAny) ||
    open(underPressure(lane, slabUnits) || (slabUnits > units ? underPressure(lane, units) : null)) ||
    cache.borrow(lane, "small", units) ||
    open(cache.borrow(lane, "large", slabUnits));
}

function gatherOrGrow(lane: Lane, units: number): Block | null {
  lane.core.cache.gather(lane);
  return tidyOrGrow(lane, units);
}

function tidy(lane: Lane, most: number): void {
  const { cache, slabs } = lane.core;
  cache.merge(lane, "small", most);
  for (const shelf of lane.shelves) slabs.dissolve(shelf, most);
  cache.merge(lane, "large", most);
}

function tidyOrGrow(lane: Lane, units: number): Block | null {
  tidy(lane, TIDY);
  return lane.core.cache.take(lane, "large", units) || lane.core.supply.grow(lane, units);
}

function underPressure(lane: Lane, units: number): Block | null {
  const { cache, supply } = lane.core;
  tidy(lane, Infinity);
  // Releasing comes before pinning a huge segment with a far smaller request.
  return cache.take(lane, "large", units) || supply.squeeze(lane, units) || cache.take(lane, "large", units, findAny);
}
