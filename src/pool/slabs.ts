import { type Block, type Heap, UNIT } from "../heap/heap.ts";
import { MiB } from "../size.ts";
import type { Shelf } from "./shelf.ts";
import type { PoolRegion } from "./supply.ts";

const SLAB_BYTES = 2 * MiB;

/** The small pool's regions. Each lives in one large block, so small buffers stay together and any memory serves them. */
export class Slabs {
  bytes = 0;
  readonly #heap: Heap<PoolRegion>;
  readonly #units: number;

  constructor(heap: Heap<PoolRegion>, limit: number) {
    this.#heap = heap;
    this.#units = Math.floor(Math.min(SLAB_BYTES, limit / 64) / UNIT);
  }

  /** The size of a new slab for a request. Under a small limit it is no more than a few such requests fill. */
  unitsFor(request: number): number {
    return this.#units * UNIT === SLAB_BYTES ? this.#units : request * Math.max(1, Math.floor(this.#units / request));
  }

  /** Makes a taken large block a slab, takes the request from it, and shelves the rest. */
  open(parent: Block, request: number, shelf: Shelf): Block {
    const heap = this.#heap, units = heap.units(parent);
    const block = heap.addRegion({ base: heap.address(parent), units, leastRequest: 0, leastOpener: 0, parent });
    this.bytes += units * UNIT;
    if (units > request) heap.put(shelf.small, heap.split(block, request));
    return block;
  }

  /** Turns empty slabs among a shelf's `most` largest small blocks back into large blocks. */
  dissolve(shelf: Shelf, most: number): void {
    const heap = this.#heap;
    for (const block of heap.blocksIn(shelf.small, most)) {
      if (!heap.fillsRegion(block)) continue;
      const { parent, units } = heap.region(block);
      heap.claim(shelf.small, block);
      heap.removeRegion(block);
      heap.put(shelf.large, parent!);
      this.bytes -= units * UNIT;
    }
  }
}
