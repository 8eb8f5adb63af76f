import { checkInteger } from "../../util/check.ts";
import { type Block, MAX_UNITS, UNIT, unitsFor } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { type SizeClass, sizeClassOf } from "../cache/shelf.ts";
import type { Arena } from "../growth/pages/arena.ts";

/** A place in an arena, for a request that the cache cannot serve. */
export interface Placement {
  readonly arena: Arena;
  /** For a request that only adds to a block, the size that this will then have. */
  readonly wholeUnits?: number;
  /** How many of the arena's bytes must be mapped for it, as things stand now. */
  end(): number;
  /** Its block, once they are. */
  take(): Block;
}

/** What is asked of the allocator. */
export interface Request {
  readonly lane: Lane;
  readonly bytes: number;
  /** The size of its block, guards included. */
  readonly units: number;
  readonly size: SizeClass;
  readonly placement?: Placement;
  /** Rules out even the driver calls that wait for the GPU only now and then. */
  readonly neverBlocks?: boolean;
}

/** `guardBytes` go on each side of the buffer. */
export function makeRequest(lane: Lane, bytes: number, guardBytes: number): Request {
  checkInteger("The size in bytes", bytes);
  return { lane, bytes, units: bytes === 0 ? 0 : unitsFor(bytes + 2 * guardBytes), size: sizeClassOf(bytes) };
}

export function checkLargest({ bytes }: Request, guardBytes: number): void {
  checkInteger("The size of one buffer", bytes, 0, MAX_UNITS * UNIT - 2 * guardBytes);
}
