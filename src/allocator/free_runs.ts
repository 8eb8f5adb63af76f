// Works out what free blocks would add up to if they were all merged, without touching any.
import { type Block, leftOf, NONE, offsetOf, rightOf, unitsOf } from "../heap/block.ts";
import { FreeLists, poolRegionOf } from "../resources/free_lists.ts";
import type { FreeRun } from "../resources/resource.ts";

export class FreeRuns {
  readonly #unlisted: Set<Block>;

  /** `unlisted` are blocks to count as free, although they are in no list. */
  constructor(unlisted: Iterable<Block>) {
    this.#unlisted = new Set(unlisted);
  }

  isFree(block: Block): boolean {
    const lists = FreeLists.holding(block);
    return lists === undefined ? this.#unlisted.has(block) : lists.user !== "graph";
  }

  /** The runs that these free blocks are in. */
  around(blocks: Iterable<Block>): FreeRun[] {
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

  /** The same once empty slabs and aliased allocations have given their memory back. */
  afterDissolving(blocks: readonly Block[]): FreeRun[] {
    const dissolves = ({ region, units }: FreeRun) => units === region.units && region.parents.length > 0;
    const runs = this.around(blocks);
    const parents = runs.filter(dissolves).flatMap((run) => run.region.parents).filter((each) => !this.isFree(each));
    if (parents.length === 0) return runs.filter((run) => !dissolves(run));
    for (const parent of parents) this.#unlisted.add(parent);
    return this.afterDissolving(blocks.concat(parents));
  }
}
