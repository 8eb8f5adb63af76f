// When a segment or a slab may be split. A live buffer pins all of the one that it is in, and strands the rest.
import { type Block, fillsRegion, UNIT, unitsOf } from "../../heap/block.ts";
import { leastRequestOf } from "../../heap/region.ts";
import type { Usage } from "./usage.ts";

/**
 * Why a loop that fits once fits every time: all that splitting could strand must fit between the most bytes ever
 * needed and the most that the pool can hold. Beyond that budget, a segment or slab holds exactly one buffer.
 */
export class SplitBudget {
  /** What the segments and the slabs that may be split could strand. */
  segmentBytes = 0;
  slabBytes = 0;
  /** Whether the budget could run out before the next miss, so that every free has to check. */
  tight = false;
  readonly #usage: Usage;
  #ceiling = Infinity;
  #mostNeeded = 0;

  constructor(usage: Usage) {
    this.#usage = usage;
  }

  /** Tells it the most that the pool can hold, and what it holds. Until then it allows anything. */
  update(ceiling: number, reservedBytes: number): void {
    this.#ceiling = ceiling;
    this.tight = !this.covers(reservedBytes);
  }

  /** Whether it holds for such a reserve whatever hits do, which can make all of it live and all of it split. */
  covers(reservedBytes: number): boolean {
    return Math.max(reservedBytes, this.#peakBytes) + reservedBytes + this.slabBytes <= this.#ceiling;
  }

  /** Notes the bytes that a request needs together with live buffers and graphs, whether or not it is then served. */
  noteNeed(bytes: number): void {
    if (bytes <= this.#ceiling) this.#mostNeeded = Math.max(this.#mostNeeded, bytes);
  }

  get #peakBytes(): number {
    return Math.max(this.#mostNeeded, this.#usage.highWaterBytes());
  }

  allows(moreBytes: number): boolean {
    return this.#peakBytes + this.segmentBytes + this.slabBytes + moreBytes <= this.#ceiling;
  }

  get overspent(): boolean {
    return this.tight && !this.allows(0);
  }

  /** A request that sets a new peak repeats no earlier round, so a pool can be filled with small buffers cheaply. */
  allowsSlab(bytes: number, requestUnits: number): boolean {
    return this.allows(bytes) || (this.#usage.units + requestUnits) * UNIT > this.#usage.highWaterBytes();
  }
}

/** Each trade costs driver calls, so their number is bounded. */
const TRADES_AFTER_PEAK = 64;

/**
 * While a program's sizes are still growing, a split segment would be stuck at a size that it has outgrown. So for a
 * while after each new peak, an idle segment that a request would fill less than half of is traded, not split.
 */
export class Trading {
  /** How many more trades there may be. */
  left = 0;
  #peakBytes = 0;

  /** Call it when segments have been outgrown. */
  restartIfRisen(peakBytes: number): void {
    if (peakBytes <= this.#peakBytes) return;
    this.#peakBytes = peakBytes;
    this.left = TRADES_AFTER_PEAK;
  }

  /** A region that admits every request is never traded. */
  refuses(block: Block, units: number): boolean {
    return this.left > 0 && fillsRegion(block) && unitsOf(block) > 2 * units && leastRequestOf(block) > 0;
  }
}
