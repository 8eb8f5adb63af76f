// A safetensors file is 8 bytes of length, a JSON header of that length, and the tensors' bytes with no gaps.
import { checkCounts, checkDType, denseBytes, type DType } from "../../interop/tensor.ts";
import { show } from "../../util/check.ts";
import { roundUp } from "../../util/size.ts";

export const LENGTH_BYTES = 8;
/** The format's own limit. */
export const MOST_HEADER_BYTES = 100_000_000;
export const METADATA = "__metadata__";

export interface Entry {
  readonly name: string;
  readonly dtype: DType;
  readonly shape: readonly number[];
  /** From the start of the data. */
  readonly begin: number;
  readonly end: number;
}

export interface Header {
  /** In the order of their bytes. */
  readonly entries: readonly Entry[];
  readonly metadata: Readonly<Record<string, string>>;
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function checkMetadata(metadata: unknown): Record<string, string> {
  if (!isRecord(metadata) || Symbol.toStringTag in metadata) {
    throw new TypeError(`The metadata must be an object of strings, not ${show(metadata)}`);
  }
  for (const [key, value] of Object.entries(metadata)) {
    if (typeof value !== "string") {
      throw new TypeError(`The metadata ${show(key)} must be a string, not ${show(value)}`);
    }
  }
  return metadata as Record<string, string>;
}

/** Throws unless a tensor's type and shape take exactly `bytes`. */
export function checkBytes(name: string, dtype: DType, shape: readonly number[], bytes: number): void {
  const needed = denseBytes(dtype, shape);
  if (needed === bytes) return;
  throw new RangeError(
    `The tensor ${show(name)} has ${bytes} bytes, but ${dtype} of shape ${show(shape)} takes ${needed}`,
  );
}

function parseEntry(name: string, value: unknown): Entry {
  const of = ` of ${show(name)}`;
  if (!isRecord(value)) throw new TypeError(`The entry${of} must be an object, not ${show(value)}`);
  const dtype = checkDType(value.dtype, of);
  const shape = checkCounts(`The shape${of}`, value.shape);
  const offsets = checkCounts(`The data_offsets${of}`, value.data_offsets);
  const [begin, end] = offsets;
  if (offsets.length !== 2 || begin > end) {
    throw new RangeError(`The data_offsets${of} must be a begin and an end, not ${show(offsets)}`);
  }
  checkBytes(name, dtype, shape, end - begin);
  return { name, dtype, shape, begin, end };
}

/** `what` is the text's name, as in "Its header". */
export function parseJson(what: string, bytes: Uint8Array): Record<string, unknown> {
  let value: unknown;
  try {
    value = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (cause) {
    // The parser's own message quotes the file, control characters and all.
    throw new SyntaxError(`${what} is not ${cause instanceof SyntaxError ? "valid JSON" : "UTF-8"}`, { cause });
  }
  if (!isRecord(value)) throw new TypeError(`${what} must be a JSON object, not ${show(value)}`);
  return value;
}

/** `dataBytes` is how much of the file follows the header. */
export function parseHeader(bytes: Uint8Array, dataBytes: number): Header {
  const json = parseJson("Its header", bytes);
  const entries = Object.entries(json).filter(([name]) => name !== METADATA)
    .map(([name, value]) => parseEntry(name, value))
    .sort((a, b) => a.begin - b.begin || a.end - b.end);
  let at = 0;
  for (const { name, begin, end } of entries) {
    if (begin !== at) {
      const fault = begin < at ? "overlaps the one before it" : "leaves a gap before it";
      throw new RangeError(`The tensor ${show(name)} ${fault}: it begins at ${begin}, not at ${at}`);
    }
    at = end;
  }
  if (at > dataBytes) throw new RangeError(`It is cut off: its tensors take ${at} bytes, and it has ${dataBytes}`);
  if (at < dataBytes) throw new RangeError(`It has ${dataBytes - at} more bytes after its last tensor`);
  return { entries, metadata: checkMetadata(json[METADATA] ?? {}) };
}

/** The length and the header, padded with spaces so that the data is aligned. */
export function formatHeader({ entries, metadata }: Header): Uint8Array {
  const tensors = entries.map((
    { name, dtype, shape, begin, end },
  ) => [name, { dtype, shape, data_offsets: [begin, end] }]);
  const fields = Object.keys(metadata).length > 0 ? [[METADATA, metadata], ...tensors] : tensors;
  const json = new TextEncoder().encode(JSON.stringify(Object.fromEntries(fields)));
  const length = roundUp(json.length, 8);
  if (length > MOST_HEADER_BYTES) {
    throw new RangeError(`The header would take ${length} bytes, and the format allows ${MOST_HEADER_BYTES}`);
  }
  const bytes = new Uint8Array(LENGTH_BYTES + length).fill(" ".charCodeAt(0));
  new DataView(bytes.buffer).setBigUint64(0, BigInt(length), true);
  bytes.set(json, LENGTH_BYTES);
  return bytes;
}
