import { gunzipSync } from "node:zlib";
import { formatSize, GiB, MiB } from "../size.ts";
import { type Recording, RecordingError } from "../insight/recording.ts";
import { encodingOf } from "./csv.ts";
import { parseJson, parsePickle } from "./plain_data.ts";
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
const MAX_SNAPSHOT_BYTES = 500 * MiB;

export interface ReadOptions {
  /** Which GPU of a snapshot. Default: the one that ran out of memory, or else the busiest. */
  gpu?: number;
}

function unreadable(bytes: Uint8Array): string | undefined {
  if (bytes.length === 0) return "It is empty";
  if (bytes[0] === 0x50 && bytes[1] === 0x4b && bytes[2] < 8) {
    return "It is a zip archive, such as a workbook or a torch.save() file. Save it as CSV, or use _dump_snapshot()";
  }
}

/** Reads an RMM log, a PyTorch pickle or a JSON snapshot, plain or gzipped, telling them apart by content. */
export async function readRecording(file: Uint8Array, { gpu }: ReadOptions = {}): Promise<Recording> {
  const bytes = file[0] === 0x1f && file[1] === 0x8b ? gunzip(file) : file, complaint = unreadable(bytes);
  if (complaint !== undefined) throw new RecordingError(complaint);
  const decode = (some: Uint8Array) => new TextDecoder(encodingOf(bytes)).decode(some);
  const pickle = bytes[0] === 0x80;
  if (!pickle && !/^\s*(\{\s*["}]|\[\s*[{[\]])/.test(decode(bytes.subarray(0, 4096)))) {
    if (gpu) throw new RecordingError(`It is no snapshot, and a log has only one GPU, so GPU ${gpu} cannot be chosen`);
    return readRmmLog(bytes);
  }
  if (bytes.length > MAX_SNAPSHOT_BYTES) {
    throw new RecordingError(`It is a snapshot of over ${formatSize(MAX_SNAPSHOT_BYTES)}`);
  }
  return readSnapshot(pickle ? await parsePickle(bytes) : parseJson(decode(bytes)), gpu);
}
