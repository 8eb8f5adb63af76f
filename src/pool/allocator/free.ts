// What a free does, when it is not the plain one of `Lane.put`.
import type { GpuGraph } from "../../device/graph.ts";
import type { Fence } from "../../device/timeline.ts";
import { type Block, NONE, paddingOf, unitsOf } from "../../heap/block.ts";
import type { Cache } from "../cache/cache.ts";
import type { Lane } from "../cache/lane.ts";
import { sizeClassOf } from "../cache/shelf.ts";
import type { Usage } from "../cache/usage.ts";
import type { BufferUsers } from "../observe/observer.ts";
import type { Observers } from "../observe/observers.ts";
import type { GraphMemory } from "./graph_memory.ts";

export interface FreedUsers extends BufferUsers {
  /** The capture that allocated the buffer, while only its own stream has used it. */
  readonly temporaryOf: GpuGraph | undefined;
}

/** A live buffer, as a free sees it. */
export interface Freeable {
  readonly lane: Lane;
  /** `NONE` for an empty buffer. */
  readonly block: Block;
  readonly bytes: number;
  /** Null if only its own stream has used it. */
  readonly users: FreedUsers | null;
  /** Marks it as freed. Returns false if its memory can still be reached, and must never be reused. */
  end(): boolean;
}

export interface FreeParts {
  readonly usage: Usage;
  readonly cache: Cache;
  readonly graphs: GraphMemory;
  readonly observers: Observers;
  /** Tells `allocateAsync` that there may be room. */
  wakeWaiters(): void;
}

export function free(parts: FreeParts, buffer: Freeable): void {
  const { usage, cache, observers } = parts, { lane, block, bytes, users } = buffer, units = unitsOf(block);
  const padding = block === NONE ? 0 : paddingOf(block);

  // The driver calls come first, so that if one fails the buffer is still whole.
  if (cache.pending.backlogged) cache.pending.poll();
  const fences = users?.fences() ?? [];
  if (block !== NONE) observers.aboutToFree(block, users);

  const reusable = buffer.end() && block !== NONE;
  usage.remove(units, padding, sizeClassOf(bytes) === "small");
  if (reusable && !observers.freed(block)) giveBack(parts, { lane, block, users }, fences);
  parts.wakeWaiters();
  observers.report();
}

function giveBack(
  { cache, graphs, observers }: FreeParts,
  { lane, block, users }: Pick<Freeable, "lane" | "block" | "users">,
  fences: readonly Fence[],
): void {
  if (users === null) {
    // Its stream's later work runs after its earlier work, so that stream may have it again at once.
    observers.reusable(block);
    cache.activate(lane);
    lane.recent.put(block);
  } else if (users.temporaryOf !== undefined && users.temporaryOf === lane.stream.graph) {
    // The same holds inside a graph, but for that graph alone.
    observers.reusable(block);
    graphs.keepTemporary(lane, block);
  } else {
    // No one gets it until the other streams have passed their fences, and the graphs are closed.
    cache.pending.add(block, lane, fences, users.graphs);
  }
}
