// Works out what free blocks would add up to if they were all merged, without touching any.
import { type Block, leftOf, NONE, offsetOf, rightOf, unitsOf } from "../../heap/block.ts";
import { type PoolRegion, poolRegionOf, Shelf } from "./shelf.ts";

/** Adjacent free blocks, in units. */
export interface FreeRun {
  readonly region: PoolRegion;
  readonly offset: number;
  readonly units: number;
}

export class Survey {
  readonly #unshelved: Set<Block>;

  /** `unshelved` are blocks to count as free, although they are on no shelf. */
  constructor(unshelved: Iterable<Block>) {
    this.#unshelved = new Set(unshelved);
  }

  isFree(block: Block): boolean {
    if (this.#unshelved.has(block)) return true;
    const shelf = Shelf.holding(block);
    return shelf !== undefined && shelf.user !== "graph";
  }

  /** The runs that these free blocks are in. */
  runs(blocks: Iterable<Block>): FreeRun[] {
    const runs: FreeRun[] = [];
    const seen = new Set<Block>();
    for (let first of blocks) {
      if (seen.has(first)) continue;
      while (this.isFree(leftOf(first))) first = leftOf(first);
      let units = 0;
      for (let block = first; block !== NONE && this.isFree(block); block = rightOf(block)) {
        seen.add(block);
        units += unitsOf(block);
      }
      runs.push({ region: poolRegionOf(first), offset: offsetOf(first), units });
    }
    return runs;
  }

  /** The same once empty slabs and loans have given their memory back. */
  runsAfterDissolving(blocks: readonly Block[]): FreeRun[] {
    const dissolves = ({ region, units }: FreeRun) => units === region.units && region.parents.length > 0;
    for (;;) {
      const runs = this.runs(blocks);
      const parents = runs.filter(dissolves).flatMap((run) => run.region.parents).filter((block) =>
        !this.isFree(block)
      );
      if (parents.length === 0) return runs.filter((run) => !dissolves(run));
      for (const parent of parents) this.#unshelved.add(parent);
      blocks = blocks.concat(parents);
    }
  }
}
