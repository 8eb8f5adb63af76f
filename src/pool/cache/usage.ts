import { UNIT } from "../../heap/block.ts";

/** The live buffers of one size class. Bytes are kept as units and padding, which V8 adds as small integers. */
export class Tally {
  allocations = 0;
  frees = 0;
  units = 0;
  /** Bytes in those units that were not asked for. */
  padding = 0;

  get buffers(): number {
    return this.allocations - this.frees;
  }

  get requestedBytes(): number {
    return this.units * UNIT - this.padding;
  }

  remove(units: number, padding: number): void {
    this.frees++;
    this.units -= units;
    this.padding -= padding;
  }
}

/** Counts live buffers, and their peaks. */
export class Usage {
  readonly small = new Tally();
  readonly large = new Tally();
  peakUnits = 0;
  peakRequestedBytes = 0;
  /** Up to this many live units, neither peak can have risen. */
  #belowPeaks = 0;
  #earlierPeakUnits = 0;

  add(tally: Tally, units: number, padding: number): void {
    tally.allocations++;
    tally.units += units;
    tally.padding += padding;
    if (this.small.units + this.large.units > this.#belowPeaks) this.#raisePeaks();
  }

  #raisePeaks(): void {
    this.peakUnits = Math.max(this.peakUnits, this.units);
    this.peakRequestedBytes = Math.max(this.peakRequestedBytes, this.requestedBytes);
    this.#belowPeaks = Math.floor(this.peakRequestedBytes / UNIT);
  }

  get allocations(): number {
    return this.small.allocations + this.large.allocations;
  }

  get units(): number {
    return this.small.units + this.large.units;
  }

  get requestedBytes(): number {
    return this.small.requestedBytes + this.large.requestedBytes;
  }

  /** The most bytes ever live, and no less than with `moreUnits` now. Resetting the statistics does not lower it. */
  highWaterBytes(moreUnits = 0): number {
    return Math.max(this.#earlierPeakUnits, this.peakUnits, this.units + moreUnits) * UNIT;
  }

  resetPeaks(): void {
    this.#earlierPeakUnits = this.highWaterBytes() / UNIT;
    this.peakUnits = this.peakRequestedBytes = 0;
    this.#raisePeaks();
  }

  /** Closing the pool ends every buffer. */
  clear(): void {
    for (const tally of [this.small, this.large]) {
      tally.frees = tally.allocations;
      tally.units = tally.padding = 0;
    }
  }
}
