// What lay where at one moment.
import { type Ledger, levelAt, rowsDuring, Use } from "./ledger.ts";

/** What a byte of the reserve can be. All but "live" and "hole" are memory that no buffer has and no request can get. */
export const FILLS = ["live", "rounding", "pending", "graphs", "hole"] as const;
export type Fill = typeof FILLS[number];

const FILL_OF_USE: Record<number, Fill> = { [Use.live]: "live", [Use.pending]: "pending", [Use.graph]: "graphs" };

/** Hears of one piece of a segment. `block` is its row of the ledger's blocks, or -1, and `segment` a row too. */
export type Visitor = (fill: Fill, address: number, bytes: number, block: number, segment: number) => void;

export class Layout {
  readonly moment: number;
  /** Rows of the ledger, in address order. */
  readonly blocks: readonly number[];
  readonly segments: readonly number[];
  readonly bytes: Readonly<Record<Fill, number>>;
  readonly reservedBytes: number;
  readonly liveBuffers: number;
  readonly largestHole: number;
  readonly #ledger: Ledger;

  constructor(ledger: Ledger, moment: number) {
    const { blocks, levels } = ledger, level = levelAt(levels, moment);
    this.#ledger = ledger;
    this.moment = moment;
    this.blocks = rowsDuring(blocks, moment);
    this.segments = rowsDuring(ledger.segments, moment);
    this.reservedBytes = levels.reserved[level];

    let rounding = 0, liveBuffers = 0, largestHole = 0;
    for (const row of this.blocks) {
      rounding += blocks.rounding[row];
      if (blocks.use[row] === Use.live) liveBuffers++;
    }
    this.visit((fill, _address, bytes) => {
      if (fill === "hole" && bytes > largestHole) largestHole = bytes;
    });
    const live = levels.live[level], pending = levels.pending[level], graphs = levels.graphs[level];
    // A sleeping pool has buffers, but no reserve.
    const hole = Math.max(0, this.reservedBytes - live - rounding - pending - graphs);
    this.bytes = { live, rounding, pending, graphs, hole };
    this.liveBuffers = liveBuffers;
    this.largestHole = largestHole;
  }

  /** Goes through every segment from end to end. */
  visit(visitor: Visitor): void {
    const { blocks, segments, graphMemory } = this.#ledger, dedicated = rowsDuring(graphMemory, this.moment);
    let at = 0, end = 0, segment = 0, nextBlock = 0, nextDedicated = 0;

    function advance(fill: Fill, to: number, block: number): void {
      if (to > end) to = end;
      if (to <= at) return;
      visitor(fill, at, to - at, block, segment);
      at = to;
    }

    function advanceOverFree(to: number): void {
      for (; nextDedicated < dedicated.length; nextDedicated++) {
        const row = dedicated[nextDedicated], start = graphMemory.address[row], stop = start + graphMemory.bytes[row];
        advance("hole", Math.min(start, to), -1);
        advance("graphs", Math.min(stop, to), -1);
        if (stop > to) return;
      }
      advance("hole", to, -1);
    }

    for (segment of this.segments) {
      at = segments.address[segment];
      end = at + segments.bytes[segment];
      for (; nextBlock < this.blocks.length && blocks.address[this.blocks[nextBlock]] < end; nextBlock++) {
        const row = this.blocks[nextBlock], address = blocks.address[row], stop = address + blocks.bytes[row];
        if (address < 0) continue;
        advanceOverFree(address);
        advance(FILL_OF_USE[blocks.use[row]], stop, row);
        advance("rounding", stop + blocks.rounding[row], row);
        // In a damaged file, a buffer may run on into the next segment.
        if (stop > end) break;
      }
      advanceOverFree(end);
    }
  }
}
