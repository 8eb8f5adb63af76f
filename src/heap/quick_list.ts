import * as blocks from "./block.ts";
import type { Block } from "./block.ts";

const { nextOf, NONE, setNext, unitsOf } = blocks;

const enum Limit {
  units = 4096,
  /** Bounds the work of a flush. */
  blocks = 2048,
}

/**
 * Freed blocks of up to 1 MiB, unmerged and stacked by exact size. Programs repeat their sizes, and a hit here skips
 * the search, the split and the merge. To the heap they are still taken, so flush before concluding there is no room.
 */
export class QuickList {
  readonly #tops = new Int32Array(Limit.units + 1);
  #count = 0;

  pop(units: number): Block {
    const block = this.#tops[units] as Block;
    if (block !== NONE) {
      this.#tops[units] = nextOf(block);
      this.#count--;
    }
    return block;
  }

  /** Returns whether it is now full, and must be flushed. */
  push(block: Block, units: number): boolean {
    setNext(block, this.#tops[units] as Block);
    this.#tops[units] = block;
    return ++this.#count === Limit.blocks;
  }

  blocks(): Block[] {
    const blocks: Block[] = [];
    for (let units = 1; blocks.length < this.#count; units++) {
      for (let block = this.#tops[units] as Block; block !== NONE; block = nextOf(block)) blocks.push(block);
    }
    return blocks;
  }

  /** Empties it, and returns what it held. */
  flush(): Block[] {
    const blocks = this.blocks();
    for (const block of blocks) this.#tops[unitsOf(block)] = NONE;
    this.#count = 0;
    return blocks;
  }
}
