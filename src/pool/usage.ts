import { UNIT } from "../heap/block.ts";
import type { SizeClassStats } from "../insight/stats.ts";
import { MiB } from "../size.ts";

/** Requests under this size go to the small pool. */
export const SMALL_BYTES = MiB;

/** Counts live buffers. Only totals and the small share are kept, since each field costs time on every call. */
export class Usage {
  requested = 0;
  peakRequested = 0;
  units = 0;
  peakUnits = 0;
  allocations = 0;
  #frees = 0;
  #smallRequested = 0;
  #smallUnits = 0;
  #smallBuffers = 0;
  #earlierPeakUnits = 0;

  add(bytes: number, units: number): void {
    this.allocations++;
    if ((this.requested += bytes) > this.peakRequested) this.peakRequested = this.requested;
    if ((this.units += units) > this.peakUnits) this.peakUnits = this.units;
    if (bytes < SMALL_BYTES) {
      this.#smallRequested += bytes;
      this.#smallUnits += units;
      this.#smallBuffers++;
    }
  }

  remove(bytes: number, units: number): void {
    this.#frees++;
    this.requested -= bytes;
    this.units -= units;
    if (bytes < SMALL_BYTES) {
      this.#smallRequested -= bytes;
      this.#smallUnits -= units;
      this.#smallBuffers--;
    }
  }

  get liveBuffers(): number {
    return this.allocations - this.#frees;
  }

  /** The peak once a request is served. It spans the pool's life, so that resetting statistics changes no placement. */
  highWaterBytes(requestUnits: number): number {
    return Math.max(this.#earlierPeakUnits, this.peakUnits, this.units + requestUnits) * UNIT;
  }

  resetPeaks(): void {
    this.#earlierPeakUnits = this.highWaterBytes(0) / UNIT;
    this.peakRequested = this.requested;
    this.peakUnits = this.units;
  }

  /** Closing the pool ends every buffer. */
  clear(): void {
    this.#frees = this.allocations;
    this.requested =
      this.units =
      this.#smallRequested =
      this.#smallUnits =
      this.#smallBuffers =
        0;
  }

  bySize(reservedBytes: number, smallReservedBytes: number): { small: SizeClassStats; large: SizeClassStats } {
    const small = {
      requestedBytes: this.#smallRequested,
      allocatedBytes: this.#smallUnits * UNIT,
      reservedBytes: smallReservedBytes,
      liveBuffers: this.#smallBuffers,
    };
    const large = {
      requestedBytes: this.requested - small.requestedBytes,
      allocatedBytes: this.units * UNIT - small.allocatedBytes,
      reservedBytes: reservedBytes - small.reservedBytes,
      liveBuffers: this.liveBuffers - small.liveBuffers,
    };
    return { small, large };
  }
}
