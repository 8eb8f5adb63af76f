import { formatTable } from "../../src/util/table.ts";
import { geometricMean, NAMES, type Result } from "./result.ts";

interface Metric {
  readonly title: string;
  readonly digits: number;
  /** For figures that may be 0, which have no geometric mean. */
  readonly count?: boolean;
  value(result: Result): number | undefined;
}

export const WARM: Metric = { title: "Warm, ns per operation", digits: 1, value: (r) => r.warmNsPerOp };
export const RESERVE: Metric = {
  title: "Reserve over live, 50 passes or more",
  digits: 3,
  value: (r) => r.finalReserved / r.peakLive,
};

const METRICS: readonly Metric[] = [
  WARM,
  { title: "Warm, reading .pointer", digits: 1, value: (r) => r.pointerNsPerOp },
  { title: "Passes 2 to 8, ns per operation", digits: 1, value: (r) => r.earlyNsPerOp },
  { title: "Reserve over live, pass 1", digits: 3, value: (r) => r.peakReserved / r.peakLive },
  RESERVE,
  { title: "First pass, ms", digits: 0, value: (r) => r.firstPassMs },
  { title: "Warm driver calls per 100", digits: 2, count: true, value: (r) => r.callsPer100 },
  { title: "Least free memory for 6 passes, over live", digits: 3, value: (r) => r.fitRatio },
  { title: "Pass 6 in that, ms", digits: 0, value: (r) => r.tightPassMs },
  { title: "Pass 6 at limit 1.015, ms", digits: 0, value: (r) => r.msAt1015 },
  { title: "Pass 6 at limit 1.03, ms", digits: 0, value: (r) => r.msAt103 },
  { title: "Pass 6 at limit 1.3, ms", digits: 0, value: (r) => r.msAt13 },
];

function valueOf(metric: Metric, result: Result | undefined): number | undefined {
  const value = result && metric.value(result);
  return value || (metric.count && value === 0) ? value : undefined;
}

/** A peer's mean over the logs, if it has the figure for every one. */
export function meanOf(metric: Metric, results: readonly Result[], peer: string): number | undefined {
  const values = results.filter((r) => r.peer === peer).flatMap((result) => valueOf(metric, result) ?? []);
  if (values.length < new Set(results.map((r) => r.trace)).size) return undefined;
  return metric.count ? values.reduce((a, b) => a + b) / values.length : geometricMean(values);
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
    if (metric === WARM) {
      const ours = meanOf(WARM, results, "mempool") ?? NaN;
      row("  as a multiple of gpupool's", (peer) => (meanOf(WARM, results, peer) ?? NaN) / ours || undefined);
    }
    for (const trace of traces) {
      row(`  ${trace}`, (peer) => valueOf(metric, results.find((r) => r.peer === peer && r.trace === trace)));
    }
  }
  return `${
    formatTable(rows)
  }\n\nEach heading's row is the geometric mean over the logs; for counts, the plain mean.\n` +
    "The native allocators take a lock on every call, which a pool on one JavaScript thread does not need.";
}
