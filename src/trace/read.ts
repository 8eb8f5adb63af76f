import { gunzipSync } from "node:zlib";
import { formatSize, GiB } from "../size.ts";
import { type Recording, RecordingError } from "./recording.ts";
import { readRmmLog } from "./rmm_log.ts";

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

/** Reads a log, plain or gzipped. */
export function readRecording(file: Uint8Array): Recording {
  const bytes = file[0] === 0x1f && file[1] === 0x8b ? gunzip(file) : file;
  if (bytes.length === 0) throw new RecordingError("It is empty");
  return readRmmLog(bytes);
}
