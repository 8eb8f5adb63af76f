// Whether a request can still be served, worked out without waiting for the GPU or giving anything up.
import type { Fence } from "../../device/timeline.ts";
import { type Block, offsetOf, UNIT, unitsOf } from "../../heap/block.ts";
import { largestBlocks } from "../../heap/free_list.ts";
import type { Cache } from "../cache/cache.ts";
import { poolRegionOf } from "../cache/shelf.ts";
import { type FreeRun, Survey } from "../cache/survey.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import { ArenaRegion, type Arenas } from "../growth/pages/arena.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Graphs } from "./graphs.ts";
import type { Request } from "./request.ts";

/** How many blocks of a list are looked at, which keeps a failure quick however many holes there are. */
const MOST_SURVEYED = 256;

export interface ProspectParts {
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly graphs: Graphs;
  /** The most that the GPU could ever hold. */
  readonly totalBytes: number;
}

export class Prospects {
  readonly #parts: ProspectParts;

  constructor(parts: ProspectParts) {
    this.#parts = parts;
  }

  /** The most that could ever be live. */
  get capacity(): number {
    return Math.min(this.#parts.reserve.limit, this.#parts.totalBytes);
  }

  /** Whether a pool with nothing else in it could serve a request. */
  possible({ units, placement }: Request): boolean {
    return (placement?.wholeUnits ?? units) * UNIT <= this.capacity;
  }

  /** The memory that a request takes: its block, or the pages that its arena lacks. */
  addedBytes({ units, placement }: Omit<Request, "lane">): number {
    return placement?.arena.missingBytes(placement.end()) ?? units * UNIT;
  }

  /** The least that the pool would have to hold: the request, live buffers, and what open graphs hold. */
  neededBytes(request: Request): number {
    return this.addedBytes(request) + this.#parts.usage.units * UNIT + this.#parts.graphs.heldBytes;
  }

  /** By how much that is more than the limit and the GPU allow. If it is not, the holes are too small for all of it. */
  shortfall(request: Request): number {
    const { reserve } = this.#parts;
    const excess = this.neededBytes(request) - reserve.bytes - reserve.measureRoom();
    return excess > 0 ? excess : this.addedBytes(request);
  }

  withinLimit(request: Request): boolean {
    return this.neededBytes(request) <= this.#parts.reserve.limit;
  }

  /** Whether the limit and the GPU would have room, if the pool wasted nothing. */
  withinReach(request: Request): boolean {
    const { reserve } = this.#parts;
    return this.withinLimit(request) && this.neededBytes(request) <= reserve.bytes + reserve.measureRoom();
  }

  /** Whether a request that has just failed might be served once queued work has finished. */
  waitingCouldHelp(request: Request): boolean {
    const { cache, growth, arenas, reserve } = this.#parts;
    const { size, units, placement } = request;
    if (!this.withinReach(request)) return false;
    const shelves = cache.shelves();
    const pending = cache.pending.blocksAwaitingStreams();
    const allIdle = pending.length === 0 && shelves.every((shelf) => shelf === cache.idle || shelf.empty);
    if (allIdle && growth.fences().length === 0 && arenas.shrinking.size === 0) return false;

    // Blocks that would merge are on different lists, so all such are found as long as only one list is cut short.
    const listed = (["small", "large"] as const).map((each) =>
      shelves.map((shelf) => largestBlocks(shelf[each], MOST_SURVEYED))
    );
    if (listed.some((lists) => lists.filter(({ length }) => length === MOST_SURVEYED).length > 1)) return true;
    const runs = new Survey(pending).runsAfterDissolving([
      ...listed.flat(2),
      ...pending,
      ...growth.spareBlocks(shelves),
    ]);
    const serves = ({ region, units: length }: FreeRun) =>
      length >= units && region.reusable && (region.size === "large" || size === "small");
    if (placement === undefined && runs.some(serves)) return true;
    return this.#spareBytes(runs) + arenas.spareBytes() + reserve.ceiling - reserve.bytes >= this.addedBytes(request);
  }

  /** What has to pass, besides the cache's own fences, for all that is free to be of use. */
  fences(): Fence[] {
    return [...this.#parts.growth.fences(), ...this.#parts.arenas.fences()];
  }

  /** What could be released from the idle shelf as it is. */
  idleSpareBytes(): number {
    const { cache, growth } = this.#parts;
    return this.#spareBytes(growth.spareBlocks([cache.idle]).map(runOf));
  }

  /** What could be released if these blocks were free too. It looks at every free block. */
  releasableBytes(freed: readonly Block[]): number {
    const { cache } = this.#parts;
    const unshelved = freed.concat(cache.unmergedBlocks());
    const free = cache.shelves().flatMap((shelf) => shelf.blocks()).concat(unshelved);
    return this.#spareBytes(new Survey(unshelved).runsAfterDissolving(free));
  }

  /** What would stay reserved if all queued work finished, and `withheld` were let go. */
  leastReserve(withheld: readonly Block[]): number {
    const { cache, reserve, arenas } = this.#parts;
    return reserve.bytes - arenas.spareBytes() -
      this.releasableBytes(withheld.concat(cache.pending.blocksAwaitingStreams()));
  }

  #spareBytes(runs: readonly FreeRun[]): number {
    const spare = (run: FreeRun) =>
      run.region instanceof ArenaRegion
        ? run.region.arena.bytes - run.region.arena.spareBytes
        : this.#parts.growth.spareBytes(run);
    return runs.reduce((bytes, run) => bytes + spare(run), 0);
  }
}

function runOf(block: Block): FreeRun {
  return { region: poolRegionOf(block), offset: offsetOf(block), units: unitsOf(block) };
}
