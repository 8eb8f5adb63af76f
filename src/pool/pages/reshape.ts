// Keeps the heap's blocks in step with pages that arrive and leave.
import type { Block } from "../../heap/block.ts";
import type { FreeList } from "../../heap/free_list.ts";
import type { Heap } from "../../heap/heap.ts";

/** Takes the units from `start` to `end` out of the free blocks from `first` on, as one block. The rest stay put. */
export function cutOut(heap: Heap, first: Block, start: number, end: number): Block {
  let block = first, taken: Block | undefined;
  while (block.offset + block.units <= start) block = block.right!;
  for (;;) {
    const list = block.list!;
    list.remove(block);
    if (block.offset < start) {
      const before = block;
      block = heap.split(before, start - before.offset);
      list.add(before);
    }
    if (block.offset + block.units > end) list.add(heap.split(block, end - block.offset));
    if (taken === undefined) taken = block;
    else heap.join(taken, block);
    if (taken.offset + taken.units === end) return taken;
    block = taken.right!;
  }
}

/** The numbers of the first slot that lies wholly in a block, and of the one after the last. */
export function wholeSlots(block: Block, pageUnits: number): [number, number] {
  return [Math.ceil(block.offset / pageUnits), Math.floor((block.offset + block.units) / pageUnits)];
}

/** Moves the whole slots of a free block for which `gone` holds to the vacant list. */
export function vacate(
  heap: Heap,
  vacant: FreeList,
  block: Block,
  pageUnits: number,
  gone: (slot: number) => boolean,
): void {
  // From the right, so that `block` goes on naming what is left.
  for (let [from, to] = wholeSlots(block, pageUnits); to > from; to--) {
    const end = to;
    while (to > from && gone(to - 1)) to--;
    if (to < end) heap.put(vacant, cutOut(heap, block, to * pageUnits, end * pageUnits));
  }
}
