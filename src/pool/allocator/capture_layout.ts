// Where one capture's temporaries lie in graph memory: in the best hole, or above all that went before, or, if
// that would waste the holes, in their pages lent side by side.
import { type Block, leftOf, listOf, NONE, offsetOf, TAKEN, UNIT, unitsOf } from "../../heap/block.ts";
import { carve, coalesce, split } from "../../heap/heap.ts";
import { addressOf } from "../../heap/region.ts";
import type { Lane } from "../cache/lane.ts";
import type { Arena } from "../growth/pages/arena.ts";
import { type Loans, SLACK } from "../growth/pages/loans.ts";
import { freePagesOn, Range, totalLength } from "../growth/pages/range.ts";
import type { Placement } from "./request.ts";
import { Temporaries } from "./temporaries.ts";

class GraphRange extends Range {
  override readonly reusable = false;
}

export class CaptureLayout {
  readonly temporaries = new Temporaries(true);
  readonly #arena: Arena;
  readonly #loans: Loans;
  readonly #range: Range;
  /** The addresses that the capture has not reached. */
  #top: Block;
  #peakBytes = 0;
  #lends = true;

  constructor(arena: Arena) {
    const range = this.#range = new GraphRange(arena.mapping);
    this.#arena = arena;
    this.#loans = arena.openLoans();
    this.#top = range.first;
    arena.blocksInUse = () => range.blocks().filter((block) => listOf(block) === TAKEN && block !== this.#top);
  }

  /** The bytes of its live buffers. */
  get liveBytes(): number {
    return offsetOf(this.#top) * UNIT - this.temporaries.bytes;
  }

  placementOf(lane: Lane, units: number): Placement {
    const { temporaries } = this;
    return {
      arena: this.#arena,
      end: () => {
        if (temporaries.find(lane, "large", units) !== NONE) return 0;
        const onTop = this.#endOnTop(lane, units);
        this.#peakBytes = Math.max(this.#peakBytes, this.liveBytes + units * UNIT);
        return this.#lends && onTop > SLACK * this.#peakBytes ? Math.min(onTop, this.#endIfLent(lane, units)) : onTop;
      },
      take: () => temporaries.take(lane, "large", units) || this.#lend(lane, units) || this.#takeTop(lane, units),
    };
  }

  /** The lane's hole just below the top, or else the top. */
  #tail(lane: Lane): Block {
    const below = leftOf(this.#top);
    return listOf(below) === this.temporaries.shelfOf(lane).large ? below : this.#top;
  }

  #endOnTop(lane: Lane, units: number): number {
    return (offsetOf(this.#tail(lane)) + units) * UNIT;
  }

  /** The arena would need only what the whole pages of the other holes fall short by. */
  #endIfLent(lane: Lane, units: number): number {
    const { base, bytes, mapping } = this.#arena;
    const tail = this.#tail(lane);
    const elsewhere = freePagesOn([this.temporaries.shelfOf(lane)], UNIT).filter(({ block }) => block !== tail);
    const missing = units * UNIT - totalLength(elsewhere);
    return Math.max(bytes, mapping.boundaryAfter(addressOf(tail)) - base + missing);
  }

  /** Gives a lane the addresses up to `end`, as part of its tail. */
  #raiseTop(lane: Lane, end: number): void {
    const piece = this.#top;
    const units = end / UNIT - offsetOf(piece);
    if (units <= 0) return;
    this.#top = split(piece, units);
    this.temporaries.bytes += units * UNIT;
    coalesce(this.temporaries.shelfOf(lane).large, piece);
  }

  #lend(lane: Lane, units: number): Block {
    if (this.#endOnTop(lane, units) <= this.#arena.bytes) return NONE;
    this.#raiseTop(lane, this.#arena.bytes);
    const shelves = [this.temporaries.shelfOf(lane)];
    const block = this.#loans.reuse(shelves, units) || this.#loans.open(freePagesOn(shelves, UNIT), units);
    // There are too many views, or the driver has refused one.
    if (block === NONE) this.#lends = false;
    this.temporaries.bytes -= unitsOf(block) * UNIT;
    return block;
  }

  #takeTop(lane: Lane, units: number): Block {
    const end = this.#endOnTop(lane, units);
    if (!this.#arena.grow(end)) return NONE;
    this.#raiseTop(lane, end);
    this.temporaries.bytes -= units * UNIT;
    return carve(leftOf(this.#top), units);
  }

  /** Gives its rows back. */
  discard(): void {
    this.#arena.blocksInUse = () => [];
    this.#loans.endAll();
    this.temporaries.discard();
    this.#range.discard();
  }
}
