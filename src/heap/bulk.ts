// Operations over whole free lists, for the paths that follow a miss.
import type { FreeList } from "./free_list.ts";
import { type Block, type Heap, NONE } from "./heap.ts";

export function moveAll(heap: Heap, from: FreeList, to: FreeList): void {
  if (from.empty) return;
  for (const block of heap.blocksIn(from)) {
    heap.claim(from, block);
    heap.put(to, block);
  }
}

/** Merges up to `most` blocks of `from` with their free neighbours in any of `lists`, into the first of those. */
export function mergeAcross(heap: Heap, from: FreeList, lists: readonly FreeList[], most: number): void {
  const listOf = (block: Block) => lists.find((list) => heap.isIn(list, block));
  for (let block of heap.blocksIn(from, most)) {
    // An earlier merge may have swallowed it.
    if (!heap.isIn(from, block) || !(listOf(heap.left(block)) ?? listOf(heap.right(block)))) continue;
    heap.claim(from, block);
    for (let list; (list = listOf(heap.right(block)));) {
      heap.claim(list, heap.right(block));
      heap.join(block, heap.right(block));
    }
    for (let list; (list = listOf(heap.left(block)));) {
      const left = heap.left(block);
      heap.claim(list, left);
      heap.join(left, block);
      block = left;
    }
    heap.put(lists[0], block);
  }
}

/** The smallest block that holds a request, looking at every block and ignoring `leastRequest`. */
export function findAny(heap: Heap, list: FreeList, units: number): Block {
  let best = NONE;
  for (const block of heap.blocksIn(list)) {
    if (heap.units(block) >= units && (best === NONE || heap.units(block) < heap.units(best))) best = block;
  }
  return best;
}

export function largestUnits(heap: Heap, list: FreeList): number {
  return heap.blocksIn(list, 64).reduce((most, block) => Math.max(most, heap.units(block)), 0);
}
