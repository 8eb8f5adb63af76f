import { type Block, fillsRegion, listOf, UNIT, unitsOf } from "../../heap/block.ts";
import { remove } from "../../heap/free_list.ts";
import { split } from "../../heap/heap.ts";
import { addressOf } from "../../heap/region.ts";
import { MiB } from "../../util/size.ts";
import { PoolRegion, poolRegionOf, Shelf } from "./shelf.ts";
import type { SplitBudget } from "./splitting.ts";

export const SLAB_BYTES = 2 * MiB;
/** Under a small limit, a slab takes no more than this share of it. */
const MOST_OF_LIMIT = 1 / 64;

/** A large block that is split up for small requests, so that those stay together and any memory can serve them. */
class Slab extends PoolRegion {
  override readonly size = "small";
  override readonly parents: readonly [Block];
  /** False if it was made to hold just one buffer. */
  readonly splittable: boolean;
  readonly #budget: SplitBudget;
  readonly #onEmptied: (slab: Slab, shelf: Shelf) => void;

  constructor(parent: Block, splittable: boolean, budget: SplitBudget, onEmptied: (slab: Slab, shelf: Shelf) => void) {
    super(addressOf(parent), unitsOf(parent));
    this.parents = [parent];
    this.splittable = splittable;
    this.#budget = budget;
    this.#onEmptied = onEmptied;
    poolRegionOf(parent).children.set(parent, this);
    if (splittable) budget.slabBytes += this.bytes;
    else this.seal();
  }

  override aboutToFree(block: Block): void {
    if (!this.#budget.overspent || !this.holdsNothing(block)) return;
    this.seal();
    poolRegionOf(this.parents[0]).aboutToFree(this.parents[0]);
  }

  emptied(shelf: Shelf): void {
    this.#onEmptied(this, shelf);
  }

  override discard(): void {
    poolRegionOf(this.parents[0]).children.delete(this.parents[0]);
    super.discard();
  }

  /** Gives its block back to a shelf. It must be empty. */
  dissolve(shelf: Shelf): void {
    const [parent] = this.parents;
    remove(listOf(this.first), this.first);
    this.discard();
    if (this.splittable) this.#budget.slabBytes -= this.bytes;
    shelf.put(parent);
  }
}

/** A pool's slabs. */
export class Slabs {
  bytes = 0;
  readonly all = new Set<Slab>();
  /** Those that have been empty since the last `dissolveEmpty`. */
  readonly #emptied = new Set<Slab>();
  readonly #budget: SplitBudget;
  readonly #settings: { readonly limit: number };

  constructor(budget: SplitBudget, settings: { readonly limit: number }) {
    this.#budget = budget;
    this.#settings = settings;
  }

  /** The size of a new slab for a request. Under a small limit it is what a few such requests fill. */
  unitsFor(request: number): number {
    const most = Math.floor(Math.min(SLAB_BYTES, this.#settings.limit * MOST_OF_LIMIT) / UNIT);
    const units = most * UNIT === SLAB_BYTES ? most : request * Math.max(1, Math.floor(most / request));
    return this.#budget.allowsSlab(units * UNIT, request) ? units : request;
  }

  /** Makes a taken large block a slab, takes the request from it, and shelves the rest. */
  open(parent: Block, request: number, shelf: Shelf): Block {
    const slab = new Slab(parent, unitsOf(parent) > request, this.#budget, this.#onEmptied);
    this.all.add(slab);
    this.bytes += slab.bytes;
    if (slab.splittable) shelf.putIn(shelf.small, split(slab.first, request));
    return slab.first;
  }

  readonly #onEmptied = (slab: Slab, shelf: Shelf): void => {
    if (this.#budget.overspent) return this.#dissolve(slab, shelf);
    this.#emptied.add(slab);
    slab.watched = this.#budget.tight;
  };

  /** Turns the empty slabs back into large blocks, on the shelves where they are. */
  dissolveEmpty(): void {
    for (const slab of this.#emptied) {
      const shelf = Shelf.holding(slab.first);
      if (shelf !== undefined && fillsRegion(slab.first)) this.#dissolve(slab, shelf);
      else slab.watched = true;
    }
    this.#emptied.clear();
  }

  #dissolve(slab: Slab, shelf: Shelf): void {
    this.all.delete(slab);
    this.#emptied.delete(slab);
    this.bytes -= slab.bytes;
    slab.dissolve(shelf);
  }

  close(): void {
    for (const slab of this.all) slab.discard();
    this.all.clear();
    this.#emptied.clear();
    this.bytes = 0;
  }
}
