// When a segment or a slab may be split. A live buffer pins all of the one that it is in, and strands the rest.
import { type Block, MAX_UNITS, NONE, rightOf, UNIT } from "../heap/block.ts";
import type { Usage } from "../heap/usage.ts";
import { FreeLists, type PoolRegion, poolRegionOf } from "./free_lists.ts";

/**
 * Why a loop that fits once fits every time: all that splitting could strand must fit between the most bytes ever
 * needed and the most that the pool can hold. Beyond that budget a region is sealed, and holds exactly one buffer.
 */
export class SplitBudget {
  readonly #usage: Usage;
  readonly #pending: { has(block: Block): boolean };
  #spent = 0;
  #slabBytes = 0;
  #ceiling = Infinity;
  #mostNeeded = 0;
  #reservedBytes = 0;

  /** `pending` has the blocks that are freed, but in no list yet. */
  constructor(usage: Usage, pending: { has(block: Block): boolean }) {
    this.#usage = usage;
    this.#pending = pending;
  }

  /** Tells it the most that the pool can hold, and what it holds. Until then it allows anything. */
  update(ceiling: number, reservedBytes: number): void {
    this.#ceiling = ceiling;
    this.#reservedBytes = reservedBytes;
    const safeBytes = ceiling - reservedBytes - this.#slabBytes;
    this.#usage.safeUnits = this.#mostNeeded > safeBytes ? -1 : Math.min(MAX_UNITS, Math.floor(safeBytes / UNIT)) | 0;
  }

  /** Whether it holds for such a reserve whatever hits do, which can make all of it live and all of it split. */
  covers(reservedBytes: number): boolean {
    return Math.max(reservedBytes, this.#peakBytes) + reservedBytes + this.#slabBytes <= this.#ceiling;
  }

  /** Notes the bytes that a request needs together with live buffers and graphs, whether or not it is then served. */
  noteNeed(bytes: number): void {
    if (bytes <= this.#ceiling) this.#mostNeeded = Math.max(this.#mostNeeded, bytes);
    this.update(this.#ceiling, this.#reservedBytes);
  }

  get #peakBytes(): number {
    return Math.max(this.#mostNeeded, this.#usage.highWaterBytes());
  }

  allows(moreBytes: number): boolean {
    return this.#peakBytes + this.#spent + moreBytes <= this.#ceiling;
  }

  get overspent(): boolean {
    return this.#usage.tight && !this.allows(0);
  }

  /** A request that sets a new peak repeats no earlier round, so a pool can be filled with small buffers cheaply. */
  allowsSlab(bytes: number, requestUnits: number): boolean {
    return this.allows(bytes) || (this.#usage.units + requestUnits) * UNIT > this.#usage.highWaterBytes();
  }

  /** Lets requests of `leastUnits` or more split a region. */
  open(region: PoolRegion, leastUnits: number): void {
    this.#charge(region, region.bytes);
    region.leastRequest = leastUnits;
  }

  seal(region: PoolRegion): void {
    this.#charge(region, 0);
    region.leastRequest = region.units;
    region.watched = true;
    for (const slab of region.children.values()) this.seal(slab);
  }

  #charge(region: PoolRegion, bytes: number): void {
    this.#spent += bytes - region.strandableBytes;
    if (region.size === "small") this.#slabBytes += bytes - region.strandableBytes;
    region.strandableBytes = bytes;
  }

  /**
   * Hears of a free. While the budget is overspent, a region is sealed as its last buffer goes, and not when its blocks
   * have merged: those may be pending or on several streams, and the next request would pin it again meanwhile.
   */
  noteFree(block: Block): void {
    const region = poolRegionOf(block);
    if (!this.overspent || !this.#holdsOnly(region, block)) return;
    if (region.strandableBytes > 0) this.seal(region);
    if (region.size === "small") this.noteFree(region.parents[0]);
  }

  #holdsOnly(region: PoolRegion, freed: Block): boolean {
    for (let block = region.first; block !== NONE; block = rightOf(block)) {
      const lists = FreeLists.holding(block);
      if (block === freed || this.#pending.has(block) || (lists !== undefined && lists.user !== "graph")) continue;
      const slab = region.children.get(block);
      if (slab === undefined || !this.#holdsOnly(slab, freed)) return false;
    }
    return true;
  }
}
