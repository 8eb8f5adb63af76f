import { checkInteger } from "../../check.ts";
import { MAX_UNITS, UNIT, unitsFor } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { type SizeClass, sizeClassOf } from "../cache/shelf.ts";

/** What is asked of the allocator. */
export interface Request {
  readonly lane: Lane;
  readonly bytes: number;
  /** The size of its block, guards included. */
  readonly units: number;
  readonly size: SizeClass;
}

/** `guardBytes` go on each side of the buffer. */
export function makeRequest(lane: Lane, bytes: number, guardBytes: number): Request {
  checkInteger("The size in bytes", bytes);
  return { lane, bytes, units: bytes === 0 ? 0 : unitsFor(bytes + 2 * guardBytes), size: sizeClassOf(bytes) };
}

export function checkLargest({ bytes }: Request, guardBytes: number): void {
  checkInteger("The size of one buffer", bytes, 0, MAX_UNITS * UNIT - 2 * guardBytes);
}
