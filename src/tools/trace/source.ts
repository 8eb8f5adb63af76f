// Reads a file in chunks, so that one past a limit is refused without being held in memory.
import { Buffer } from "node:buffer";
import { pipeline } from "node:stream";
import { createGunzip } from "node:zlib";
import { formatSize, GiB, KiB, MiB } from "../../util/size.ts";
import { RecordingError } from "../analysis/recording.ts";

/** A file's bytes, or the path of a file that can be read more than once. */
export type Source = Uint8Array | string;
type Chunks = AsyncIterable<Uint8Array>;

/** For a file, and for what it unpacks to. Ten million rows of a log are about 0.6 GiB. */
export const MAX_FILE_BYTES = 2 * GiB;
const CHUNK_BYTES = 64 * KiB;

function* fileChunks(path: string): Iterable<Uint8Array> {
  // Reading synchronously is several times as fast as the file's stream.
  using file = Deno.openSync(path);
  for (;;) {
    const chunk = new Uint8Array(CHUNK_BYTES);
    const length = file.readSync(chunk);
    if (length === null) return;
    yield chunk.subarray(0, length);
  }
}

async function* storedChunks(source: Source): Chunks {
  if (typeof source === "string") yield* fileChunks(source);
  else for (let at = 0; at < source.length; at += CHUNK_BYTES) yield source.subarray(at, at + CHUNK_BYTES);
}

/** The file's contents from the start, unpacked if it is gzipped. */
export async function* chunksOf(source: Source): Chunks {
  const magic = await readUpTo(storedChunks(source), 2);
  if (magic.toHex() !== "1f8b") return yield* storedChunks(source);
  // The loop below receives the pipeline's errors.
  const gunzip = pipeline(storedChunks(source), createGunzip({ chunkSize: CHUNK_BYTES }), () => {});
  let size = 0;
  try {
    for await (const chunk of gunzip) {
      size += chunk.length;
      // Real logs pack about 10 to 1, so the second bound stops a bomb long before the first would.
      if (size <= Math.min(MAX_FILE_BYTES, 64 * MiB + 400 * gunzip.bytesWritten)) yield chunk;
      else {throw new RecordingError(
          `It unpacks to more than ${formatSize(MAX_FILE_BYTES)}, or over 400 times its size`,
        );}
    }
  } catch (error) {
    if (error instanceof RecordingError) throw error;
    throw new RecordingError(`Its gzip data is damaged or cut off (${(error as Error).message})`);
  }
}

export async function readUpTo(chunks: Chunks, most: number): Promise<Uint8Array> {
  const read: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of chunks) {
    read.push(chunk);
    size += chunk.length;
    if (size >= most) break;
  }
  return Buffer.concat(read, Math.min(size, most));
}
