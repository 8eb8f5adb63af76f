// Bounds and argument checks for a buffer's transfers.
import { asBytes } from "../../util/bytes.ts";
import { checkInteger, explainIfPosted, show } from "../../util/check.ts";

export type HostData = ArrayBufferView | ArrayBufferLike;

export function hostBytes(what: string, data: unknown): Uint8Array {
  const isBuffer = data instanceof ArrayBuffer || data instanceof SharedArrayBuffer;
  if (!isBuffer && !ArrayBuffer.isView(data)) {
    throw new TypeError(
      `${what} must be a typed array, a DataView or an ArrayBuffer, not ${show(data)}${explainIfPosted(data)}`,
    );
  }
  if (((isBuffer ? data : data.buffer) as ArrayBuffer).detached) {
    throw new TypeError(`${what} is detached: it was transferred, or is a view of a freed pinned buffer`);
  }
  return isBuffer ? new Uint8Array(data) : asBytes(data);
}

/** Checks a range of a buffer and returns its length, which defaults to the rest of the buffer. */
export function checkRange(action: string, size: number, offset: unknown, length?: unknown, name = "offset"): number {
  const start = checkInteger(name, offset);
  const bytes = length === undefined ? Math.max(0, size - start) : checkInteger("byteLength", length);
  if (start + bytes > size) {
    throw new RangeError(`Cannot ${action} ${bytes} bytes at ${name} ${start}: the buffer has ${size} bytes`);
  }
  return bytes;
}

/** The result of a read, and the bytes of it to fill. */
export function readTarget(
  size: number,
  into: HostData | undefined,
  offset: unknown,
  length: unknown,
): [HostData, Uint8Array] {
  if (into === undefined) {
    const fresh = new Uint8Array(checkRange("read", size, offset, length));
    return [fresh, fresh];
  }
  const target = hostBytes("The target of a read", into);
  const bytes = checkRange("read", size, offset, length === undefined ? target.length : length);
  if (bytes > target.length) throw new RangeError(`Cannot read ${bytes} bytes into a target of ${target.length} bytes`);
  return [into, target.subarray(0, bytes)];
}
