// What a free does, when it is not the plain one of `Lane.put`.
import type { GpuGraph } from "../../device/graph.ts";
import type { Fence } from "../../device/timeline.ts";
import { type Block, NONE, paddingOf, unitsOf } from "../../heap/block.ts";
import type { Cache } from "../cache/cache.ts";
import type { Lane } from "../cache/lane.ts";
import { poolRegionOf } from "../cache/shelf.ts";
import type { Usage } from "../cache/usage.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { BufferUsers } from "../observe/observer.ts";
import type { Observers } from "../observe/observers.ts";
import type { Graphs } from "./graphs.ts";
import type { SideUse } from "./temporaries.ts";

export interface FreedUsers extends BufferUsers {
  /** The capture that allocated the buffer, while nothing outside that capture has used it. */
  readonly temporaryOf: GpuGraph | undefined;
  /** The other streams of that capture that have used it. May reach the driver. */
  sideUses(): SideUse[];
  /** Like `fences`, but none for a stream that is idle, since even there a new event takes a while to pass. */
  unfinishedFences(): Fence[];
}

/** A live buffer, as a free sees it. */
export interface Freeable {
  readonly lane: Lane;
  /** `NONE` for an empty buffer. */
  readonly block: Block;
  readonly bytes: number;
  /** Null if only its own stream has used it, and nothing else keeps it off the plain path. */
  readonly users: FreedUsers | null;
  /** Marks it as freed. Returns false if its memory can still be reached, and must never be reused. */
  end(): boolean;
}

export interface FreeParts {
  readonly usage: Usage;
  readonly cache: Cache;
  readonly arenas: Arenas;
  readonly graphs: Graphs;
  readonly observers: Observers;
  /** Tells `allocateAsync` that there may be room. */
  wakeWaiters(): void;
}

export function free(parts: FreeParts, buffer: Freeable): void {
  const { cache, arenas, observers } = parts;
  const { lane, block, users } = buffer;
  const temporary = users?.temporaryOf !== undefined && users.temporaryOf === lane.stream.graph;
  const inArena = block !== NONE && !poolRegionOf(block).reusable;

  // The driver calls come first, so that if one fails the buffer is still whole.
  if (cache.pending.backlogged) cache.pending.poll();
  const sideUses = temporary ? users.sideUses() : undefined;
  const fences = (inArena ? users?.unfinishedFences() : users?.fences()) ?? [];
  if (block !== NONE) observers.aboutToFree(block, users);

  if (end(parts, buffer)) giveBack(parts, { lane, block, users, fences, sideUses });
  parts.wakeWaiters();
  if (inArena && !temporary) arenas.collect({ closing: true });
  observers.report();
}

interface Freed extends Pick<Freeable, "lane" | "block" | "users"> {
  readonly fences: readonly Fence[];
  /** Only for a capture's temporary. */
  readonly sideUses: readonly SideUse[] | undefined;
}

function giveBack({ cache, graphs, observers }: FreeParts, { lane, block, users, fences, sideUses }: Freed): void {
  if (users === null) {
    // Its stream's later work runs after its earlier work, so that stream may have it again at once.
    observers.reusable(block);
    cache.activate(lane);
    lane.recent.put(block);
  } else if (sideUses !== undefined) {
    // The same holds inside a graph, but for that graph alone.
    observers.reusable(block);
    graphs.keepTemporary(lane, block, sideUses);
  } else {
    // No one gets it until any other streams have passed their fences, and any graphs are closed.
    cache.pending.add(block, lane, fences, users.graphs);
  }
}

/** Ends a buffer whose block is about to go with its capture. It makes no driver call. */
export function evict(parts: FreeParts, buffer: Freeable): void {
  const { block } = buffer;
  end(parts, buffer);
  parts.observers.reusable(block);
}

/** Stops counting a buffer. Returns false if it has no block, or that can still be reached or is withheld by `debug`. */
function end({ usage, observers }: FreeParts, buffer: Freeable): boolean {
  const { block } = buffer;
  const reusable = buffer.end();
  if (block === NONE) usage.remove(0, 0, true);
  else usage.remove(unitsOf(block), paddingOf(block), poolRegionOf(block).size === "small");
  return block !== NONE && reusable && !observers.freed(block);
}
