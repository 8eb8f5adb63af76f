import { formatSize, MiB } from "../../util/size.ts";
import { type Recording, RecordingError } from "../analysis/recording.ts";
import { holdsLogRow } from "./log_lines.ts";
import { parseJson, parsePickle } from "./plain_data.ts";
import { isProfilerTrace, readProfilerTrace } from "./profiler_trace.ts";
import { refuseRelatedFile } from "./related_files.ts";
import { readRmmLog } from "./rmm_log.ts";
import { readSnapshot } from "./snapshot/read.ts";
import { chunksOf, readUpTo, type Source } from "./source.ts";

/** A pickle or JSON is parsed whole, and V8's strings end here. */
const MAX_PARSED_BYTES = 500 * MiB;
/** How much of a file says what kind it is. */
const HEAD_BYTES = MiB;
const PICKLE_START = 0x80;
const JSON_START = /^\s*(\{\s*["}]|\[\s*[{[\]])/;

/** Measures the file first, so that one that is too large takes no memory. */
async function readWhole(source: Source, kind: string): Promise<Uint8Array> {
  let size = 0;
  for await (const chunk of chunksOf(source)) {
    size += chunk.length;
    if (size > MAX_PARSED_BYTES) throw new RecordingError(`It is ${kind} of over ${formatSize(MAX_PARSED_BYTES)}`);
  }
  return readUpTo(chunksOf(source), size);
}

/**
 * Reads a snapshot, a profiler trace or an RMM log, plain or gzipped, telling them apart by content. `gpu` defaults to
 * the one that ran out of memory, or else the busiest.
 */
export async function readRecording(source: Source, { gpu }: { gpu?: number } = {}): Promise<Recording> {
  const start = await readUpTo(chunksOf(source), HEAD_BYTES);
  if (start.length === 0) throw new RecordingError("It is empty");
  if (start[0] === PICKLE_START) return readSnapshot(await parsePickle(await readWhole(source, "a pickle")), gpu);
  const head = new TextDecoder().decode(start);
  refuseRelatedFile(head);
  // The other output around a log may begin with JSON.
  if (JSON_START.test(head) && !holdsLogRow(head)) {
    const data = parseJson(await readWhole(source, "JSON"));
    return isProfilerTrace(data) ? readProfilerTrace(data, gpu) : readSnapshot(data, gpu);
  }
  const recording = await readRmmLog(source, head);
  if (gpu) throw new RecordingError(`It is a log, which has only one GPU, so GPU ${gpu} cannot be chosen`);
  return recording;
}
