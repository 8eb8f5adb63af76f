// What the page is given, and how that is packed into it.
import type { Analysis } from "../analysis/analysis.ts";
import type { AllocationTable } from "../analysis/allocation_table.ts";
import type { Frame } from "../analysis/recording.ts";

export interface PageData extends Analysis {
  readonly title: string;
  readonly notes: readonly string[];
  /** Its blocks are in address order, and only those of the `detailed` moments. Outside those its levels are sparse. */
  readonly table: AllocationTable;
  /** The last failure, or else the peak. */
  readonly openingMoment: number;
  /** All that failed. The table may keep only the last ones. */
  readonly failureCount: number;
  readonly detailed: readonly [first: number, last: number];
  /** What a replay on `expandable` found, or how to run one. */
  readonly fit?: {
    readonly bytes?: number;
    /** Whether the memory that a fatal request had would have been enough. */
    readonly enough?: boolean;
    readonly text: string;
    readonly command?: string;
  };
}

export const COLUMN_TYPES = { Float64Array, Float32Array, Int32Array, Uint16Array, Uint8Array };

/** A typed array, as base64 of gzip of its planes. */
export interface PackedColumn {
  readonly type: keyof typeof COLUMN_TYPES;
  readonly data: string;
}

/** The page's JSON. Each typed array in `data` is a `PackedColumn`, and its table has no sites. */
export interface PackedData {
  readonly data: PageData;
  /** Stacks share most of their frames, so each frame is there once. */
  readonly frames: readonly Frame[];
  readonly sites: readonly { readonly label: string; readonly frames: readonly number[] }[];
}
