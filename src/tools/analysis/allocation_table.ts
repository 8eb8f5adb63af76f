// A recording as stretches of time, so that any moment can be looked up without playing the events before it. Moment 0
// is the state in which the recording began, and each event makes the next.
import { partitionPoint } from "../../util/search.ts";
import { type Origin, type RecordedFailure, REMAINDER_ADDRESS, type Site } from "./recording.ts";

/** The `until` of what is still there at the end. */
export const FOREVER = 2 ** 31 - 1;

/** What takes up a block: a live buffer, or a freed one that another stream or a graph may still use. */
export const Use = { live: 0, pending: 1, graph: 2 } as const;

/** Each row is there at the moments from `since` up to, but not at, `until`. */
export type Ranges = {
  readonly address: Float64Array;
  readonly bytes: Float64Array;
  readonly since: Int32Array;
  readonly until: Int32Array;
};

/** A block's size is its `bytes` and its `rounding` together. A negative address is one that is not known. */
export type Blocks = Ranges & {
  readonly rounding: Float64Array;
  readonly use: Uint8Array;
  readonly site: Int32Array;
  readonly stream: Uint16Array;
};

/** Totals in bytes, in order of time. */
export type Levels = {
  readonly moment: Int32Array;
  readonly live: Float64Array;
  readonly pending: Float64Array;
  /** Freed blocks that graphs hold, and the unused part of graph memory. */
  readonly graphs: Float64Array;
  readonly reserved: Float64Array;
  /** Since the first event, or NaN. */
  readonly seconds: Float32Array;
};

export interface FailedRequest extends RecordedFailure {
  readonly moment: number;
  readonly bytes: number;
  readonly site: number;
  /** The peaks up to then. */
  readonly peakLiveBytes: number;
  readonly peakReservedBytes: number;
  /** The sum of all the allocations after it. */
  laterBytes: number;
}

/** Whether later allocations add up to the failed request. Any less could be just an error handler's. */
export function wasSurvived({ laterBytes, bytes }: FailedRequest): boolean {
  return laterBytes >= bytes;
}

export interface AllocationTable {
  readonly origin: Origin;
  /** What the file gives of the reserve. The rest is estimated from the addresses used so far. */
  readonly reserve: "segments" | "total" | "estimate";
  readonly expandable: boolean;
  readonly lastMoment: number;
  readonly blocks: Blocks;
  readonly segments: Ranges;
  /** The parts of the segments that are for graphs alone. */
  readonly graphMemory: Ranges;
  readonly levels: Levels;
  readonly failures: readonly FailedRequest[];
  readonly sites: readonly Site[];
  readonly streams: readonly string[];
}

/** Whether a block stands for any number of buffers from before the recording. */
export function isRemainder({ origin, blocks }: AllocationTable, row: number): boolean {
  return blocks.address[row] === REMAINDER_ADDRESS && origin === "profiler";
}

export type Column = Float64Array | Float32Array | Int32Array | Uint16Array | Uint8Array;

/** A table with only some of its rows, in the order given. */
export function selectRows<T extends Record<string, Column>>(table: T, rows: ArrayLike<number>): T {
  const columns = Object.entries(table).map(([name, column]) => {
    const selected = column.slice(0, rows.length);
    for (let i = 0; i < rows.length; i++) selected[i] = column[rows[i]];
    return [name, selected];
  });
  return Object.fromEntries(columns);
}

/** The rows that are there at any moment from `first` to `last`, in address order. */
export function rowsDuring({ address, since, until }: Ranges, first: number, last = first): Int32Array {
  const rows = new Int32Array(since.length);
  let count = 0;
  let sorted = true;
  let lastAddress = -Infinity;
  for (let row = 0; row < since.length; row++) {
    if (since[row] > last || until[row] <= first) continue;
    sorted &&= lastAddress <= address[row];
    lastAddress = address[row];
    rows[count++] = row;
  }
  const found = rows.subarray(0, count);
  return sorted ? found : found.sort((a, b) => address[a] - address[b]);
}

/** The first row of `levels` that is at or after a moment. */
export function levelAt(levels: Levels, moment: number): number {
  return partitionPoint(levels.moment, (at) => at < moment);
}
