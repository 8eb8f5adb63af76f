// Whether a request can still be served, worked out without waiting for the GPU or giving anything up.
import { UNIT } from "../../heap/block.ts";
import { largestBlocks } from "../../heap/free_list.ts";
import type { Cache } from "../cache/cache.ts";
import { Survey } from "../cache/survey.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { GraphMemory } from "./graph_memory.ts";
import type { Request } from "./request.ts";

/** How many blocks of a list are looked at, which keeps a failure quick however many holes there are. */
const MOST_SURVEYED = 256;

export interface ProspectParts {
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly graphs: GraphMemory;
}

export class Prospects {
  readonly #parts: ProspectParts;

  constructor(parts: ProspectParts) {
    this.#parts = parts;
  }

  /** The least that the pool would have to hold: the request, live buffers, and what open graphs hold. */
  neededBytes({ units }: Request): number {
    return (this.#parts.usage.units + units) * UNIT + this.#parts.graphs.heldBytes;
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
    const { cache, growth, reserve } = this.#parts, { size, units } = request;
    if (!this.withinReach(request)) return false;
    const shelves = cache.shelves(), pending = cache.pending.blocksAwaitingStreams();
    const allIdle = pending.length === 0 && shelves.every((shelf) => shelf === cache.idle || shelf.empty);
    if (allIdle && growth.fences().length === 0) return false;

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
    if (runs.some((run) => run.units >= units && (run.region.size === "large" || size === "small"))) return true;
    return runs.reduce((bytes, run) => bytes + growth.spareBytes(run), reserve.ceiling - reserve.bytes) >= units * UNIT;
  }
}
