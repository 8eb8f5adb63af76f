// Finds the least memory in which a recording would have completed on `expandable`, by replaying it on the simulator.
import { type Analysis, analyze } from "../analysis/analysis.ts";
import { diagnose } from "../analysis/diagnosis.ts";
import { Layout } from "../analysis/layout.ts";
import { Action, type Recording } from "../analysis/recording.ts";
import { MemoryPool } from "../../pool/pool.ts";
import type { PageData } from "../report/data.ts";
import { createSimulatedDevice } from "../../entry/testing.ts";
import { formatSize, GiB, MiB, roundDown, USUAL_PAGE_BYTES } from "../../util/size.ts";
import { completes, leastRoom } from "./measure.ts";
import { Replay } from "./replay.ts";

/** A report is not held up for this figure: a recording that is longer or slower gets the command instead. */
const MOST_EVENTS = 200_000;
const MOST_MILLISECONDS = 2000;
const CAPACITY = 1024 * GiB;

/** Each option is set, so that GPUPOOL_CONF cannot change the result. */
const OPTIONS = { backend: "expandable", initialSize: 0, history: false, debug: false } as const;

/** The least limit that one pass completes under, if that is found in time. */
function search(recording: Recording, retried: ReadonlySet<number>): number | undefined {
  using device = createSimulatedDevice({ memory: CAPACITY });
  using replay = new Replay(device, recording, retried);
  const deadline = performance.now() + MOST_MILLISECONDS;
  let late = false;
  const found = leastRoom(replay.peakRequestedBytes, CAPACITY, (room) => {
    late = performance.now() > deadline;
    // Past the deadline, claiming a fit ends the search quickly. Its result is then dropped.
    if (late) return true;
    using pool = new MemoryPool(device, { ...OPTIONS, limit: roundDown(room, USUAL_PAGE_BYTES) });
    return completes(pool, replay, 1);
  });
  return late || found === undefined ? undefined : roundDown(found, USUAL_PAGE_BYTES);
}

/** Adds gpupool's own rounding to each request, since guards and whole pages would be needed again. */
function asReplayed(recording: Recording): Recording {
  if (recording.origin !== "gpupool") return recording;
  const { action, slot, rounding } = recording;
  const sizes = new Float64Array(recording.slots);
  const bytes = recording.bytes.map((asked, i) => {
    if (action[i] === Action.allocate) return sizes[slot[i]] = asked + rounding[i];
    return action[i] === Action.free ? sizes[slot[i]] : asked;
  });
  return { ...recording, bytes };
}

/** One word of a POSIX shell's command. */
function quoted(word: string): string {
  return /^[\w@:/.=+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
}

/** The words of the command that replays a file with gpupool's command line, which is at `program`. */
export function replayCommand(program: string, file: string, gpu: number | undefined): string[] {
  return ["deno", "run", "-A", program, "replay", file, ...gpu === undefined ? [] : ["--gpu", `${gpu}`]];
}

/** `replay` is the command that replays the recording, less the flags for this search. */
export function fitOnExpandable(
  recording: Recording,
  { table, failure, peakLiveBytes }: Analysis,
  replay: readonly string[] = [],
): PageData["fit"] {
  const command = [...replay, "--backend", "expandable", "--fit"].map(quoted).join(" ");
  const last = table.failures.at(-1);
  const fatal = failure?.recovered === false && failure.cause !== "budget";
  if (table.lastMoment === 0 || (peakLiveBytes === 0 && !fatal)) return undefined;
  if (last?.graphBytes || table.levels.graphs.some((held) => held > 0)) {
    return { text: "A replay has no graphs, so it cannot say how little memory this would fit in." };
  }
  const retried = new Set(fatal ? [recording.action.lastIndexOf(Action.outOfMemory)] : []);
  const bytes = recording.length <= MOST_EVENTS ? search(asReplayed(recording), retried) : undefined;
  if (bytes === undefined) {
    return { text: "For the least memory in which gpupool's expandable backend would complete this, run:", command };
  }
  const had = last ? table.levels.reserved[last.moment] + (last.availableBytes ?? Infinity) : Infinity;
  const sentences = [
    `Replayed once on a simulated GPU with gpupool's expandable backend, this needs ${bytes / MiB} MiB to ` +
    (fatal ? "get past the failed request." : failure ? "complete without the failed request." : "complete."),
    fatal && failure.cause === "fragmentation" && bytes > had &&
    `It had ${formatSize(had)}, so being expandable would not have been enough.`,
    "For a limit that lasts through a loop, run:",
  ];
  return {
    bytes,
    text: sentences.filter(Boolean).join(" "),
    command,
    ...fatal && had < Infinity && { enough: bytes <= had },
  };
}

/** Analyses a recording. Its advice on fragmentation follows the replay, so that the two never disagree. */
export function assess(recording: Recording, replay: readonly string[]): { analysis: Analysis; fit: PageData["fit"] } {
  const analysis = analyze(recording);
  const fit = fitOnExpandable(recording, analysis, replay);
  const { table, failure } = analysis;
  const last = table.failures.at(-1)!;
  if (failure?.cause !== "fragmentation" || fit?.enough === undefined) return { analysis, fit };
  return { analysis: { ...analysis, failure: diagnose(table, last, new Layout(table, last.moment), fit.enough) }, fit };
}
