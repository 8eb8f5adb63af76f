// Boils a recording down to what the page needs, at a size that opens quickly whatever the recording's.
import type { Analysis } from "../analysis.ts";
import { Playback } from "../playback.ts";
import { Action, type Recording, type Site } from "../recording.ts";

const COLUMNS = 1200;
/** The map covers this many events, around the failure or the peak. The chart always covers all. */
const MAPPED_EVENTS = 200_000;
const MOST_MAPPED_BUFFERS = 200_000;
const MOST_ROWS = 200;

export interface Holder {
  readonly label: string;
  /** The program's own frame, and then the whole stack. */
  readonly where: string;
  readonly frames: readonly string[];
  bytes: number;
  count: number;
}

export interface ReportData extends Analysis {
  readonly title: string;
  readonly notes: readonly string[];
  readonly end: number;
  /** For each column of the chart, the highest live and reserved bytes, and the seconds elapsed. */
  readonly chart: { live: number[]; reserved: number[]; seconds: number[] };
  /** The moments that the map can show. */
  readonly mapped: readonly [number, number];
  /** Five numbers for each event: its moment, action, address, bytes and holder. */
  readonly events: number[];
  readonly holders: readonly Holder[];
  /** Indexes into `holders`, largest at the peak first. */
  readonly peakRows: readonly number[];
  readonly peakLabels: readonly Omit<Holder, "where" | "frames">[];
}

function ownFrame({ frames }: Site): string {
  return frames.find((frame) => !/site-packages|dist-packages|node_modules|[/(]torch\//.test(frame)) ?? frames[0] ?? "";
}

function drawChart(recording: Recording, start: number): ReportData["chart"] {
  const state = new Playback(recording).runTo(start),
    span = recording.length - start,
    columns = Math.min(COLUMNS, span + 1);
  const chart: ReportData["chart"] = { live: [], reserved: [], seconds: [] }, origin = recording.time[start];
  for (let column = 0; column < columns; column++) {
    let live = column === 0 ? state.liveBytes : 0, reserved = column === 0 ? state.spans.bytes : 0;
    while (state.done < start + Math.round(column * span / (columns - 1))) {
      state.step();
      [live, reserved] = [Math.max(live, state.liveBytes), Math.max(reserved, state.spans.bytes)];
    }
    chart.live.push(live);
    chart.reserved.push(reserved);
    chart.seconds.push(Number((recording.time[Math.max(start, state.done - 1)] - origin).toFixed(6)));
  }
  return chart;
}

export function reportData(recording: Recording, title: string, analysis: Analysis): ReportData {
  const { start, peakMoment } = analysis,
    { length: end, action, address, bytes, site } = recording;
  const holders: Holder[] = [], holderIds = new Map<number, number>();
  function holderOf(event: number): number {
    const found = recording.sites[site[event]];
    if (!holderIds.has(site[event])) {
      holderIds.set(site[event], holders.push({ ...found, where: ownFrame(found), bytes: 0, count: 0 }) - 1);
    }
    return holderIds.get(site[event])!;
  }

  const labels = new Map<string, { label: string; bytes: number; count: number }>();
  for (const event of new Playback(recording).runTo(peakMoment).liveEvents()) {
    const holder = holders[holderOf(event)], { label } = holder;
    if (!labels.has(label)) labels.set(label, { label, bytes: 0, count: 0 });
    for (const total of [holder, labels.get(label)!]) {
      [total.bytes, total.count] = [total.bytes + bytes[event], total.count + 1];
    }
  }
  const peakRows = [...holders.keys()].sort((a, b) => holders[b].bytes - holders[a].bytes).slice(0, MOST_ROWS);

  const to = Math.min(
    end,
    Math.max(start + MAPPED_EVENTS, (analysis.failure?.moment ?? peakMoment) + MAPPED_EVENTS / 4),
  );
  const from = Math.max(start, to - MAPPED_EVENTS),
    state = new Playback(recording).runTo(from),
    notes = [...recording.notes];
  const events = state.spans.list.flatMap(([low, high]) => [from, Action.reserve, low, high - low, 0]),
    live = state.liveEvents();
  for (const i of live.sort((a, b) => bytes[b] - bytes[a]).subarray(0, MOST_MAPPED_BUFFERS)) {
    events.push(from, Action.allocate, address[i], bytes[i], holderOf(i));
  }
  for (let i = from; i < to; i++) {
    const touched = state.step();
    if (touched !== undefined) events.push(i + 1, Action.map, ...touched, 0);
    if (action[i] !== Action.outOfMemory) {
      events.push(i + 1, action[i], address[i], bytes[i], action[i] === Action.allocate ? holderOf(i) : 0);
    }
  }
  if (to - from < end - start) notes.push(`The map covers events ${from - start} to ${to - start} only.`);
  if (live.length > MOST_MAPPED_BUFFERS) {
    notes.push(`The map shows the ${MOST_MAPPED_BUFFERS} largest of the older buffers only.`);
  }
  if (state.estimated) {
    notes.push("A log records no segments. The reserve shown is an estimate: the addresses used so far.");
  }
  const peakLabels = [...labels.values()].sort((a, b) => b.bytes - a.bytes).slice(0, MOST_ROWS);
  return {
    ...analysis,
    title,
    notes,
    end,
    chart: drawChart(recording, start),
    mapped: [from, to],
    events,
    holders,
    peakRows,
    peakLabels,
  };
}
