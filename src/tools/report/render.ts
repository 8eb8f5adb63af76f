// Writes a recording into the page, which is built from page/ beforehand.
import { gzipSync } from "node:zlib";
import { asBytes } from "../../util/bytes.ts";
import type { Analysis } from "../analysis/analysis.ts";
import type { AllocationTable, Column } from "../analysis/allocation_table.ts";
import type { Frame } from "../analysis/recording.ts";
import { formatCount } from "../../util/table.ts";
import type { PackedColumn, PackedData, PageData } from "./data.ts";
import { excerpt } from "./excerpt.ts";
import { AFTER_DATA, BEFORE_DATA } from "./page.html.ts";
import { toPlanes } from "./planes.ts";

/** A program that tries again and again can fail millions of times. */
const MOST_FAILURES = 10_000;

const RESERVE_NOTES: Record<AllocationTable["reserve"], string[]> = {
  segments: [],
  total: [
    "A trace records no streams and no segments. The map shows the addresses that its events used, and not what was there before.",
  ],
  estimate: ["This file records no segments. The reserve shown is an estimate: the addresses used so far."],
};

export interface RenderOptions extends Pick<PageData, "title" | "notes" | "fit"> {
  /** How many events the table and the map cover. */
  readonly detailedEvents?: number;
}

function packColumn(column: Column): PackedColumn {
  // The fastest level, since the planes have left little for a slower one to find.
  const packed = gzipSync(toPlanes(asBytes(column), column.BYTES_PER_ELEMENT), { level: 1 });
  return { type: column[Symbol.toStringTag], data: packed.toBase64() };
}

function pack(data: PageData): string {
  const ids = new Map<Frame, number>();
  const idOf = (frame: Frame): number => ids.get(frame) ?? ids.set(frame, ids.size).size - 1;
  const sites = data.table.sites.map(({ label, frames }) => ({ label, frames: frames.map(idOf) }));
  const packed: PackedData = { data: { ...data, table: { ...data.table, sites: [] } }, sites, frames: [...ids.keys()] };
  return JSON.stringify(packed, (_, value) => ArrayBuffer.isView(value) ? packColumn(value as Column) : value);
}

/** One page that loads nothing. Everything from the recording is in one JSON block, and is only ever shown as text. */
export function renderReport(analysis: Analysis, { title, notes, fit, detailedEvents }: RenderOptions): string {
  const { failures } = analysis.table;
  const openingMoment = failures.at(-1)?.moment ?? analysis.peakMoment;
  const { table, detailed } = excerpt(analysis.table, openingMoment, detailedEvents);
  const dropped = `Of ${formatCount(failures.length)} failures, the last ${formatCount(MOST_FAILURES)} are marked.`;
  const data: PageData = {
    ...analysis,
    title,
    notes: [...notes, ...RESERVE_NOTES[table.reserve], ...failures.length > MOST_FAILURES ? [dropped] : []],
    fit,
    table: { ...table, failures: failures.slice(-MOST_FAILURES) },
    openingMoment,
    failureCount: failures.length,
    detailed,
  };
  return BEFORE_DATA + pack(data).replaceAll("<", "\\u003c") + AFTER_DATA;
}
