// A buffer as a web stream. Each chunk is a `write` or a `readAsync` of its own, so a stream that is dropped holds nothing.
import { checkOptions } from "../util/check.ts";
import { MiB } from "../util/size.ts";
import { nextTurn } from "../util/turn.ts";
import type { DeviceBuffer, RangeOptions } from "./api.ts";
import { checkRange, hostBytes, type HostData, RANGE_OPTIONS } from "./bounds.ts";

/** Copying this much takes well under a millisecond. */
const CHUNK_BYTES = MiB;

export function writable(buffer: DeviceBuffer, options: RangeOptions): WritableStream<HostData> {
  checkOptions("writable()", options, RANGE_OPTIONS);
  const { offset = 0, byteLength, stream } = options;
  const room = checkRange("write", buffer.byteLength, offset, byteLength);
  let done = 0;
  let sinceWait = 0;
  return new WritableStream({
    async write(chunk): Promise<void> {
      const bytes = hostBytes("A chunk for writable()", chunk);
      if (done + bytes.length > room) {
        throw new RangeError(`Cannot write ${bytes.length} more bytes after ${done}: the stream has room for ${room}`);
      }
      for (let at = 0; at < bytes.length; at += CHUNK_BYTES) {
        const part = bytes.subarray(at, at + CHUNK_BYTES);
        buffer.write(part, { offset: offset + done, stream });
        done += part.length;
        sinceWait += part.length;
        if (sinceWait < CHUNK_BYTES) continue;
        // A fast source must neither queue without end nor keep the event loop from turning.
        sinceWait = 0;
        await Promise.all([buffer.done(), nextTurn()]);
      }
    },
    close(): void {
      if (done < (byteLength ?? 0)) throw new RangeError(`The stream ended after ${done} of its ${byteLength} bytes`);
    },
  });
}

export function readable(buffer: DeviceBuffer, options: RangeOptions): ReadableStream<Uint8Array<ArrayBuffer>> {
  checkOptions("readable()", options, RANGE_OPTIONS);
  const { offset = 0, byteLength, stream } = options;
  const end = offset + checkRange("read", buffer.byteLength, offset, byteLength);
  let at = offset;
  return new ReadableStream({
    async pull(controller): Promise<void> {
      if (at < end) {
        const part = { offset: at, byteLength: Math.min(CHUNK_BYTES, end - at), stream };
        const [chunk] = await Promise.all([buffer.readAsync(undefined, part), nextTurn()]);
        at += chunk.length;
        controller.enqueue(chunk);
      }
      if (at === end) controller.close();
    },
  }, { highWaterMark: 0 });
}
