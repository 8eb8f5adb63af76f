// A resizable or a shared buffer is the one block of an arena of its own.
import { type Block, UNIT, unitsFor } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { ArenaRegion, type Arenas } from "../growth/pages/arena.ts";
import type { PageSource } from "../growth/pages/mapping.ts";
import type { Allocator } from "./allocate.ts";
import type { Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";

export interface DedicatedParts {
  readonly arenas: Arenas;
  readonly allocator: Allocator;
  readonly shortage: Shortage;
  /** On each side of a buffer. */
  readonly guardBytes: number;
}

/** A block that is counted as live, in a new arena with addresses for `mostBytes`. */
export function allocateInArena(
  parts: DedicatedParts,
  lane: Lane,
  bytes: number,
  mostBytes: number,
  source?: PageSource,
): Block {
  const { arenas, allocator, shortage, guardBytes } = parts;
  const units = unitsFor(bytes + 2 * guardBytes);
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
