// The chart of memory over time. uPlot draws it, from as many points as the screen has columns.
import uPlot from "uplot";
import type { Fill } from "../../analysis/layout.ts";
import { levelAt, type Levels } from "../../analysis/allocation_table.ts";
import { formatCount } from "../../../util/table.ts";
import { formatSize } from "../../../util/size.ts";
import { FILL_NAMES, hatching, isHatched, legendEntry, themed } from "./colours.ts";
import { byId, element, fill, setEnabled } from "./dom.ts";
import { addGestures, type Viewport } from "./gestures.ts";
import { marksOf } from "./marks.ts";
import { nameMoment } from "./moment.ts";
import { clamp, type View } from "./view.ts";

const HEIGHT = 250;
const HEADROOM = 1.04;
/** Zooming stops when this few events fill the chart. */
const LEAST_EVENTS = 4;

/** The row of `levels` that is in force at a position on the axis. */
function rowAt(levels: Levels, position: number): number {
  return clamp(levelAt(levels, Math.floor(position) + 1) - 1, 0, levels.moment.length - 1);
}

/** Stacked series, from the top one down. Each point is the highest of its column, so that no spike is lost. */
function points(levels: Levels, from: number, to: number, columns: number): uPlot.AlignedData {
  const { moment, live, pending, graphs, reserved } = levels;
  const first = rowAt(levels, from);
  const last = rowAt(levels, to);
  const series: number[][] = [[], [], [], [], []];
  const step = Math.max(1, (to - from) / columns);
  const add = (...values: number[]) => values.forEach((value, i) => series[i].push(value));
  for (let row = first; row <= last;) {
    let top = row;
    let mostPending = 0;
    let mostGraphs = 0;
    let mostReserved = 0;
    for (const end = moment[row] + step; row <= last && moment[row] < end; row++) {
      if (live[row] > live[top]) top = row;
      mostPending = Math.max(mostPending, live[row] + pending[row]);
      mostGraphs = Math.max(mostGraphs, live[row] + pending[row] + graphs[row]);
      mostReserved = Math.max(mostReserved, reserved[row]);
    }
    add(moment[top], mostReserved, mostGraphs, mostPending, live[top]);
  }
  // The last step is as wide as any other.
  add(to + 1, ...series.slice(1).map((values) => values.at(-1)!));
  return series as uPlot.AlignedData;
}

function area(name: Fill): uPlot.Series {
  return {
    paths: uPlot.paths.stepped!({ align: 1 }),
    points: { show: false },
    fill: (plot) => isHatched(name) ? hatching(plot.ctx, name) : themed(name),
    // An outline keeps a spike of one event visible.
    stroke: () => themed(name),
    width: isHatched(name) ? 0 : 1,
  };
}

function axis(label: string, more: uPlot.Axis): uPlot.Axis {
  const lines = { stroke: () => themed("line"), width: 1 };
  const font = "12px system-ui, sans-serif";
  return {
    label,
    labelSize: 18,
    font,
    labelFont: font,
    stroke: () => themed("dim"),
    grid: lines,
    ticks: lines,
    ...more,
  };
}

const WHOLE_STEPS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6, 1e7].flatMap((power) => [power, 2 * power, 5 * power]);
const BINARY_STEPS = Array.from({ length: 53 }, (_, power) => 2 ** power);

export class Chart implements Viewport {
  /** The part of the axis that is shown. Moment m is drawn from m to m + 1. */
  from = 0;
  to: number;
  readonly #view: View;
  readonly #plot: uPlot;
  readonly #marks = element("div", { className: "marks" });
  readonly #end: number;
  /** The kinds of held memory that the recording ever has. */
  readonly #held: readonly ("pending" | "graphs")[];

