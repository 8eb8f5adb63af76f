// Operations over whole free lists, for the paths that follow a miss.
import type { Block } from "./block.ts";
import type { FreeList } from "./free_list.ts";
import type { Heap } from "./heap.ts";

export function moveAll(heap: Heap, from: FreeList, to: FreeList): void {
  for (const block of from.blocks()) {
    from.remove(block);
    heap.put(to, block);
  }
}

/** Merges up to `most` blocks of `from` with their free neighbours in any of `lists`, into the first of those. */
export function mergeAcross(heap: Heap, from: FreeList, lists: readonly FreeList[], most: number): void {
  const mergeable = (block: Block | null): block is Block => block !== null && lists.includes(block.list!);
  for (let block of from.blocks(most)) {
    // An earlier merge may have swallowed it.
    if (block.list !== from || !(mergeable(block.left) || mergeable(block.right))) continue;
    while (mergeable(block.left)) block = block.left;
    block.list!.remove(block);
    while (mergeable(block.right)) {
      block.right.list!.remove(block.right);
      heap.join(block, block.right);
    }
    lists[0].add(block);
  }
}

/** The smaller of two blocks, or the first if they are equal. */
export function smaller(a: Block | null, b: Block | null): Block | null {
  return a === null || (b !== null && b.units < a.units) ? b : a;
}

/** The smallest block that holds a request, looking at every block and ignoring what its region admits. */
export function findAny(list: FreeList, units: number): Block | null {
  return list.blocks().filter((block) => block.units >= units).reduce(smaller, null);
}

/** The blocks from this one to the end of its region. */
export function* fromHere(block: Block | null): Generator<Block> {
  for (; block !== null; block = block.right) yield block;
}
