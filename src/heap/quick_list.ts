import type { FreeList } from "./free_list.ts";
import { type Block, type Heap, NONE } from "./heap.ts";

const SLOT_BITS = 9;
/** Bounds the work of a flush. */
const CAPACITY = 2048;

function slotOf(units: number): number {
  return Math.imul(units, 0x9e3779b1) >>> (32 - SLOT_BITS);
}

/**
 * Freed blocks, unmerged and stacked by exact size. Programs repeat their sizes, and a hit here skips the search, the
 * split and the merge. To the heap the blocks are still taken, so flush before concluding that there is no room.
 */
export class QuickList {
  readonly #heap: Heap;
  readonly #tops = new Int32Array(1 << SLOT_BITS);
  #count = 0;

  constructor(heap: Heap) {
    this.#heap = heap;
  }

  pop(units: number): Block {
    const slot = slotOf(units), block = this.#tops[slot];
    // NONE has size 0, so an empty slot fails this too.
    if (this.#heap.units(block) !== units) return NONE;
    this.#tops[slot] = this.#heap.note(block);
    this.#count--;
    return block;
  }

  /** Returns false if the block's slot holds another size, or the list is full. */
  push(block: Block, units: number): boolean {
    const slot = slotOf(units), top = this.#tops[slot];
    if ((top !== NONE && this.#heap.units(top) !== units) || this.#count === CAPACITY) return false;
    this.#heap.setNote(block, top);
    this.#tops[slot] = block;
    this.#count++;
    return true;
  }

  flush(list: FreeList): void {
    for (let slot = 0; this.#count > 0; slot++) {
      for (let block = this.#tops[slot]; block !== NONE; this.#count--) {
        const below = this.#heap.note(block);
        this.#heap.put(list, block);
        block = below;
      }
      this.#tops[slot] = NONE;
    }
  }
}
