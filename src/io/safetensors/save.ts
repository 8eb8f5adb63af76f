import type { Stream } from "../../device/api.ts";
import { checkBuffer, checkCounts, checkDType, denseStrides, DTYPES, type Tensor } from "../../interop/tensor.ts";
import type { ProgressOptions } from "../../storage/api.ts";
import { PoolBuffer } from "../../storage/buffer.ts";
import { Claim } from "../../storage/files/claim.ts";
import { download } from "../../storage/files/download.ts";
import { checkPath, replaceFile, writeAll } from "../../storage/files/file.ts";
import { checkProgressOptions } from "../../storage/files/transfer.ts";
import { checkOptions, checkString, show } from "../../util/check.ts";
import { checkBytes, checkMetadata, formatHeader, isRecord, METADATA } from "./header.ts";

/** Options for {@linkcode saveSafetensors}. */
export interface SaveOptions extends ProgressOptions {
  /** Text to keep with the tensors. Hugging Face's loaders look for `{ format: "pt" }`. */
  metadata?: Readonly<Record<string, string>>;
  /** Where the copies run. Default: each buffer's own stream. */
  stream?: Stream;
}

interface NamedTensor extends Tensor<PoolBuffer> {
  readonly name: string;
}

/** Other readers refuse a whole file for half of a surrogate pair. */
function checkText(what: string, text: string): void {
  if (!text.isWellFormed()) throw new RangeError(`${what} ${show(text)} is not valid Unicode`);
}

function checkTensor(key: unknown, tensor: unknown): NamedTensor {
  const name = checkString("A tensor's name", key);
  const of = ` of ${show(name)}`;
  checkText("The name", name);
  if (name === METADATA) throw new RangeError(`No tensor may be named ${METADATA}`);
  if (!isRecord(tensor) || tensor instanceof PoolBuffer) {
    throw new TypeError(`The tensor ${show(name)} must be { buffer, dtype, shape }, not ${show(tensor)}`);
  }
  const buffer = checkBuffer(`The buffer${of}`, tensor.buffer);
  const dtype = checkDType(tensor.dtype, of);
  const shape = checkCounts(`The shape${of}`, tensor.shape);
  if (tensor.strides !== undefined && !isDense(shape, checkCounts(`The strides${of}`, tensor.strides))) {
    throw new RangeError(
      `The tensor ${show(name)} has the strides ${show(tensor.strides)}; only dense rows can be saved`,
    );
  }
  checkBytes(name, dtype, shape, buffer.byteLength);
  return { name, buffer, dtype, shape };
}

function isDense(shape: readonly number[], strides: readonly number[]): boolean {
  return shape.includes(0) || denseStrides(shape).every((stride, i) => shape[i] === 1 || stride === strides[i]);
}

/** The widest types come first, so that each tensor is aligned to its elements. */
function checkTensors(given: unknown): NamedTensor[] {
  if (typeof given !== "object" || given === null || given instanceof Promise) {
    throw new TypeError(`saveSafetensors() takes a Map or an object of tensors by name, not ${show(given)}`);
  }
  const pairs = Symbol.iterator in given ? [...given as Iterable<unknown>] : Object.entries(given);
  const names = new Set<string>();
  const tensors = pairs.map((pair) => {
    if (!Array.isArray(pair)) throw new TypeError(`Each tensor needs a name, as in a Map, but one is ${show(pair)}`);
    const tensor = checkTensor(pair[0], pair[1]);
    if (names.has(tensor.name)) throw new RangeError(`Two tensors are named ${show(tensor.name)}`);
    names.add(tensor.name);
    return tensor;
  });
  return tensors.sort((a, b) => DTYPES[b.dtype].bits - DTYPES[a.dtype].bits);
}

/**
 * Saves tensors to one file, which is replaced whole or not at all. Needs read and write permission for its folder.
 * Until it has settled, a write to one of the buffers throws; they may be freed meanwhile.
 */
export async function saveSafetensors(
  path: string | URL,
  tensors: Iterable<readonly [string, Tensor]> | Readonly<Record<string, Tensor>>,
  options: SaveOptions = {},
): Promise<void> {
  checkPath(path);
  checkOptions("saveSafetensors()", options, ["metadata", "stream", "signal", "onProgress"]);
  const { stream, signal, onProgress } = options;
  const metadata = checkMetadata(options.metadata ?? {});
  for (const text of Object.entries(metadata).flat()) checkText("The metadata", text);
  let at = 0;
  const entries = checkTensors(tensors).map((tensor) => ({
    ...tensor,
    begin: at,
    end: at += tensor.buffer.byteLength,
  }));
  const header = formatHeader({ entries, metadata });
  checkProgressOptions(options);
  if (entries.length === 0) return await replaceFile(path, (file) => writeAll(file, header));

  using claims = new DisposableStack();
  const extents = entries.map(({ buffer, begin, end }) => {
    const { view } = claims.use(new Claim("saveSafetensors()", PoolBuffer.viewOf(buffer), 0, end - begin, false));
    return { fileOffset: begin, bytes: end - begin, view: () => view };
  });
  await download(PoolBuffer.slotsOf(entries[0].buffer), { path, header, extents }, { stream, signal, onProgress });
}
