// Moves the end of a resizable buffer, and of its arena with it.
import type { Fence } from "../../device/timeline.ts";
import { allocatedAt, paddingOf, stamp, UNIT, unitsFor, unitsOf } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { poolRegionOf } from "../cache/shelf.ts";
import type { Usage } from "../cache/usage.ts";
import type { ArenaRegion } from "../growth/pages/arena.ts";
import type { Observers } from "../observe/observers.ts";
import type { DedicatedParts } from "./dedicated.ts";
import type { Freeable } from "./free.ts";

export interface Resizable extends Freeable {
  bytes: number;
  checkLive(): void;
}

export interface ResizeParts extends DedicatedParts {
  readonly usage: Usage;
  readonly observers: Observers;
  /** Its stream is never closed, so it stands in for a buffer's own that is. */
  defaultLane(): Lane;
  wakeWaiters(): void;
}

/** `handle` is what the program holds. */
export function resize(parts: ResizeParts, buffer: Resizable, handle: WeakKey, bytes: number): void {
  const { usage, arenas, observers, allocator, guardBytes } = parts;
  const { block } = buffer;
  const own = buffer.lane.stream;
  const lane = own.closed ? parts.defaultLane() : buffer.lane;
  const region = poolRegionOf(block) as ArenaRegion;
  const { arena } = region;
  const units = unitsFor(bytes + 2 * guardBytes);
  const padding = units * UNIT - bytes;
  const shrinks = bytes < buffer.bytes;

  // The driver calls come first, so that if one fails the buffer is as it was.
  observers.aboutToResize(block);
  let fences: Fence[] = [];
  if (shrinks) {
    // Should the buffer grow again, its own stream must not overtake the others in the tail.
    fences = buffer.users?.unfinishedFences() ?? [];
    if (!own.closed) { for (const fence of fences) own.follow(fence); }
  } else {
    // A handler that runs short of memory may free the buffer.
    const placement = { arena, wholeUnits: units, end: () => (buffer.checkLive(), units * UNIT), take: () => block };
    allocator.obtain({ lane, bytes: bytes - buffer.bytes, units: units - unitsOf(block), size: "large", placement });
  }

  usage.resize(units - unitsOf(block), padding - paddingOf(block));
  region.resize(units);
  stamp(block, allocatedAt(block), padding);
  buffer.bytes = bytes;
  if (shrinks) {
    arena.shrink(units * UNIT, own.timeline, fences);
    parts.wakeWaiters();
  }
  observers.resized({ block, stream: lane.stream, handle }, bytes);
  arenas.collect();
  observers.report();
}
