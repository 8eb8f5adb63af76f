import { Block, type Region } from "./block.ts";
import type { FreeList } from "./free_list.ts";

/** Keeps no more merged-away blocks than this for reuse, so that a burst of buffers is not paid for ever after. */
const MOST_SPARES = 4096;

/** Placement: best fit with splitting and merging, each in constant time. It knows nothing of CUDA or streams. */
export class Heap {
  readonly regions = new Set<Region>();
  /** Whether `Region.leastOpener` applies. */
  picky = false;
  #spare: Block | null = null;
  #spares = 0;

  /** Adds a region, as one taken block. */
  addRegion(region: Region): Block {
    this.regions.add(region);
    return region.first;
  }

  /** Removes a region that is one block, free or taken. */
  removeRegion(region: Region): void {
    region.first.list?.remove(region.first);
    this.regions.delete(region);
  }

  /** Takes the best block for a request. */
  take(list: FreeList, units: number): Block | null {
    const block = list.find(units, this.picky);
    return block === null ? null : this.carve(block, units);
  }

  /** Takes the start of a free block, and leaves the rest in its list. */
  carve(block: Block, units: number): Block {
    const list = block.list!;
    list.remove(block);
    if (block.units > units) list.add(this.split(block, units));
    return block;
  }

  /** Cuts a taken block after `units`, and returns the second part, also taken. */
  split(block: Block, units: number): Block {
    const { right } = block;
    let rest = this.#spare;
    if (rest === null) rest = new Block(block.region);
    else {
      this.#spare = rest.next;
      this.#spares--;
      rest.region = block.region;
    }
    rest.units = block.units - units | 0;
    rest.offset = block.offset + units | 0;
    rest.left = block;
    rest.right = right;
    if (right !== null) right.left = rest;
    block.units = units | 0;
    block.right = rest;
    return rest;
  }

  /** Frees a taken block into a list, merging it with its neighbours there. Returns the merged block. */
  put(list: FreeList, block: Block): Block {
    const { left, right } = block;
    if (right !== null && right.list === list) {
      list.remove(right);
      this.join(block, right);
    }
    if (left !== null && left.list === list) {
      list.remove(left);
      this.join(left, block);
      block = left;
    }
    list.add(block);
    return block;
  }

  /** Makes two adjacent taken blocks one: the left. */
  join(left: Block, right: Block): void {
    const beyond = right.right;
    left.units = left.units + right.units | 0;
    left.right = beyond;
    if (beyond !== null) beyond.left = left;
    if (this.#spares === MOST_SPARES) return;
    right.next = this.#spare;
    this.#spare = right;
    this.#spares++;
  }
}
