import { binOf, FreeList } from "./free_list.ts";

/** Sizes and offsets count in units of this many bytes, which is also the alignment. */
export const UNIT = 256;
/** The largest block: just under 512 GiB. */
export const MAX_UNITS = 2 ** 31 - 1;

/** An index into the heap's table. */
export type Block = number;
export const NONE: Block = 0;

// A block is eight 32-bit fields in one typed array, which the garbage collector never has to trace.
const SIZE = 0;
const OFFSET = 1;
const REGION = 2;
/** The id of the free list that holds it, or TAKEN. */
const LIST = 3;
const LEFT = 4;
const RIGHT = 5;
/** The neighbours in its bin. The first block's BIN_PREVIOUS is minus the bin. */
const BIN_PREVIOUS = 6;
const BIN_NEXT = 7;
const FIELDS = 8;

const TAKEN = 0;
/** How many blocks of a bin a search looks at, which keeps it constant in time. */
const PROBES = 8;

/** A contiguous range of addresses. Blocks never merge across regions. */
export interface Region {
  readonly base: number;
  readonly units: number;
  /** Smaller requests are kept out, so that none of them pins the whole region. */
  readonly leastRequest: number;
  /** While the heap is `picky`, smaller requests are kept out of the region as long as all of it is free. */
  readonly leastOpener: number;
}

export function unitsFor(bytes: number): number {
  return Math.ceil(bytes / UNIT);
}

/** Placement: best fit with splitting and merging, each in constant time. It deals in numbers only. */
export class Heap<R extends Region = Region> {
  /** Whether `leastOpener` applies. */
  picky = false;

  // Block NONE is a sentinel that reads as taken, and absorbs writes to a missing neighbour.
  #table = new Int32Array(256 * FIELDS);
  #tableEnd = FIELDS;
  #spareBlocks = NONE;

  readonly #regions: (R | undefined)[] = [];
  readonly #bases: number[] = [];
  readonly #leastOpeners: number[] = [];
  readonly #leastRequests: number[] = [];
  readonly #firstBlocks: Block[] = [];
  readonly #spareRegions: number[] = [];
  readonly #spareLists: FreeList[] = [];
  #listIds = TAKEN;

  createList(): FreeList {
    return this.#spareLists.pop() ?? new FreeList(++this.#listIds);
  }

  /** The list must be empty. */
  destroyList(list: FreeList): void {
    this.#spareLists.push(list);
  }

  /** Adds a region, as one taken block. */
  addRegion(region: R): Block {
    const id = this.#spareRegions.pop() ?? this.#regions.length, block = this.#newBlock(), table = this.#table;
    this.#regions[id] = region;
    this.#bases[id] = region.base;
    this.#leastOpeners[id] = Math.max(region.leastRequest, region.leastOpener) | 0;
    this.#leastRequests[id] = region.leastRequest | 0;
    this.#firstBlocks[id] = block;
    table.fill(0, block, block + FIELDS);
    table[block + SIZE] = region.units;
    table[block + REGION] = id;
    return block;
  }

  /** Removes the region that a taken block fills. */
  removeRegion(block: Block): void {
    const id = this.#table[block + REGION];
    this.#regions[id] = undefined;
    this.#spareRegions.push(id);
    this.#recycle(block);
  }

