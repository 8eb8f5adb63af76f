import { type Block, bytesOf, fillsRegion, NONE } from "../../../heap/block.ts";
import { leastRequestOf } from "../../../heap/region.ts";
import { MiB } from "../../../util/size.ts";
import { PoolRegion, Shelf } from "../../cache/shelf.ts";
import type { SplitBudget } from "../../cache/splitting.ts";

/** No request pins a segment of more than this many times its size, while there is another way to serve it. */
const MOST_PINNED = 64;
/** Up to this size a segment takes any request, since CUDA's pool could not give less of it back. */
const OPEN_TO_ALL = 32 * MiB;

/** One allocation from the backend. It serves requests of its exact size, and smaller ones while it is splittable. */
export class Segment extends PoolRegion {
  /** From `initialSize`: it takes any request, and is given up only under pressure. */
  readonly initial: boolean;
  /** How much of it could be stranded. It is 0 unless it is splittable. */
  #atRisk = 0;
  #noted = false;
  readonly #budget: SplitBudget;
  readonly #emptied: Set<Segment>;

  /** It adds itself to `emptied` whenever it becomes idle. */
  constructor(base: number, units: number, initial: boolean, budget: SplitBudget, emptied: Set<Segment>) {
    super(base, units);
    this.initial = initial;
    this.#budget = budget;
    this.#emptied = emptied;
    this.setSplittable(initial);
  }

  /** The shelf that it is on, if all of it is free. */
  get idleOn(): Shelf | undefined {
    return fillsRegion(this.first) ? Shelf.holding(this.first) : undefined;
  }

  get splittable(): boolean {
    return this.#atRisk > 0;
  }

  /** Whether a search could choose it for a request. */
  admits(units: number): boolean {
    return units >= leastRequestOf(this.first) && units <= this.units;
  }

  setSplittable(splittable: boolean): void {
    const openToAll = this.initial || this.bytes <= OPEN_TO_ALL;
    this.#setAtRisk(splittable ? this.bytes : 0);
    if (splittable) this.leastRequest = openToAll ? 0 : Math.floor(this.units / MOST_PINNED);
    else this.seal();
  }

  #setAtRisk(bytes: number): void {
    this.#budget.segmentBytes += bytes - this.#atRisk;
    this.#atRisk = bytes;
  }

  /** Its first block is the request that it was made for. While that lives, as weights do, only the rest is at risk. */
  found(): void {
    this.setSplittable(true);
    this.#setAtRisk(this.bytes - bytesOf(this.first));
    this.founder = this.first;
  }

  override aboutToFree(block: Block): void {
    if (block === this.founder) {
      this.founder = NONE;
      this.#setAtRisk(this.bytes);
    }
    if (this.splittable && !this.initial && this.#budget.overspent && this.holdsNothing(block)) {
      this.setSplittable(false);
    }
  }

  emptied(): void {
    if (!this.#noted) this.#emptied.add(this);
    this.#noted = true;
    if (!this.splittable && this.#budget.allows(this.bytes)) this.setSplittable(true);
    this.watched = this.#budget.tight;
  }

  /** Takes it out of the emptied ones, until it next becomes idle. */
  forget(): void {
    this.#emptied.delete(this);
    this.#noted = false;
    this.watched = true;
  }
}
