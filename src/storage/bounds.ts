// Bounds and argument checks for a buffer's transfers.
import { asBytes, repeatInto, wordOfByte } from "../util/bytes.ts";
import { checkInteger, checkOptions, explainIfPosted, show } from "../util/check.ts";
import type { RangeOptions, TransferOptions } from "./api.ts";

const TRANSFER_OPTIONS = ["offset", "stream"];
export const RANGE_OPTIONS = ["offset", "byteLength", "stream"];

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

/** `size` is the buffer's. */
export function checkWrite(
  size: number,
  data: unknown,
  options: TransferOptions,
): { offset: number; bytes: Uint8Array } {
  checkOptions("write()", options, TRANSFER_OPTIONS);
  const { offset = 0 } = options;
  const bytes = hostBytes("The data to write", data);
  checkRange("write", size, offset, bytes.length);
  return { offset, bytes };
}

/** What a fill repeats: a value of `width` bytes, as often as makes a 32-bit word. */
function patternOf(value: unknown): { word: number; width: number } {
  if (!ArrayBuffer.isView(value)) {
    if (typeof value === "number" && (value & 255) === value) return { word: wordOfByte(value), width: 1 };
    throw new (typeof value === "number" ? RangeError : TypeError)(
      `fill() takes a byte from 0 to 255, or one wider value as in Float32Array.of(1.5), not ${show(value)}`,
    );
  }
  if ([1, 2, 4].includes(value.byteLength)) {
    const [word] = new Int32Array(repeatInto(new Uint8Array(4), asBytes(value)).buffer);
    return { word, width: value.byteLength };
  }
  throw new RangeError(`The value to fill with must have 1, 2 or 4 bytes, not ${value.byteLength}`);
}

export function checkFill(
  size: number,
  value: unknown,
  options: RangeOptions,
): { offset: number; length: number; word: number } {
  checkOptions("fill()", options, RANGE_OPTIONS);
  const { word, width } = patternOf(value);
  const { offset = 0, byteLength } = options;
  const length = checkRange("fill", size, offset, byteLength);
  if (length % width === 0) return { offset, length, word };
  throw new RangeError(
    `Cannot fill ${length} bytes with a value of ${width}: that is no whole number of them`,
  );
}

/** Gives the result of a read, and the bytes of it to fill. */
export function checkRead(
  method: string,
  size: number,
  into: HostData | undefined,
  options: RangeOptions,
): { offset: number; bytes: Uint8Array; result: HostData } {
  checkOptions(method, options, RANGE_OPTIONS);
  const { offset = 0, byteLength } = options;
  if (into === undefined) {
    const bytes = new Uint8Array(checkRange("read", size, offset, byteLength));
    return { offset, bytes, result: bytes };
  }
  const target = hostBytes("The target of a read", into);
  const length = checkRange("read", size, offset, byteLength === undefined ? target.length : byteLength);
  if (length > target.length) {
    throw new RangeError(`Cannot read ${length} bytes into a target of ${target.length} bytes`);
  }
  return { offset, bytes: target.subarray(0, length), result: into };
}
