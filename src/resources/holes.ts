// The free blocks of a heap of pages, and the whole pages in them.
import { type Block, bytesOf, unitsIn } from "../heap/block.ts";
import { largestBlocks } from "../heap/free_list.ts";
import { addressOf, regionOf } from "../heap/region.ts";
import { partitionPoint } from "../util/search.ts";
import type { FreeMemory } from "../vm/aliases.ts";
import { lengthOf, pagesIn, type Stretch, totalLength, without } from "../vm/stretch.ts";
import type { VirtualRange } from "../vm/virtual_range.ts";
import { type FreeLists, PoolRegion } from "./free_lists.ts";

/** How many of a list's largest holes a search begins with. */
const FIRST_HOLES = 64;

/** A virtual range, tiled by blocks. Those that have no pages are in a list of their own. */
export class PagedRegion extends PoolRegion {
  readonly range: VirtualRange;

  constructor(range: VirtualRange) {
    super(range.base, unitsIn(range.bytes));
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
    for (const block of largestBlocks(lists.large, most, unitsIn(leastBytes))) {
      const region = regionOf(block);
      const start = addressOf(block);
      if (region instanceof PagedRegion) holes.push({ range: region.range, block, start, end: start + bytesOf(block) });
    }
  }
  return holes;
}

/** Runs of wholly free pages, the longest first. */
export function freePagesIn(among: readonly FreeLists[], granularity: number): Hole[] {
  const runs = holesIn(among, granularity).map((hole) => ({ ...hole, ...pagesIn(hole) })).filter((run) =>
    lengthOf(run) > 0
  );
  return runs.sort((a, b) => lengthOf(b) - lengthOf(a));
}

/** A snapshot of the largest holes of some free lists. It is stale once a block is taken or freed. */
export class Holes implements FreeMemory {
  /** In address order. */
  readonly #holes: Hole[];

  private constructor(holes: Hole[]) {
    this.#holes = holes.sort((a, b) => a.start - b.start);
  }

  /** As many as a request could need. If those are too little and it is `thorough`, it looks at ever more. */
  static survey(among: readonly FreeLists[], granularity: number, bytes: number, thorough = false): Holes {
    for (let most = FIRST_HOLES + Math.ceil(bytes / granularity);; most *= 8) {
      const holes = new Holes(holesIn(among, granularity, most));
      if (!thorough || holes.#holes.length < most || totalLength(holes.piecesFor(bytes)) >= bytes) return holes;
    }
  }

  at(address: number): Hole | undefined {
    const hole = this.#holes.at(partitionPoint(this.#holes, ({ end }) => end <= address));
    return hole !== undefined && hole.start <= address ? hole : undefined;
  }

  /**
   * Pieces that an alias mapping can join after those of `prefix`, to make `bytes` in all or as nearly as they can. Each
   * lies in one hole. They meet at page boundaries, so only a window's first may begin inside a page, and only its last
   * may end inside one.
   */
  piecesFor(bytes: number, prefix: readonly Stretch[] = []): Stretch[] {
    const holes = prefix.reduce<readonly Stretch[]>(without, this.#holes)
      .filter(({ range, start, end }) => range.boundaryAfter(start) <= end)
      .sort((a, b) => lengthOf(b) - lengthOf(a));
    if (holes.length === 0) return [];
    if (prefix.length > 0) return fill(holes, bytes - totalLength(prefix));
    const beginningWith = (head: Stretch) => [...upTo(bytes, head), ...fill(holes, bytes - lengthOf(head))];
    // If the largest hole's part of a page does not make it enough, the longest such part of any hole may.
    const pieces = beginningWith(headOf(holes[0]));
    return totalLength(pieces) === bytes ? pieces : beginningWith(longest(holes.map(headOf)));
  }
}

/** Whole pages from the largest holes, and then the start of a page. `holes` are largest first. */
function fill(holes: readonly Stretch[], bytes: number): Stretch[] {
  const pieces: Stretch[] = [];
  const rests = holes.map(fromBoundary);
  let missing = bytes;
  for (let i = 0; i < rests.length; i++) {
    if (lengthOf(rests[i]) >= missing) {
      // The end of the request takes the best fit, which leaves the large holes for the next.
      return [...pieces, ...upTo(missing, rests.findLast((rest) => lengthOf(rest) >= missing)!)];
    }
    const whole = pagesIn(rests[i]);
    if (lengthOf(whole) > 0) pieces.push(whole);
    missing -= lengthOf(whole);
    rests[i] = { range: whole.range, start: whole.end, end: rests[i].end };
  }
  return [...pieces, ...upTo(missing, longest(rests))];
}

function longest(stretches: readonly Stretch[]): Stretch {
  return stretches.reduce((a, b) => lengthOf(b) > lengthOf(a) ? b : a);
}

/** What lies before a hole's first page boundary. */
function headOf({ range, start }: Stretch): Stretch {
  return { range, start, end: range.boundaryAfter(start) };
}

function fromBoundary({ range, start, end }: Stretch): Stretch {
  return { range, start: range.boundaryAfter(start), end };
}

/** The first `bytes` of a stretch as one piece, or no piece if that would be empty. */
function upTo(bytes: number, { range, start, end }: Stretch): Stretch[] {
  return bytes > 0 && end > start ? [{ range, start, end: Math.min(end, start + bytes) }] : [];
}
