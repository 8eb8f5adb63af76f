// A resizable or a shared buffer is the one block of an arena of its own. The first changes size where it is.
import type { Fence } from "../../device/timeline.ts";
import { allocatedAt, type Block, paddingOf, stamp, UNIT, unitsFor, unitsOf } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { poolRegionOf } from "../cache/shelf.ts";
import type { Usage } from "../cache/usage.ts";
import { ArenaRegion, type Arenas } from "../growth/pages/arena.ts";
import type { PageSource } from "../growth/pages/mapping.ts";
import type { Observers } from "../observe/observers.ts";
import type { Allocator } from "./allocate.ts";
import type { Freeable } from "./free.ts";
import type { Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";

export interface Resizable extends Freeable {
  bytes: number;
  checkLive(): void;
}

export interface ResizeParts {
  readonly usage: Usage;
  readonly arenas: Arenas;
  readonly observers: Observers;
  readonly allocator: Allocator;
  readonly shortage: Shortage;
  /** On each side of a buffer. */
  readonly guardBytes: number;
  /** Its stream is never closed, so it stands in for a buffer's own that is. */
  defaultLane(): Lane;
  wakeWaiters(): void;
}

/** A block that is counted as live, in a new arena with addresses for `mostBytes`. */
export function allocateInArena(
  parts: Pick<ResizeParts, "arenas" | "allocator" | "shortage" | "guardBytes">,
  lane: Lane,
  bytes: number,
  mostBytes: number,
  source?: PageSource,
): Block {
  const { arenas, allocator, shortage, guardBytes } = parts, units = unitsFor(bytes + 2 * guardBytes);
  const request: Request = { lane, bytes, units, size: "large" };
  const arena = arenas.open(mostBytes + 2 * guardBytes, "buffer", source);
  if (arena === undefined) throw shortage.describe(request);
  const take = (): Block => {
    const { first } = new ArenaRegion(arena, units);
    arena.blocksInUse = () => [first];
    return first;
  };
  // Even an empty shared buffer needs a page to pass on.
  const end = () => Math.max(units * UNIT, source === undefined ? 0 : 1);
  try {
    return allocator.allocate({ ...request, placement: { arena, end, take } });
  } catch (error) {
    arena.close();
    arenas.collect();
    throw error;
  }
}

/** `handle` is what the program holds. */
export function resize(parts: ResizeParts, buffer: Resizable, handle: WeakKey, bytes: number): void {
  const { usage, arenas, observers, allocator, guardBytes } = parts, { block } = buffer;
  const own = buffer.lane.stream, lane = own.closed ? parts.defaultLane() : buffer.lane;
  const region = poolRegionOf(block) as ArenaRegion, { arena } = region;
  const units = unitsFor(bytes + 2 * guardBytes), padding = units * UNIT - bytes, shrinks = bytes < buffer.bytes;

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
