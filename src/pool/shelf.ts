import { moveAll } from "../heap/bulk.ts";
import type { FreeList } from "../heap/free_list.ts";
import type { Heap } from "../heap/heap.ts";
import { SMALL_BYTES } from "./usage.ts";

export type SizeClass = "small" | "large";

export const SIZE_CLASSES: readonly SizeClass[] = ["small", "large"];

export function sizeClassOf(bytes: number): SizeClass {
  return bytes < SMALL_BYTES ? "small" : "large";
}

/** Free blocks that the same streams may use: one list for each size class. */
export class Shelf {
  readonly small: FreeList;
  readonly large: FreeList;
  readonly #heap: Heap;

  constructor(heap: Heap) {
    this.#heap = heap;
    this.small = heap.createList();
    this.large = heap.createList();
  }

  get empty(): boolean {
    return this.small.empty && this.large.empty;
  }

  moveTo(shelf: Shelf): void {
    for (const size of SIZE_CLASSES) moveAll(this.#heap, this[size], shelf[size]);
  }

  /** The shelf must be empty. */
  destroy(): void {
    for (const size of SIZE_CLASSES) this.#heap.destroyList(this[size]);
  }
}
