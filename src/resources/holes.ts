// The free blocks of a heap of pages, and the whole pages in them.
import { type Block, bytesOf, UNIT } from "../heap/block.ts";
import { largestBlocks } from "../heap/free_list.ts";
import { addressOf, regionOf } from "../heap/region.ts";
import { partitionPoint } from "../util/search.ts";
import { lengthOf, type Stretch, totalLength } from "../vm/aliases.ts";
import type { VirtualRange } from "../vm/virtual_range.ts";
import { type FreeLists, PoolRegion } from "./free_lists.ts";

/** How many of a list's largest holes a search begins with. */
const FIRST_HOLES = 64;

/** A virtual range, tiled by blocks. Those that have no pages are in a list of their own. */
export class PagedRegion extends PoolRegion {
  readonly range: VirtualRange;

  constructor(range: VirtualRange) {
    super(range.base, range.bytes / UNIT);
    this.range = range;
    this.watched = false;
  }

  emptied(): void {}
}

/** A free block of a paged region, or a part of one. */
export interface Hole extends Stretch {
  readonly block: Block;
}

/** Up to `most` of each list's largest holes, of those that are about `leastBytes` or more. */
export function holesIn(among: readonly FreeLists[], leastBytes: number, most = Infinity): Hole[] {
  const holes: Hole[] = [];
  for (const lists of among) {
    for (const block of largestBlocks(lists.large, most, leastBytes / UNIT)) {
      const region = regionOf(block);
      const start = addressOf(block);
      if (region instanceof PagedRegion) holes.push({ range: region.range, block, start, end: start + bytesOf(block) });
    }
  }
  return holes;
}

/** The whole pages in a stretch, which may be none. */
export function wholePages<T extends Stretch>(stretch: T): T {
  const start = stretch.range.boundaryAfter(stretch.start);
  return { ...stretch, start, end: Math.max(start, stretch.range.boundaryBefore(stretch.end)) };
}

/** Runs of wholly free pages, the longest first. */
export function freePagesIn(among: readonly FreeLists[], granularity: number): Hole[] {
  const runs = holesIn(among, granularity).map(wholePages).filter((run) => lengthOf(run) > 0);
  return runs.sort((a, b) => lengthOf(b) - lengthOf(a));
}

/**
 * Pieces of some holes that an alias mapping can join into `bytes`, or as nearly as they can. They meet at page
 * boundaries, so only the first may begin inside a page, and only the last may end inside one.
 */
function joinable(holes: Hole[], bytes: number): Hole[] {
  const pieces: Hole[] = [];
  const left = holes.filter(({ range, start, end }) => range.boundaryAfter(start) < end);
  let missing = bytes;
  left.sort((a, b) => lengthOf(a) - lengthOf(b));
  const fromBoundary = (hole: Hole) => ({ ...hole, start: hole.range.boundaryAfter(hole.start) });
  let longestTail: Hole | undefined;
  for (let hole = left.pop(); hole !== undefined; hole = left.pop()) {
    const piece = pieces.length === 0 ? hole : fromBoundary(hole);
    if (lengthOf(piece) >= missing) {
      // The end of the request takes the best fit, which leaves the large holes for the next.
      const last = left.values().map(fromBoundary).find((other) => lengthOf(other) >= missing) ?? piece;
      return [...pieces, { ...last, end: last.start + missing }];
    }
    const end = hole.range.boundaryBefore(hole.end);
    if (end > piece.start) pieces.push({ ...piece, end });
    else if (lengthOf(piece) > lengthOf(longestTail ?? { ...piece, end })) longestTail = piece;
    missing -= end - piece.start;
  }
  if (longestTail === undefined) return pieces;
  return [...pieces, { ...longestTail, end: Math.min(longestTail.end, longestTail.start + missing) }];
}

/** The same among the largest holes, as many as a request could need. If those are too little and it is `thorough`, it looks at ever more. */
export function piecesFor(among: readonly FreeLists[], granularity: number, bytes: number, thorough: boolean): Hole[] {
  for (let most = FIRST_HOLES + Math.ceil(bytes / granularity);; most *= 8) {
    const holes = holesIn(among, granularity, most);
    const pieces = joinable(holes, bytes);
    if (!thorough || holes.length < most || totalLength(pieces) >= bytes) return pieces;
  }
}

/** Returns a search, among the largest holes, for the one that an address is in. */
export function holeFinder(among: readonly FreeLists[], granularity: number): (address: number) => Hole | undefined {
  const holes = holesIn(among, granularity, FIRST_HOLES).sort((a, b) => a.start - b.start);
  return (address) => {
    const hole = holes.at(partitionPoint(holes, ({ end }) => end <= address));
    return hole !== undefined && hole.start <= address ? hole : undefined;
  };
}
