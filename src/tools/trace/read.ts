import { gunzipSync } from "node:zlib";
import { formatSize, GiB, MiB } from "../../util/size.ts";
import { type Recording, RecordingError } from "../analysis/recording.ts";
import { encodingOf } from "./csv.ts";
import { holdsLogRow, NotALogError } from "./log_lines.ts";
import { parseJson, parsePickle } from "./plain_data.ts";
import { isProfilerTrace, readProfilerTrace } from "./profiler_trace.ts";
import { refuseDebugLog, refuseRelatedFile } from "./related_files.ts";
import { readRmmLog } from "./rmm_log.ts";
import { readSnapshot } from "./snapshot/read.ts";

/** For a file, and for what it unpacks to. Ten million rows of a log are about 0.6 GiB. */
export const MAX_FILE_BYTES = 2 * GiB;

function gunzip(bytes: Uint8Array): Uint8Array {
  try {
    // Real logs pack about 10 to 1, so the second bound stops a bomb long before the first would.
    return gunzipSync(bytes, { maxOutputLength: Math.min(MAX_FILE_BYTES, 2 ** 26 + 400 * bytes.length) });
  } catch (error) {
    if (!(error instanceof RangeError)) {
      throw new RecordingError(`Its gzip data is damaged or cut off (${(error as Error).message})`);
    }
    throw new RecordingError(`It unpacks to more than ${formatSize(MAX_FILE_BYTES)}, or to over 400 times its size`);
  }
}

/** A pickle or JSON is parsed whole, and V8's strings end here. */
const MAX_PARSED_BYTES = 500 * MiB;
/** How much of a file says what kind it is. */
const HEAD_BYTES = MiB;

export interface ReadOptions {
  /** Which GPU of a snapshot or a trace. Default: the one that ran out of memory, or else the busiest. */
  gpu?: number;
}

function isJson(head: string): boolean {
  // The other output around a log may begin with JSON.
  return /^\s*(\{\s*["}]|\[\s*[{[\]])/.test(head) && !holdsLogRow(head);
}

async function readLog(bytes: Uint8Array, head: string, gpu: number | undefined): Promise<Recording> {
  const recording = await readRmmLog(bytes).catch((error) => {
    // Only now, since RMM's messages may be among a log's rows.
    if (error instanceof NotALogError) refuseDebugLog(head);
    throw error;
  });
  if (gpu) throw new RecordingError(`It is a log, which has only one GPU, so GPU ${gpu} cannot be chosen`);
  return recording;
}

/** Reads a snapshot, a profiler trace or an RMM log, plain or gzipped, telling them apart by content. */
export async function readRecording(file: Uint8Array, { gpu }: ReadOptions = {}): Promise<Recording> {
  const bytes = file[0] === 0x1f && file[1] === 0x8b ? gunzip(file) : file;
  if (bytes.length === 0) throw new RecordingError("It is empty");
  const decoder = new TextDecoder(encodingOf(bytes));
  const head = decoder.decode(bytes.subarray(0, HEAD_BYTES));
  refuseRelatedFile(head);
  const pickle = bytes[0] === 0x80;
  if (!pickle && !isJson(head)) return await readLog(bytes, head, gpu);
  if (bytes.length > MAX_PARSED_BYTES) {
    throw new RecordingError(`It is ${pickle ? "a pickle" : "JSON"} of over ${formatSize(MAX_PARSED_BYTES)}`);
  }
  const data = pickle ? await parsePickle(bytes) : parseJson(decoder.decode(bytes));
  return !pickle && isProfilerTrace(data) ? readProfilerTrace(data, gpu) : readSnapshot(data, gpu);
}
