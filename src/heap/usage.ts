import * as blocks from "./block.ts";

const { MAX_UNITS, UNIT } = blocks;

/** The live buffers of one size class. */
export interface Tally {
  readonly buffers: number;
  readonly units: number;
  readonly requestedBytes: number;
}

/**
 * Counts live buffers, and their peaks. Only the totals and the small share are kept, since each field costs time on
 * every call. `padding` is the bytes in those units that were not asked for. No field holds a total in bytes: V8 throws
 * away the compiled hit when a field first outgrows a small integer, which bytes would at 2 GiB.
 */
export class Usage {
  allocations = 0;
  units = 0;
  peakUnits = 0;
  /** The most units ever live. Resetting the statistics does not lower it. */
  highWaterUnits = 0;
  /** Up to this many live units, the split budget holds even if all the reserve is split. */
  safeUnits: number = MAX_UNITS;
  #frees = 0;
  #padding = 0;
  #smallBuffers = 0;
  #smallUnits = 0;
  #smallPadding = 0;
  /** The most bytes ever requested, as whole units and a rest. Up to that many live units, neither peak can have risen. */
  #requestedPeakUnits = 0;
  #requestedPeakRest = 0;

  add(units: number, padding: number, small: boolean): void {
    this.allocations++;
    this.#padding += padding;
    if ((this.units += units) > this.#requestedPeakUnits) this.#raisePeaks();
    if (small) {
      this.#smallBuffers++;
      this.#smallUnits += units;
      this.#smallPadding += padding;
    }
  }

  remove(units: number, padding: number, small: boolean): void {
    this.#frees++;
    this.#padding -= padding;
    this.units -= units;
    if (small) {
      this.#smallBuffers--;
      this.#smallUnits -= units;
      this.#smallPadding -= padding;
    }
  }

  /** Whether the split budget could run out before the next miss, so that every free has to check. */
  get tight(): boolean {
    return this.highWaterUnits > this.safeUnits;
  }

  /** A large buffer has grown, or shrunk. */
  resize(moreUnits: number, morePadding: number): void {
    this.units += moreUnits | 0;
    this.#padding += morePadding | 0;
    this.#raisePeaks();
  }

  #raisePeaks(): void {
    this.peakUnits = Math.max(this.peakUnits, this.units);
    this.highWaterUnits = Math.max(this.highWaterUnits, this.units);
    const whole = this.units - Math.ceil(this.#padding / UNIT);
    const rest = 0 - this.#padding & UNIT - 1;
    if (whole < this.#requestedPeakUnits || (whole === this.#requestedPeakUnits && rest < this.#requestedPeakRest)) {
      return;
    }
    this.#requestedPeakUnits = whole;
    this.#requestedPeakRest = rest;
  }

  get peakRequestedBytes(): number {
    return this.#requestedPeakUnits * UNIT + this.#requestedPeakRest;
  }

  get total(): Tally {
    const { units } = this;
    return { buffers: this.allocations - this.#frees, units, requestedBytes: units * UNIT - this.#padding };
  }

  get small(): Tally {
    const units = this.#smallUnits;
    return { buffers: this.#smallBuffers, units, requestedBytes: units * UNIT - this.#smallPadding };
  }

  /** The most bytes ever live, and no less than with `moreUnits` now. */
  highWaterBytes(moreUnits = 0): number {
    return Math.max(this.highWaterUnits, this.units + moreUnits) * UNIT;
  }

  resetPeaks(): void {
    this.peakUnits = this.#requestedPeakUnits = this.#requestedPeakRest = 0;
    this.#raisePeaks();
  }

  /** Closing the pool ends every buffer. */
  clear(): void {
    this.#frees = this.allocations;
    this.units = this.#padding = 0;
    this.#smallBuffers = this.#smallUnits = this.#smallPadding = 0;
  }
}
