import { type Block, Region, UNIT } from "../heap/block.ts";
import type { Heap } from "../heap/heap.ts";
import { MiB } from "../size.ts";
import type { Shelf } from "./shelf.ts";

const SLAB_BYTES = 2 * MiB;

/**
 * The small pool's regions. Each lives in one large block, so small buffers stay together and any memory serves them.
 */
export class Slabs {
  bytes = 0;
  readonly #heap: Heap;
  readonly #units: number;

  constructor(heap: Heap, limit: number) {
    this.#heap = heap;
    this.#units = Math.floor(Math.min(SLAB_BYTES, limit / 64) / UNIT);
  }

  /** The size of a new slab for a request. Under a small limit it is no more than a few such requests fill. */
  unitsFor(request: number): number {
    return this.#units * UNIT === SLAB_BYTES ? this.#units : request * Math.max(1, Math.floor(this.#units / request));
  }

  /** Makes a taken large block a slab, takes the request from it, and shelves the rest. */
  open(parent: Block, request: number, shelf: Shelf): Block {
    const heap = this.#heap, units = parent.units;
    const block = heap.addRegion(new Region(parent.address, units, parent));
    this.bytes += units * UNIT;
    if (units > request) heap.put(shelf.small, heap.split(block, request));
    return block;
  }

  /** Turns empty slabs among a shelf's `most` largest small blocks back into large blocks. */
  dissolve(shelf: Shelf, most: number): void {
    const heap = this.#heap;
    for (const block of shelf.small.blocks(most)) {
      if (!block.fillsRegion) continue;
      const { parent, units } = block.region;
      heap.removeRegion(block.region);
      heap.put(shelf.large, parent!);
      this.bytes -= units * UNIT;
    }
  }
}
