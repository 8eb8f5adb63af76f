import { type Block, fillsRegion, listOf, UNIT, unitsOf } from "../heap/block.ts";
import { remove } from "../heap/free_list.ts";
import { split } from "../heap/heap.ts";
import { addressOf } from "../heap/region.ts";
import type { Usage } from "../heap/usage.ts";
import { FreeLists, PoolRegion, poolRegionOf } from "../resources/free_lists.ts";
import type { SplitBudget } from "../resources/split_budget.ts";
import { MiB } from "../util/size.ts";

export const SLAB_BYTES = 2 * MiB;
/** Under a small limit, a slab takes no more than this share of it. */
const MOST_OF_LIMIT = 1 / 64;

/** A large block that is split up for small requests, so that those stay together and any memory can serve them. */
class Slab extends PoolRegion {
  override readonly size = "small";
  override readonly parents: readonly [Block];
  readonly #onEmptied: (slab: Slab, lists: FreeLists) => void;

  constructor(parent: Block, onEmptied: (slab: Slab, lists: FreeLists) => void) {
    super(addressOf(parent), unitsOf(parent));
    this.parents = [parent];
    this.#onEmptied = onEmptied;
    poolRegionOf(parent).children.set(parent, this);
  }

  emptied(lists: FreeLists): void {
    this.#onEmptied(this, lists);
  }
}

/** A pool's slabs. */
export class Slabs {
  bytes = 0;
  readonly all = new Set<Slab>();
  /** Those that have been empty since the last `dissolveEmpty`. */
  readonly #emptied = new Set<Slab>();
  readonly #usage: Usage;
  readonly #budget: SplitBudget;

  constructor(usage: Usage, budget: SplitBudget) {
    this.#usage = usage;
    this.#budget = budget;
  }

  /** The size of a new slab: a whole number of its first request, since programs repeat their sizes. */
  unitsFor(request: number, limit: number): number {
    const most = Math.floor(Math.min(SLAB_BYTES, limit * MOST_OF_LIMIT) / UNIT);
    const units = request * Math.max(1, Math.floor(most / request));
    return this.#budget.allowsSlab(units * UNIT, request) ? units : request;
  }

  /** Makes a taken large block a slab, takes the request from it, and frees the rest. */
  open(parent: Block, request: number, lists: FreeLists): Block {
    const slab = new Slab(parent, this.#onEmptied);
    this.all.add(slab);
    this.bytes += slab.bytes;
    if (slab.units === request) this.#budget.seal(slab);
    else {
      this.#budget.open(slab, 0);
      lists.putIn(lists.small, split(slab.first, request));
    }
    return slab.first;
  }

  readonly #onEmptied = (slab: Slab, lists: FreeLists): void => {
    if (this.#budget.overspent || (this.#usage.tight && slab.sealed)) return this.#dissolve(slab, lists);
    this.#emptied.add(slab);
    slab.watched = false;
  };

  /** Turns the empty slabs back into large blocks, in the lists where they are. Returns whether there were any. */
  dissolveEmpty(): boolean {
    const before = this.all.size;
    for (const slab of this.#emptied) {
      const lists = FreeLists.holding(slab.first);
      if (lists !== undefined && fillsRegion(slab.first)) this.#dissolve(slab, lists);
      else slab.watched = true;
    }
    this.#emptied.clear();
    return this.all.size < before;
  }

  #dissolve(slab: Slab, lists: FreeLists): void {
    const [parent] = slab.parents;
    remove(listOf(slab.first), slab.first);
    this.#discard(slab);
    if (lists.user !== "graph") this.#budget.noteFree(parent);
    lists.put(parent);
  }

  #discard(slab: Slab): void {
    this.all.delete(slab);
    this.#emptied.delete(slab);
    this.bytes -= slab.bytes;
    this.#budget.seal(slab);
    poolRegionOf(slab.parents[0]).children.delete(slab.parents[0]);
    slab.discard();
  }

  close(): void {
    for (const slab of this.all) this.#discard(slab);
  }
}
