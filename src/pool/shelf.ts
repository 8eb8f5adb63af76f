import { moveAll } from "../heap/bulk.ts";
import { FreeList } from "../heap/free_list.ts";
import type { Heap } from "../heap/heap.ts";
import { SMALL_BYTES } from "./usage.ts";

export type SizeClass = "small" | "large";

export const SIZE_CLASSES: readonly SizeClass[] = ["small", "large"];

export function sizeClassOf(bytes: number): SizeClass {
  return bytes < SMALL_BYTES ? "small" : "large";
}

/** Free blocks that the same streams may use: one list for each size class. */
export class Shelf {
  readonly small = new FreeList();
  readonly large = new FreeList();

  get empty(): boolean {
    return this.small.empty && this.large.empty;
  }

  moveTo(heap: Heap, shelf: Shelf): void {
    for (const size of SIZE_CLASSES) moveAll(heap, this[size], shelf[size]);
  }
}
