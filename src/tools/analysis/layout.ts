// What lay where at one moment.
import { type AllocationTable, isRemainder, levelAt, rowsDuring, Use } from "./allocation_table.ts";

/** What a byte of the reserve can be. Only a "hole" can serve a request. */
export const FILLS = ["live", "rounding", "pending", "graphs", "hole"] as const;
export type Fill = typeof FILLS[number];

const FILL_OF_USE: Record<number, Fill> = { [Use.live]: "live", [Use.pending]: "pending", [Use.graph]: "graphs" };

/** Called for each piece of a segment. `block` and `segment` are rows of the allocation table; -1 is no block. */
export type Visitor = (fill: Fill, address: number, bytes: number, block: number, segment: number) => void;

export class Layout {
  readonly moment: number;
  /** Rows of the allocation table, in address order. */
  readonly blocks: Int32Array;
  readonly segments: Int32Array;
  readonly bytes: Readonly<Record<Fill, number>>;
  readonly reservedBytes: number;
  /** NaN if the file does not say. */
  readonly liveBuffers: number;
  readonly #table: AllocationTable;
  /** Set by `visit`, which passes every hole anyway. */
  #largestHole: number | undefined;

  constructor(table: AllocationTable, moment: number) {
    const { blocks, levels } = table;
    const level = levelAt(levels, moment);
    this.#table = table;
    this.moment = moment;
    this.blocks = rowsDuring(blocks, moment);
    this.segments = rowsDuring(table.segments, moment);
    this.reservedBytes = levels.reserved[level];

    let rounding = 0;
    let liveBuffers = 0;
    for (let i = 0; i < this.blocks.length; i++) {
      const row = this.blocks[i];
      rounding += blocks.rounding[row];
      if (blocks.use[row] === Use.live) liveBuffers += isRemainder(table, row) ? NaN : 1;
    }
    const live = levels.live[level];
    const pending = levels.pending[level];
    const graphs = levels.graphs[level];
    // A sleeping pool has buffers, but no reserve.
    const hole = Math.max(0, this.reservedBytes - live - rounding - pending - graphs);
    this.bytes = { live, rounding, pending, graphs, hole };
    this.liveBuffers = liveBuffers;
  }

  get largestHole(): number {
    if (this.#largestHole === undefined) this.visit(() => {});
    return this.#largestHole!;
  }

  /** Goes through every segment from end to end. */
  visit(visitor: Visitor): void {
    const { segments, blocks: { address, bytes, rounding, use } } = this.#table;
    const rows = this.blocks;
    const visitFree = this.#freeVisitor(visitor);
    let next = 0;
    this.#largestHole = 0;
    for (const segment of this.segments) {
      let at = segments.address[segment];
      const end = at + segments.bytes[segment];
      // In a damaged file, blocks may overlap each other or the segment's ends.
      for (; next < rows.length && address[rows[next]] < end; next++) {
        const row = rows[next];
        const start = Math.max(at, address[row]);
        const stop = Math.min(end, address[row] + bytes[row]);
        if (address[row] < 0 || stop < start) continue;
        if (start > at) visitFree(at, start, segment);
        if (stop > start) visitor(FILL_OF_USE[use[row]], start, stop - start, row, segment);
        at = Math.min(end, stop + rounding[row]);
        if (at > stop) visitor("rounding", stop, at - stop, row, segment);
      }
      if (end > at) visitFree(at, end, segment);
    }
  }

  /** Splits free ranges, which must come in address order, into holes and graph memory. */
  #freeVisitor(visitor: Visitor): (start: number, end: number, segment: number) => void {
    const { graphMemory, graphMemory: { address, bytes } } = this.#table;
    const rows = rowsDuring(graphMemory, this.moment);
    let next = 0;
    return (at, end, segment) => {
      while (at < end) {
        while (next < rows.length && address[rows[next]] + bytes[rows[next]] <= at) next++;
        const from = next < rows.length ? address[rows[next]] : Infinity;
        const inside = from <= at;
        const stop = Math.min(end, inside ? from + bytes[rows[next]] : from);
        visitor(inside ? "graphs" : "hole", at, stop - at, -1, segment);
        if (!inside && stop - at > this.#largestHole!) this.#largestHole = stop - at;
        at = stop;
      }
    };
  }
}
