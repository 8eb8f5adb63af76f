// The top of the page, which stays the same at every moment: the verdict, the peaks and the notes.
import type { RecordedCause } from "../../analysis/advice.ts";
import { levelAt } from "../../analysis/allocation_table.ts";
import { hasStacks, RECORD_STACKS } from "../../analysis/gaps.ts";
import type { Origin } from "../../analysis/recording.ts";
import { counted, formatCount } from "../../../util/table.ts";
import { MiB } from "../../../util/size.ts";
import { formatTime } from "../../../util/timing.ts";
import type { PageData } from "../data.ts";
import { byId, element, fill, prose } from "./dom.ts";
import type { View } from "./view.ts";

const ORIGINS: Record<Origin, string> = {
  gpupool: "A gpupool snapshot",
  pytorch: "A PyTorch snapshot",
  profiler: "A PyTorch profiler trace",
  log: "An allocation log",
};

const CAUSES: Record<RecordedCause, string> = {
  "live-data": "too much live data",
  "limit": "a limit was reached",
  "budget": "a budget was used up",
  "fragmentation": "fragmentation",
  "pending": "pending frees",
  "graphs": "memory that graphs hold",
  "rounding": "rounding",
  "other-process": "another process",
  "unknown": "cause not recorded",
};

function showVerdict({ failure, failureCount }: PageData): void {
  if (failure === undefined) return;
  const { cause, recovered, text, advice } = failure;
  const verdict = byId("verdict");
  const earlier = failureCount - 1;
  verdict.hidden = false;
  verdict.classList.toggle("recovered", recovered);
  fill(
    verdict,
    element("h2", {}, `${recovered ? "Recovered from a failed request" : "Out of memory"}: ${CAUSES[cause]}`),
    element("p", {}, text, earlier > 0 && ` ${counted(earlier, "request")} had failed before this one.`),
    element("ul", { ariaLabel: "What to try" }, ...advice.map((line) => element("li", {}, ...prose(line)))),
  );
}

function showFigures(view: View): void {
  const { peakLiveBytes, peakReservedBytes, fit, table } = view.data;
  const [live, reserved] = table.lastMoment > 0 ? ["Peak live", "Peak reserved"] : ["Live", "Reserved"];
  const estimate = table.reserve === "estimate" ? " (estimate)" : "";
  const figure = (name: string, value: string) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  // The two peaks may be far apart, so this is for one moment: the one that the page opens at.
  const level = levelAt(table.levels, view.data.openingMoment);
  const ratio = table.levels.reserved[level] / table.levels.live[level];
  const when = table.failures.length > 0 ? ", at the failure" : table.lastMoment > 0 ? ", at the peak" : "";
  document.body.classList.toggle("exact", view.choices.exact);
  fill(
    byId("figures"),
    figure(live, view.size(peakLiveBytes)),
    figure(reserved + estimate, view.size(peakReservedBytes)),
    ratio < Infinity && figure(`Reserved over live${when}${estimate}`, `${ratio.toFixed(2)}×`),
    fit?.bytes !== undefined && figure("Fits in (simulated)", `${formatCount(fit.bytes / MiB)} MiB`),
  );
}

export function showSummary(view: View): void {
  const { title, notes, fit, table, detailed: [first, last] } = view.data;
  const { origin, lastMoment, levels } = table;
  const seconds = levels.seconds.at(-1)!;
  const duration = seconds > 0 ? ` over ${formatTime(1000 * seconds)}` : "";
  const events = lastMoment > 0 ? `of ${counted(lastMoment, "event")}${duration}` : "with no history";
  const part = `The table and the map cover events ${formatCount(first)} to ${formatCount(last)}. ` +
    "The rest of the chart is hatched.";
  document.title = byId("title").textContent = title;
  byId("source").textContent = `${ORIGINS[origin]} ${events}.`;
  fill(
    byId("notes"),
    fit && element("p", {}, fit.text, " ", fit.command && element("code", { id: "command" }, fit.command)),
    !hasStacks(table) && lastMoment > 0 && element("p", {}, ...prose(RECORD_STACKS[origin])),
    ...notes.map((note) => element("p", {}, note)),
    last - first < lastMoment && element("p", {}, part),
  );
  showVerdict(view.data);
  view.follow(() => showFigures(view));
}
