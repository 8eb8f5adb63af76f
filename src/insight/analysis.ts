import { formatSize } from "../size.ts";
import { Playback } from "./playback.ts";
import { Action, type Recording } from "./recording.ts";

/** A moment is a number of events applied. */
export interface Analysis {
  /** The moment when the recording proper begins. */
  readonly start: number;
  readonly peakLiveBytes: number;
  readonly peakMoment: number;
  readonly peakReservedBytes: number;
  readonly reserveEstimated: boolean;
  /** The last time it ran out of memory. */
  readonly failure?: Failure;
}

export interface Failure {
  readonly moment: number;
  readonly requestedBytes: number;
  readonly reason: "limit" | "other-process" | "fragmentation" | "live-data" | "unknown";
  readonly text: string;
}

function explain(recording: Recording, event: number): [Failure["reason"], string] {
  const state = new Playback(recording).runTo(event), { liveBytes, estimated } = state;
  const request = recording.bytes[event], free = recording.address[event];
  const { label: reason, graphBytes = 0 } = recording.sites[recording.site[event]];
  const unused = Math.max(0, state.spans.bytes - liveBytes - graphBytes);
  const opening = `It ran out of memory asking for ${formatSize(request)}, with ${formatSize(liveBytes)} live`;
  if (estimated && !(free >= 0)) {
    return ["unknown", `${opening}. A log does not say how much was free, so the cause is unknown.`];
  }
  const figures = `${opening}, ${formatSize(state.spans.bytes)} reserved${
    free >= 0 ? ` and ${formatSize(free)} more available` : ""
  }.`;
  const spare = unused + (free || 0);
  if ((reason === "limit" || reason === "live-data") && graphBytes > 0 && spare + graphBytes >= request) {
    return [reason, `${figures} The cause was open graphs, which held ${formatSize(graphBytes)} of freed memory.`];
  }
  if (reason === "limit") return [reason, `${figures} The cause was too much live data for the pool's limit.`];
  if (reason === "other-process") {
    return [reason, `${figures} The cause was another process, pool or library on the GPU.`];
  }
  if (reason === "fragmentation" || (reason === "" && spare >= request && unused > 0)) {
    const advice = recording.action.includes(Action.map) ? "" : " Expandable segments usually help.";
    return [
      "fragmentation",
      `${figures} The cause was fragmentation: ${formatSize(unused)} of the reserve was free, but its largest ` +
      `hole was ${formatSize(state.largestHole())}.${advice}`,
    ];
  }
  const short = spare < request ? `: even with no holes it would be ${formatSize(request - spare)} short` : "";
  return ["live-data", `${figures} The cause was too much live data${short}.`];
}

export function lastFailure(recording: Recording): Failure | undefined {
  const event = recording.action.lastIndexOf(Action.outOfMemory);
  if (event < 0) return undefined;
  const [reason, text] = explain(recording, event);
  return { moment: event + 1, requestedBytes: recording.bytes[event], reason, text };
}

export function analyze(recording: Recording): Analysis {
  const { length, position } = recording, first = position.findIndex((at) => at > 0);
  const start = first < 0 ? length : first, state = new Playback(recording).runTo(start);
  let peakLiveBytes = state.liveBytes, peakMoment = start, peakReservedBytes = state.spans.bytes;
  while (state.done < length) {
    state.step();
    if (state.liveBytes > peakLiveBytes) [peakLiveBytes, peakMoment] = [state.liveBytes, state.done];
    peakReservedBytes = Math.max(peakReservedBytes, state.spans.bytes);
  }
  const failure = lastFailure(recording);
  return { start, peakLiveBytes, peakMoment, peakReservedBytes, reserveEstimated: state.estimated, failure };
}