  /** The best free block for a request, or NONE. */
  find(list: FreeList, units: number): Block {
    const table = this.#table;
    let bin = binOf(units);
    // The request's own bin may hold blocks that are too small. In any higher one, the first will do.
    do {
      for (let block = list.heads[bin], probes = PROBES; block !== NONE && probes > 0; probes--) {
        if (table[block + SIZE] >= units && this.#admits(block, units)) return block;
        block = table[block + BIN_NEXT];
      }
      bin = list.above(bin);
    } while (bin !== 0);
    return NONE;
  }

  #admits(block: Block, units: number): boolean {
    const region = this.#table[block + REGION];
    return units >= this.#leastOpeners[region] ||
      (units >= this.#leastRequests[region] && !(this.picky && this.fillsRegion(block)));
  }

  /** Takes the best block for a request, or returns NONE. */
  take(list: FreeList, units: number): Block {
    const block = this.find(list, units);
    return block === NONE ? NONE : this.carve(list, block, units);
  }

  /** Takes the start of a free block, and leaves the rest in the list. */
  carve(list: FreeList, block: Block, units: number): Block {
    this.claim(list, block);
    if (this.#table[block + SIZE] > units) this.#link(list, this.split(block, units));
    return block;
  }

  /** Takes a whole free block. */
  claim(list: FreeList, block: Block): void {
    const table = this.#table, previous = table[block + BIN_PREVIOUS], next = table[block + BIN_NEXT];
    table[block + LIST] = TAKEN;
    table[next + BIN_PREVIOUS] = previous;
    if (previous > 0) table[previous + BIN_NEXT] = next;
    else if ((list.heads[-previous] = next) === NONE) list.markEmpty(-previous);
  }

  /** Cuts a taken block after `units`, and returns the second part, also taken. */
  split(block: Block, units: number): Block {
    const rest = this.#newBlock(), table = this.#table, right = table[block + RIGHT];
    table[rest + SIZE] = table[block + SIZE] - units;
    table[rest + OFFSET] = table[block + OFFSET] + units;
    table[rest + REGION] = table[block + REGION];
    table[rest + LIST] = TAKEN;
    table[rest + LEFT] = block;
    table[rest + RIGHT] = right;
    table[right + LEFT] = rest;
    table[block + SIZE] = units;
    table[block + RIGHT] = rest;
    return rest;
  }

  /** Frees a taken block into a list, merging it with its neighbours there. Returns the merged block. */
  put(list: FreeList, block: Block): Block {
    const table = this.#table, left = table[block + LEFT], right = table[block + RIGHT];
    if (table[right + LIST] === list.id) {
      this.claim(list, right);
      this.join(block, right);
    }
    if (table[left + LIST] === list.id) {
      this.claim(list, left);
      this.join(left, block);
      block = left;
    }
    this.#link(list, block);
    return block;
  }

  /** Makes two adjacent taken blocks one: the left. */
  join(left: Block, right: Block): void {
    const table = this.#table, beyond = table[right + RIGHT];
    table[left + SIZE] += table[right + SIZE];
    table[left + RIGHT] = beyond;
    table[beyond + LEFT] = left;
    this.#recycle(right);
  }

  #link(list: FreeList, block: Block): void {
    const table = this.#table, bin = binOf(table[block + SIZE]), head = list.heads[bin];
    table[block + LIST] = list.id;
    table[block + BIN_PREVIOUS] = -bin;
    table[block + BIN_NEXT] = head;
    table[head + BIN_PREVIOUS] = block;
    list.heads[bin] = block;
    list.markUsed(bin);
  }

  #newBlock(): Block {
    const block = this.#spareBlocks;
    if (block === NONE) return this.#extendTable();
    this.#spareBlocks = this.#table[block + BIN_NEXT];
    return block;
  }

  #extendTable(): Block {
    if (this.#tableEnd === this.#table.length) {
      const table = new Int32Array(2 * this.#table.length);
      table.set(this.#table);
      this.#table = table;
    }
    return (this.#tableEnd += FIELDS) - FIELDS;
  }

  #recycle(block: Block): void {
    this.#table[block + BIN_NEXT] = this.#spareBlocks;
    this.#spareBlocks = block;
  }

  address(block: Block): number {
    return this.#bases[this.#table[block + REGION]] + this.#table[block + OFFSET] * UNIT;
  }

  units(block: Block): number {
    return this.#table[block + SIZE];
  }

  region(block: Block): R {
    return this.#regions[this.#table[block + REGION]]!;
  }

  /** A number that a taken block's owner may keep with it. */
  note(block: Block): number {
    return this.#table[block + BIN_NEXT];
  }

  setNote(block: Block, note: number): void {
    this.#table[block + BIN_NEXT] = note;
  }

  left(block: Block): Block {
    return this.#table[block + LEFT];
  }

  right(block: Block): Block {
    return this.#table[block + RIGHT];
  }

  isIn(list: FreeList, block: Block): boolean {
    return this.#table[block + LIST] === list.id;
  }

  isFree(block: Block): boolean {
    return this.#table[block + LIST] !== TAKEN;
  }

  fillsRegion(block: Block): boolean {
    return this.left(block) === NONE && this.right(block) === NONE;
  }

  /** Up to `most` of a list's blocks, from the largest bin down. */
  blocksIn(list: FreeList, most = Infinity): Block[] {
    const blocks: Block[] = [];
    for (let bin = list.below(); bin !== 0 && blocks.length < most; bin = list.below(bin)) {
      for (let block = list.heads[bin]; block !== NONE && blocks.length < most; block = this.#table[block + BIN_NEXT]) {
        blocks.push(block);
      }
    }
    return blocks;
  }

  /** Each region's first block. `right` leads to the others. */
  firstBlocks(): Block[] {
    return this.#firstBlocks.filter((_, id) => this.#regions[id] !== undefined);
  }
}
