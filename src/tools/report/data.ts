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
  /** The allocation table may have only the last of them. */
  readonly failureCount: number;
  readonly detailed: readonly [first: number, last: number];
  /** What a replay on `expandable` found, or how to run one. */
  readonly fit?: { readonly bytes?: number; readonly text: string };
}

export const COLUMN_TYPES = { Float64Array, Float32Array, Int32Array, Uint16Array, Uint8Array };

/** A typed array, as base64 of gzip of its planes. */
export interface PackedColumn {
  readonly type: keyof typeof COLUMN_TYPES;
  readonly data: string;
}

export interface PackedData extends Omit<PageData, "table"> {
  readonly table: Omit<AllocationTable, "blocks" | "segments" | "graphMemory" | "levels" | "sites">;
  readonly tables: Record<string, Record<string, PackedColumn>>;
  /** Stacks share most of their frames, so each frame is there once. */
  readonly frames: readonly Frame[];
  readonly sites: readonly { readonly label: string; readonly frames: readonly number[] }[];
}
