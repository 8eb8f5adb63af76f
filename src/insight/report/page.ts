// The script of the report's page. Its source is written into the page, so it may use only its own arguments.
import type { Action } from "../recording.ts";
import type { Spans } from "../spans.ts";
import type { ReportData } from "./data.ts";

/** Deno has no DOM types, and JSR allows no directive that would bring them in. */
// deno-lint-ignore no-explicit-any
type Dom = any;

export interface PageTools {
  readonly window: Dom;
  readonly Spans: typeof Spans;
  readonly Action: typeof Action;
  formatSize(bytes: number): string;
}

export function runPage(data: ReportData, { window, Spans, Action, formatSize }: PageTools): void {
  const { document } = window, { start, end, chart, events, holders, mapped } = data;
  const COLOURS = ["#3b74b8", "#e08a1e", "#2f9e77", "#c8504f", "#8a6bbf", "#2ba3b8", "#d66fa8", "#8f9a27"],
    OTHER = "#7f8c9b";
  const byId = (id: string): Dom => document.getElementById(id);
  const counted = (count: number, noun: string) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
  const themed = (name: string): string => window.getComputedStyle(document.body).getPropertyValue(name);
  const ranks = new Map(data.peakRows.map((holder, rank) => [holder, rank]));
  const colourOf = (holder: number) => COLOURS[ranks.get(holder) ?? -1] ?? OTHER;
  let moment = 0, hits: { x: number; y: number; width: number; text: () => string }[] = [];

  /** Text goes in as text, never as markup. */
  function add(parent: Dom, tag: string, text = "", className = ""): Dom {
    return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
  }

  function canvas(id: string, height: number): [Dom, number] {
    const element = byId(id), width = element.parentElement.clientWidth, scale = Math.min(2, window.devicePixelRatio);
    Object.assign(element, { width: width * scale, height: height * scale }).style.height = `${height}px`;
    const pen = element.getContext("2d");
    pen.scale(scale, scale);
    pen.font = "12px system-ui, sans-serif";
    return [pen, width];
  }

  function paint(pen: Dom, colour: string, x: number, y: number, width: number, height: number): void {
    pen.fillStyle = colour;
    pen.fillRect(x, y, width, height);
  }

  const LEFT = 76, ROW = 22;
  function drawChart(): void {
    const [pen, width] = canvas("chart", 200), top = 8, bottom = 180, columns = chart.live.length;
    const most = Math.max(1, data.peakReservedBytes, data.peakLiveBytes), step = 2 ** Math.ceil(Math.log2(most / 5));
    const y = (bytes: number) => bottom - (bottom - top) * bytes / most;
    const x = (at: number) => LEFT + (width - LEFT - 2) * (at - start) / Math.max(1, end - start);
    for (const [series, colour] of [[chart.reserved, themed("--hole")], [chart.live, COLOURS[0]]] as const) {
      pen.beginPath();
      pen.moveTo(LEFT, bottom);
      series.forEach((bytes, i) =>
        [i, i + 1].forEach((at) => pen.lineTo(LEFT + (width - LEFT) * at / columns, y(bytes)))
      );
      pen.lineTo(width, bottom);
      pen.fillStyle = colour;
      pen.fill();
    }
    for (let bytes = 0; bytes <= most; bytes += Math.max(1, step)) {
      paint(pen, "#8883", LEFT, y(bytes), width, 1);
      pen.fillStyle = themed("--dim");
      pen.fillText(formatSize(bytes).replace(".00", ""), 0, y(bytes) + 4);
    }
    const seconds = chart.seconds.at(-1),
      last = `${(end - start).toLocaleString()} events${seconds ? `, ${seconds.toPrecision(3)} s` : ""}`;
    pen.fillText(last, width - pen.measureText(last).width, 196);
    if (data.failure) paint(pen, COLOURS[3], x(data.failure.moment) - 1, 0, 3, bottom);
    paint(pen, themed("--text"), x(moment), 0, 1.5, bottom);
  }

  function stateNow(): { spans: Spans; live: number[] } {
    const spans = new Spans(), live = new Map<number, number>();
    for (let i = 0; i < events.length && events[i] <= moment; i += 5) {
      const action = events[i + 1], address = events[i + 2];
      if (action === Action.allocate) live.set(address, i);
      else if (action === Action.free) live.delete(address);
      else if (action === Action.release) spans.remove(address, events[i + 3]);
      else spans.add(address, events[i + 3], action === Action.map);
    }
    return { spans, live: [...live.values()].sort((a, b) => events[a + 2] - events[b + 2]) };
  }

  /** Segments flow like words in a paragraph, all at one scale. */
  function drawMap(): void {
    const { spans, live } = stateNow(),
      width = byId("map").parentElement.clientWidth,
      gap = spans.list.length > 1000 ? 0 : 3;
    const scale = 10.5 * width / Math.max(1, data.peakReservedBytes),
      length = spans.bytes * scale + gap * spans.list.length;
    const [pen] = canvas("map", ROW * Math.min(400, Math.max(12, Math.ceil(length / width)))), hole = themed("--hole");
    let cursor = 0, next = 0, liveBytes = 0, largest = 0;
    hits = [];
    function piece(bytes: number, colour: string, text: () => string): void {
      for (let left = bytes * scale; left > 1e-6;) {
        const row = Math.floor((cursor + 1e-6) / width), x = cursor - row * width, part = Math.min(left, width - x);
        paint(pen, colour, x, row * ROW, part > 3 && colour !== hole ? part - 0.5 : part, ROW - 4);
        hits.push({ x, y: row * ROW, width: part, text });
        [cursor, left] = [cursor + part, left - part];
      }
    }
    for (let [at, stop] of spans.list) {
      const segment = `in a segment of ${formatSize(stop - at)}`;
      const free = (bytes: number) => {
        largest = Math.max(largest, bytes);
        piece(bytes, hole, () => `Hole of ${formatSize(bytes)} ${segment}`);
      };
      for (; next < live.length && events[live[next] + 2] < stop; next++) {
        const [address, bytes, holder] = events.slice(live[next] + 2, live[next] + 5),
          { label, where } = holders[holder];
        free(Math.max(0, address - at));
        piece(
          Math.min(bytes, stop - at),
          colourOf(holder),
          () =>
            [label, `${formatSize(bytes)} at 0x${address.toString(16)} ${segment}`, where].filter(Boolean).join("\n"),
        );
        [at, liveBytes] = [Math.min(stop, Math.max(at, address + bytes)), liveBytes + bytes];
      }
      free(stop - at);
      cursor += gap;
    }
    byId("moment").textContent = `Event ${(moment - start).toLocaleString()}: ${formatSize(liveBytes)} live in ` +
      `${counted(live.length, "buffer")}, ${formatSize(spans.bytes)} reserved in ` +
      `${counted(spans.list.length, "segment")}, largest hole ${formatSize(largest)}`;
  }

  function goTo(at: number): void {
    byId("slider").value = moment = Math.max(mapped[0], Math.min(mapped[1], Math.round(at)));
    drawChart();
    drawMap();
  }

  function addRow(table: string, { bytes, count }: { bytes: number; count: number }, colour: string): Dom {
    const row = add(byId(table), "tr"), share = 100 * bytes / (data.peakLiveBytes || 1);
    add(row, "td", formatSize(bytes), "number");
    Object.assign(add(add(row, "td", "", "share"), "div").style, { width: `${share}%`, background: colour });
    add(row, "td", `${share.toFixed(1)}%`, "number");
    add(row, "td", count.toLocaleString(), "number");
    return add(row, "td");
  }

  document.title = byId("title").textContent = data.title;
  const overhead = data.peakLiveBytes > 0 ? `${(data.peakReservedBytes / data.peakLiveBytes).toFixed(2)}×` : "-";
  const figures = {
    "Peak live": formatSize(data.peakLiveBytes),
    [`Peak reserved${data.reserveEstimated ? " (estimate)" : ""}`]: formatSize(data.peakReservedBytes),
    "Reserved over live": overhead,
  };
  for (const [name, value] of Object.entries(figures)) add(add(byId("figures"), "div", name), "strong", value);
  if (data.failure) add(byId("notes"), "p", data.failure.text, "failure");
  for (const note of data.notes) add(byId("notes"), "p", note);
  for (const row of data.peakLabels) addRow("labels", row, OTHER).textContent = row.label || "(no label)";
  byId("by-label").hidden = data.peakLabels.every(({ label }) => label === "");
  for (const index of data.peakRows) {
    const { label, where, frames } = holders[index], cell = addRow("sites", holders[index], colourOf(index));
    const box = frames.length > 1 ? add(cell, "details") : cell,
      heading = add(box, frames.length > 1 ? "summary" : "span");
    if (label) add(heading, "b", label);
    add(heading, "code", where || "(no stack recorded)");
    if (frames.length > 1) add(box, "pre", frames.join("\n"));
  }

  const places = {
    "Start": mapped[0],
    "Peak": data.peakMoment,
    "Out of memory": data.failure?.moment ?? -1,
    "End": mapped[1],
  };
  for (const [name, at] of Object.entries(places)) {
    if (at >= mapped[0] && at <= mapped[1]) add(byId("places"), "button", name).onclick = () => goTo(at);
  }
  Object.assign(byId("slider"), { min: mapped[0], max: mapped[1], oninput: () => goTo(Number(byId("slider").value)) });
  byId("chart").onpointerdown = byId("chart").onpointermove = ({ buttons, offsetX, target }: Dom) => {
    if (buttons === 1) goTo(start + (end - start) * (offsetX - LEFT) / (target.clientWidth - LEFT));
  };
  byId("map").onpointerleave = byId("map").onpointermove = ({ type, offsetX, offsetY, clientX, clientY }: Dom) => {
    const hit = hits.find(({ x, y, width }) =>
      offsetY >= y && offsetY < y + ROW && offsetX >= x && offsetX <= x + width
    );
    const tip = Object.assign(byId("tip"), { hidden: type === "pointerleave" || !hit, textContent: hit?.text() });
    Object.assign(tip.style, {
      left: `${Math.max(0, Math.min(clientX + 12, window.innerWidth - 440))}px`,
      top: `${clientY + 14}px`,
    });
  };
  window.onresize = () => goTo(moment);
  goTo(data.failure?.moment ?? data.peakMoment);
}