  constructor(view: View) {
    const box = byId("chart");
    const { peakLiveBytes, peakReservedBytes, peakMoment, table } = view.data;
    this.#view = view;
    this.to = this.#end = table.lastMoment + 1;
    this.#held = (["pending", "graphs"] as const).filter((name) => table.levels[name].some((bytes) => bytes > 0));
    box.ariaLabel = `Memory over time. Live memory peaks at ${formatSize(peakLiveBytes)}, at ` +
      `${nameMoment(table, peakMoment)}, and the ${table.reserve === "estimate" ? "estimated " : ""}reserve at ${
        formatSize(peakReservedBytes)
      }.`;
    const options: uPlot.Options = {
      width: box.clientWidth,
      height: HEIGHT,
      padding: [34, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: true, setScale: false, dist: 6 },
        bind: { dblclick: () => null },
      },
      scales: {
        x: { time: false, range: () => [this.from, this.to] },
        y: { range: (_plot, _least, most) => [0, Math.max(1, HEADROOM * most)] },
      },
      axes: [
        axis("Event", { size: 30, space: 80, incrs: WHOLE_STEPS, values: (_, ticks) => ticks.map(formatCount) }),
        axis("Memory", {
          size: 66,
          incrs: BINARY_STEPS,
          values: (_, ticks) => ticks.map((bytes) => formatSize(bytes).replace(/\.?0+ (?=.iB)/, " ")),
        }),
      ],
      series: [{}, area("hole"), area("graphs"), area("pending"), area("live")],
    };
    this.#plot = new uPlot(options, this.#points(box.clientWidth), box);
    this.#plot.over.append(this.#marks);
    addGestures(this.#plot, this);
    this.#addButtons();

    let lastMoment = view.choices.moment;
    view.follow(() => {
      const { moment } = view.choices;
      const hidden = moment + 1 <= this.from || moment >= this.to;
      if (hidden && moment !== lastMoment) this.pan(moment - (this.from + this.to) / 2);
      lastMoment = moment;
      this.#annotate();
    });
  }

  #points(columns: number): uPlot.AlignedData {
    return points(this.#view.table.levels, this.from, this.to, columns);
  }

  #addButtons(): void {
    const centre = () => clamp(this.#view.choices.moment + 0.5, this.from, this.to);
    byId("zoom-in").onclick = () => this.zoom(1 / 3, centre());
    byId("zoom-out").onclick = () => this.zoom(3, centre());
    byId("zoom-all").onclick = () => this.show(0, this.#end);
    byId("pan-left").onclick = () => this.pan((this.from - this.to) / 2);
    byId("pan-right").onclick = () => this.pan((this.to - this.from) / 2);
  }

  show(from: number, to: number): void {
    const width = Math.min(this.#end, Math.max(LEAST_EVENTS, to - from));
    this.from = clamp((from + to - width) / 2, 0, this.#end - width);
    this.to = this.from + width;
    this.redraw();
  }

  zoom(factor: number, around: number): void {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  pan(events: number): void {
    this.show(this.from + events, this.to + events);
  }

  /** Also picks up a change in the window's size or theme. */
  redraw(): void {
    const width = byId("chart").clientWidth;
    this.#plot.batch(() => {
      this.#plot.setSize({ width, height: HEIGHT });
      this.#plot.setData(this.#points(width));
    });
    this.#annotate();
  }

  #annotate(): void {
    const whole = this.to - this.from >= this.#end;
    fill(this.#marks, ...marksOf(this.#view, this.from, this.to));
    setEnabled(byId("zoom-in"), this.to - this.from > LEAST_EVENTS);
    for (const id of ["zoom-out", "zoom-all"]) setEnabled(byId(id), !whole);
    setEnabled(byId("pan-left"), this.from > 0);
    setEnabled(byId("pan-right"), this.to < this.#end);
    this.#readOut(this.#view.choices.moment);
  }

  /** A failure within `reach` of a position, or else the nearest of the highest points there. */
  #momentNear(position: number, reach: number): number {
    const { levels, levels: { moment, live }, failures } = this.#view.table;
    const distance = (at: number) => Math.max(0, at - position, position - at - 1);
    const [failure] = failures.filter(({ moment }) => distance(moment) <= reach / 2)
      .sort((a, b) => distance(a.moment) - distance(b.moment));
    if (failure !== undefined) return failure.moment;
    let best = rowAt(levels, position);
    const last = rowAt(levels, position + reach);
    for (let row = rowAt(levels, position - reach); row <= last; row++) {
      const nearer = live[row] === live[best] && distance(moment[row]) < distance(moment[best]);
      if (live[row] > live[best] || nearer) best = row;
    }
    return moment[best];
  }

  pick(position: number, reach: number): void {
    const moment = this.#momentNear(position, reach);
    const [first, last] = this.#view.data.detailed;
    if (moment >= first && moment <= last) this.#view.choose({ moment });
  }

  hover(position: number | undefined, reach: number): void {
    this.#readOut(position === undefined ? this.#view.choices.moment : this.#momentNear(position, reach));
  }

  #readOut(moment: number): void {
    const view = this.#view;
    const { levels } = view.table;
    const row = rowAt(levels, moment);
    fill(
      byId("readout"),
      legendEntry("live", FILL_NAMES.live, view.size(levels.live[row])),
      legendEntry(
        "hole",
        view.table.reserve === "estimate" ? "Reserved (estimate)" : "Reserved",
        view.size(levels.reserved[row]),
      ),
      ...this.#held.map((name) => legendEntry(name, FILL_NAMES[name], view.size(levels[name][row]))),
      element("span", { className: "dim" }, `at ${nameMoment(view.table, moment)}`),
    );
  }
}
