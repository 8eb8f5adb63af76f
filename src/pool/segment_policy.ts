// How large segments are and whom they admit. docs/architecture.md gives the reasoning.
import { MAX_UNITS, type Region, UNIT } from "../heap/block.ts";
import { MiB, roundUp } from "../size.ts";

/** A segment made for more than this takes no request under 1/PROTECTION of that, so no small survivor pins it. */
const PROTECTED_BYTES = 64 * MiB;
const PROTECTION = 256;
/** While the pool is picky, an idle segment made for more than this opens only for two thirds of that or more. */
const PICKY_BYTES = 32 * MiB;
/** How many requests may be turned away from idle segments after each rise of the peak. */
const PATIENCE = 128;
/** After this many equal requests in a row, one segment may be made for up to this many. */
const REPEATS = 8;

/** Sets whom a segment that was made for this request admits. */
export function restrict(segment: Region, requestUnits: number): void {
  if (requestUnits * UNIT > PROTECTED_BYTES) segment.leastRequest = requestUnits / PROTECTION | 0;
  if (requestUnits * UNIT > PICKY_BYTES) segment.leastOpener = requestUnits * 2 / 3 | 0;
}

export class SegmentPolicy {
  readonly #step: number;
  readonly #limit: number;
  /** Pinned memory with no limit: nothing ever makes it release a segment that it has outgrown. */
  readonly #unbounded: boolean;
  #lastRequest = 0;
  #run = 0;
  #highWater = 0;
  #patience = 0;

  constructor(step: number, limit: number, unbounded: boolean) {
    this.#step = step;
    this.#unbounded = unbounded;
    this.#limit = limit;
  }

  /** A segment's size: whole steps of the driver's where that is affordable, since the GPU loses those anyway. */
  size(bytes: number, reserved: number, highWater: number): number {
    const step = this.#step, total = reserved + bytes;
    this.#run = bytes === this.#lastRequest ? this.#run + 1 : 1;
    this.#lastRequest = bytes;
    if (total <= step || 256 * step > this.#limit || 2 * total > this.#limit) return bytes;
    // Otherwise a size that creeps upwards would leave a segment behind at every step.
    if (this.#unbounded && total > 2 * highWater) bytes *= 2;
    const waste = (size: number) => size % bytes / size;
    let best = roundUp(bytes, step);
    // Equal requests cannot use each other's remainders, so a long run of them shares a segment that they fill.
    for (let n = 2; this.#run > REPEATS && n <= REPEATS && waste(best) > 1 / 16 && n * bytes < reserved / 4; n++) {
      if (waste(roundUp(n * bytes, step)) < waste(best)) best = roundUp(n * bytes, step);
    }
    return Math.min(best, MAX_UNITS * UNIT);
  }

  /**
   * Notes a miss, and says whether to be picky from now on. Splitting an idle segment pins it, so that it cannot be
   * traded for a larger one; refusing costs driver calls. So refuse only while the peak is rising and sizes are
   * changing.
   */
  picky(miss: { highWater: number; refused: boolean; shed: boolean }): boolean {
    if (miss.refused) this.#patience--;
    if (miss.shed && miss.highWater > this.#highWater) [this.#highWater, this.#patience] = [miss.highWater, PATIENCE];
    return this.#patience > 0;
  }
}
