import type { Block } from "./block.ts";
import type { FreeList } from "./free_list.ts";
import type { Heap } from "./heap.ts";

const MOST_UNITS = 4096;
/** Bounds the work of a flush. */
const CAPACITY = 2048;
const EMPTY: readonly (Block | null)[] = Array.from({ length: MOST_UNITS + 1 }, () => null);

/**
 * Freed blocks of up to 1 MiB, unmerged and stacked by exact size. Programs repeat their sizes, and a hit here skips
 * the search, the split and the merge. To the heap they are still taken, so flush before concluding there is no room.
 */
export class QuickList {
  readonly #tops = EMPTY.slice();
  #count = 0;
  /** A bit for each 128 sizes that have been pushed, so that a flush skips the rest. */
  #groups = 0;

  pop(units: number): Block | null {
    const block = this.#tops[units];
    if (block !== null) {
      this.#tops[units] = block.next;
      this.#count--;
    }
    return block;
  }

  /** Returns whether it is now full, and must be flushed. */
  push(block: Block, units: number): boolean {
    block.next = this.#tops[units];
    this.#tops[units] = block;
    this.#groups |= 1 << (units - 1 >> 7);
    return ++this.#count === CAPACITY;
  }

  flush(heap: Heap, list: FreeList): void {
    const tops = this.#tops;
    for (let units = 1; this.#count > 0; units++) {
      if ((this.#groups & 1 << (units - 1 >> 7)) === 0) units += 127;
      else while (tops[units] !== null) heap.put(list, this.pop(units)!);
    }
    this.#groups = 0;
  }
}
