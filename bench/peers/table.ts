import { formatTable } from "../../src/util/table.ts";
import { geometricMean, NAMES, type Result } from "./result.ts";

interface Metric {
  readonly title: string;
  readonly digits: number;
  value(result: Result): number | undefined;
}

export const WHOLE_RUN: Metric = { title: "Whole run, ms", digits: 1, value: (r) => r.totalMs };
export const RESERVE: Metric = { title: "Reserve over live", digits: 3, value: (r) => r.reserve };

const METRICS: readonly Metric[] = [
  WHOLE_RUN,
  { title: "First fifth, ms", digits: 1, value: (r) => r.startMs },
  { title: "The rest, ns an operation", digits: 0, value: (r) => r.restNs },
  RESERVE,
  { title: "Driver's part of the first fifth, ms", digits: 1, value: (r) => r.startDriverMs },
  { title: "Driver's part of the rest, ns an operation", digits: 1, value: (r) => r.restDriverNs },
  { title: "Least free memory, over live", digits: 3, value: (r) => r.fitRatio },
];

function valueOf(metric: Metric, result: Result | undefined): number | undefined {
  return result && metric.value(result) || undefined;
}

/** A peer's mean over the logs, if it has the figure for every one. */
export function meanOf(metric: Metric, results: readonly Result[], peer: string): number | undefined {
  const values = results.filter((r) => r.peer === peer).flatMap((result) => valueOf(metric, result) ?? []);
  if (values.length < new Set(results.map((r) => r.trace)).size) return undefined;
  return geometricMean(values);
}

export function peersIn(results: readonly Result[]): string[] {
  return Object.keys(NAMES).filter((peer) => results.some((r) => r.peer === peer));
}

export function formatResults(results: readonly Result[]): string {
  const peers = peersIn(results);
  const traces = [...new Set(results.map((r) => r.trace))];
  const rows = [["", ...peers.map((peer) => NAMES[peer])]];
  for (const metric of METRICS.filter((metric) => results.some((r) => valueOf(metric, r) !== undefined))) {
    const row = (name: string, value: (peer: string) => number | undefined) =>
      rows.push([name, ...peers.map((peer) => value(peer)?.toFixed(metric.digits) ?? "-")]);
    row(metric.title, (peer) => meanOf(metric, results, peer));
    for (const trace of traces) {
      row(`  ${trace}`, (peer) => valueOf(metric, results.find((r) => r.peer === peer && r.trace === trace)));
    }
  }
  return `${formatTable(rows)}\n\nEach heading's row is the geometric mean over the logs.\n` +
    "The native allocators take a lock on every call, which a pool on one JavaScript thread does not need.";
}
