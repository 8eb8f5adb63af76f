import { type Block, bytesOf, UNIT } from "../../../heap/block.ts";
import { largestBlocks } from "../../../heap/free_list.ts";
import { addressOf, regionOf } from "../../../heap/region.ts";
import { PoolRegion, type Shelf } from "../../cache/shelf.ts";
import type { Mapping } from "./mapping.ts";

/** The home of pages: each is mapped here when it is made, and stays in its place until it is destroyed. */
export class Range extends PoolRegion {
  readonly mapping: Mapping;

  constructor(mapping: Mapping) {
    super(mapping.base, mapping.bytes / UNIT);
    this.mapping = mapping;
    this.watched = false;
  }

  emptied(): void {}

  /** The whole pages between two addresses. It may be empty. */
  wholePages(start: number, end: number): Stretch {
    const first = this.mapping.boundaryAfter(start);
    return { range: this, start: first, end: Math.max(first, this.mapping.boundaryBefore(end)) };
  }
}

/** Addresses in a range. */
export interface Stretch {
  readonly range: Range;
  readonly start: number;
  readonly end: number;
}

/** A free block of a range, or a part of one. */
export interface Hole extends Stretch {
  readonly block: Block;
}

export function lengthOf({ start, end }: Stretch): number {
  return end - start;
}

export function totalLength(stretches: readonly Stretch[]): number {
  return stretches.reduce((bytes, stretch) => bytes + lengthOf(stretch), 0);
}

/** Up to `most` of each shelf's largest holes, of those that are about `leastBytes` or more. */
export function holesOn(shelves: readonly Shelf[], leastBytes: number, most = Infinity): Hole[] {
  const holes: Hole[] = [];
  for (const shelf of shelves) {
    for (const block of largestBlocks(shelf.large, most, leastBytes / UNIT)) {
      const range = regionOf(block);
      const start = addressOf(block);
      if (range instanceof Range) holes.push({ range, block, start, end: start + bytesOf(block) });
    }
  }
  return holes;
}

/** The wholly free pages on some shelves, the longest run first. */
export function freePagesOn(shelves: readonly Shelf[], granularity: number): Hole[] {
  return holesOn(shelves, granularity)
    .map(({ range, block, start, end }) => ({ ...range.wholePages(start, end), block }))
    .filter((pages) => lengthOf(pages) > 0)
    .sort((a, b) => lengthOf(b) - lengthOf(a));
}

/** Of runs from `freePagesOn`, just enough to make `bytes`. The long ones are left, since they serve the most requests. */
export function shortestRuns(freePages: readonly Hole[], bytes: number): Hole[] {
  const chosen: Hole[] = [];
  for (const run of freePages.toReversed()) {
    if (bytes <= 0) break;
    chosen.push({ ...run, start: run.range.mapping.boundaryBefore(Math.max(run.start, run.end - bytes)) });
    bytes -= lengthOf(chosen.at(-1)!);
  }
  return chosen;
}
