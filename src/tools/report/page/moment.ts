// The controls that choose a moment, and the heading that says what the reserve was made of then.
import { callSite, formatFrame } from "../../analysis/call_site.ts";
import { diagnose } from "../../analysis/diagnosis.ts";
import { FILLS } from "../../analysis/layout.ts";
import { type AllocationTable, levelAt } from "../../analysis/allocation_table.ts";
import { counted, formatCount } from "../../../util/table.ts";
import { formatTime } from "../../../util/timing.ts";
import { FILL_NAMES, legendEntry } from "./colours.ts";
import { byId, element, fill, setEnabled } from "./dom.ts";
import type { View } from "./view.ts";

/** Such as "event 1,200, at 532.00 ms". */
export function nameMoment({ levels }: AllocationTable, moment: number): string {
  const seconds = levels.seconds[levelAt(levels, moment)];
  const time = seconds > 0 ? `, at ${formatTime(1000 * seconds)}` : "";
  return moment === 0 ? "the start" : `event ${formatCount(moment)}${time}`;
}

/** Makes a button go to a moment, for as long as there is one that the page has the details of. */
function goesTo(view: View, button: HTMLElement, target: () => number | undefined): void {
  const [first, last] = view.data.detailed;
  const reachable = (moment = target()) => moment !== undefined && moment >= first && moment <= last;
  button.onclick = () => {
    if (reachable()) view.choose({ moment: target() });
  };
  view.follow(() => setEnabled(button, reachable()));
}

function addPlaces(view: View): void {
  const { peakMoment, detailed: [first, last], table: { failures, lastMoment } } = view.data;
  const places: Record<string, () => number | undefined> = {
    [first === 0 ? "Start" : "Earliest"]: () => first,
    "Peak": () => peakMoment,
    ...failures.length === 1 && { "Failure": () => failures[0].moment },
    ...failures.length > 1 && {
      "Previous failure": () => failures.findLast(({ moment }) => moment < view.choices.moment)?.moment,
      "Next failure": () => failures.find(({ moment }) => moment > view.choices.moment)?.moment,
    },
    [last === lastMoment ? "End" : "Latest"]: () => last,
  };
  for (const [name, target] of Object.entries(places)) {
    goesTo(view, byId("places").appendChild(element("button", {}, name)), target);
  }
}

export function addMomentControls(view: View): void {
  const slider = byId<HTMLInputElement>("slider");
  const compare = byId("compare");
  addPlaces(view);
  goesTo(view, byId("step-back"), () => view.choices.moment - 1);
  goesTo(view, byId("step-on"), () => view.choices.moment + 1);
  [slider.min, slider.max] = view.data.detailed.map(String);
  slider.oninput = () => view.choose({ moment: slider.valueAsNumber });
  compare.onclick = () => {
    const { baseline, moment } = view.choices;
    view.choose({ baseline: baseline === undefined ? moment : undefined });
  };
  view.follow(() => {
    slider.valueAsNumber = view.choices.moment;
    slider.ariaValueText = nameMoment(view.table, view.choices.moment);
    compare.textContent = view.choices.baseline === undefined ? "Compare from here" : "Stop comparing";
  });
}

function showFailure({ table, layout }: View): void {
  const failure = table.failures.find(({ moment }) => moment === layout.moment);
  const line = byId("failure-here");
  line.hidden = failure === undefined;
  if (failure === undefined) return;
  const { text, recovered } = diagnose(table, failure, layout);
  const frame = callSite(table.sites[failure.site].frames);
  // The top of the page has already explained the last one.
  const what = failure === table.failures.at(-1) ? "The request failed here." : text;
  line.classList.toggle("recovered", recovered);
  fill(line, what, frame && " It came from ", frame && element("code", {}, formatFrame(frame)));
}

export function showMoment(view: View): void {
  view.follow(() => {
    const { table, layout } = view;
    const { bytes, moment } = layout;
    const when = table.lastMoment === 0 ? "When it was taken" : `At ${nameMoment(table, moment)}`;
    const buffers = Number.isNaN(layout.liveBuffers) ? "" : ` in ${counted(layout.liveBuffers, "buffer")}`;
    const estimate = table.reserve === "estimate" ? " (estimate)" : "";
    byId("moment").textContent = `${when}: ${view.size(bytes.live)} live${buffers}`;
    const segments = `, in ${counted(layout.segments.length, "segment")}; largest hole ${
      view.size(layout.largestHole)
    }`;
    const reserved = `${view.size(layout.reservedBytes)} reserved${table.reserve === "segments" ? segments : ""}`;
    fill(
      byId("breakdown"),
      ...FILLS.filter((fill) => fill !== "live" && (bytes[fill] > 0 || fill === "hole"))
        .map((fill) => legendEntry(fill, FILL_NAMES[fill] + (fill === "hole" ? estimate : ""), view.size(bytes[fill]))),
      element("span", { className: "dim" }, reserved + estimate),
    );
    showFailure(view);
  });
}
