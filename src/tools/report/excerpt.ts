// Cuts an allocation table down to a size that a browser opens quickly, however long the recording.
import {
  type AllocationTable,
  type Levels,
  type Ranges,
  rowsDuring,
  selectRows,
} from "../analysis/allocation_table.ts";
import type { PageData } from "./data.ts";

/** The table and the map cover this many events. The chart covers all. */
const DETAILED_EVENTS = 2_000_000;
/** Outside those, the chart has this many points, which is more than a screen has columns. */
const SPARSE_POINTS = 10_000;

/** Every row from `first` to `last`, and elsewhere the one with most live in each stretch, so that no spike is lost. */
function sparseRows({ live }: Levels, first: number, last: number): number[] {
  const rows: number[] = [];
  const stretch = Math.ceil(live.length / SPARSE_POINTS);
  let stretchEnd = 0;
  for (let row = 0; row < live.length; row++) {
    if (row === 0 || row === live.length - 1 || (row >= first && row <= last)) {
      rows.push(row);
      stretchEnd = 0;
    } else if (row >= stretchEnd) {
      rows.push(row);
      stretchEnd = row + stretch;
    } else if (live[row] > live[rows.at(-1)!]) rows[rows.length - 1] = row;
  }
  return rows;
}

/** Most of the detail goes to what led up to the `focus`. */
export function excerpt(
  table: AllocationTable,
  focus: number,
  events = DETAILED_EVENTS,
): Pick<PageData, "table" | "detailed"> {
  const last = Math.min(table.lastMoment, Math.max(events, focus + Math.floor(events / 4)));
  const first = Math.max(0, last - events);
  const during = <T extends Ranges>(columns: T): T => selectRows(columns, rowsDuring(columns, first, last));
  return {
    detailed: [first, last],
    table: {
      ...table,
      blocks: during(table.blocks),
      segments: during(table.segments),
      graphMemory: during(table.graphMemory),
      levels: selectRows(table.levels, sparseRows(table.levels, first, last)),
    },
  };
}
