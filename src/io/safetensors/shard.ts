// deno-lint-ignore-file no-control-regex -- the patterns are of binary files
// Reads and checks one safetensors file's header, or says what else the file is.
import { findFile, quote, Reader, type SourceFile } from "../../storage/files/file.ts";
import { type Header, LENGTH_BYTES, MOST_HEADER_BYTES, parseHeader } from "./header.ts";

export interface Shard extends Header {
  readonly source: SourceFile;
  /** Where in the file the tensors begin. */
  readonly dataStart: number;
}

/** How the files begin that are often given by mistake, as Latin-1. */
const OTHER_FORMATS: readonly (readonly [RegExp, string])[] = [
  [
    /^version https:\/\/git-lfs/,
    "a Git LFS pointer, which stands for a file that was not downloaded. Run `git lfs pull`",
  ],
  [/^GGUF/, "a GGUF file. Get the model's safetensors instead"],
  [
    /^(PK\x03\x04|\x80[\x02-\x05])/,
    "a pickle or a zip, as torch.save writes. Convert it with safetensors.torch.save_file",
  ],
  [/^\x1f\x8b/, "compressed with gzip. Unpack it first"],
  [/^\s*<(!doctype|html|\?xml)/i, "a web page, as a failed download leaves"],
  [/^\s*\{[^\x00]*$/, "JSON. If it is an index of shards, its name has to end in .json"],
];
const START_BYTES = 32;

export function invalid(path: string | URL, why: string, cause?: unknown): Error {
  return new Deno.errors.InvalidData(`Cannot load ${quote(path)}. ${why}.`, { cause });
}

/** Runs a parser, whose complaints are about a file. */
export function parsing<T>(path: string | URL, parse: () => T): T {
  try {
    return parse();
  } catch (cause) {
    throw invalid(path, (cause as Error).message, cause);
  }
}

function headerLength(start: Uint8Array, fileBytes: number): number {
  if (fileBytes < LENGTH_BYTES) {
    throw new RangeError(fileBytes === 0 ? "It is empty" : `It is cut off at ${fileBytes} bytes`);
  }
  const length = new DataView(start.buffer).getBigUint64(0, true);
  if (length <= Math.min(MOST_HEADER_BYTES, fileBytes - LENGTH_BYTES)) return Number(length);
  if (length <= MOST_HEADER_BYTES && start[LENGTH_BYTES] === "{".charCodeAt(0)) {
    throw new RangeError(`It is cut off: its header takes ${length} bytes, and it has ${fileBytes}`);
  }
  const other = OTHER_FORMATS.find(([pattern]) => pattern.test(String.fromCharCode(...start)));
  if (other !== undefined) throw new TypeError(`It is ${other[1]}`);
  if (length <= MOST_HEADER_BYTES) {
    throw new RangeError(`It is cut off, or no safetensors file: it has no header of ${length} bytes`);
  }
  throw new RangeError(
    `It is damaged, or no safetensors file: its header would take ${length} bytes, and the limit is ${MOST_HEADER_BYTES}`,
  );
}

export async function openShard(path: string | URL): Promise<Shard> {
  const source = await findFile(path);
  const { size } = source.info;
  using reader = await Reader.open(source);
  const start = await reader.read(0, new Uint8Array(Math.min(size, START_BYTES)));
  const length = parsing(path, () => headerLength(start, size));
  const header = await reader.read(LENGTH_BYTES, new Uint8Array(length));
  const dataStart = LENGTH_BYTES + length;
  return { ...parsing(path, () => parseHeader(header, size - dataStart)), source, dataStart };
}
