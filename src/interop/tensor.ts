// What safetensors and DLPack have in common: types of element, and shapes.
import type { DeviceBuffer } from "../storage/api.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import { checkChoice, checkInteger, explainIfPosted, show } from "../util/check.ts";

/** A type of element, as safetensors spells it. */
export type DType =
  | "BOOL"
  | "U8"
  | "U16"
  | "U32"
  | "U64"
  | "I8"
  | "I16"
  | "I32"
  | "I64"
  | "F16"
  | "BF16"
  | "F32"
  | "F64"
  | "C64"
  | "F8_E4M3"
  | "F8_E4M3FNUZ"
  | "F8_E5M2"
  | "F8_E5M2FNUZ"
  | "F8_E8M0"
  | "F6_E2M3"
  | "F6_E3M2"
  | "F4";

/** A buffer, and what its bytes mean. */
export interface Tensor<B extends DeviceBuffer = DeviceBuffer> {
  /** Its elements. */
  readonly buffer: B;
  /** Their type. */
  readonly dtype: DType;
  /** The length of each dimension, outermost first. A scalar has none. */
  readonly shape: readonly number[];
}

/** Each type's width, and its `DLDataTypeCode`. */
export const DTYPES: Readonly<Record<DType, { readonly bits: number; readonly code: number }>> = {
  BOOL: { bits: 8, code: 6 },
  U8: { bits: 8, code: 1 },
  U16: { bits: 16, code: 1 },
  U32: { bits: 32, code: 1 },
  U64: { bits: 64, code: 1 },
  I8: { bits: 8, code: 0 },
  I16: { bits: 16, code: 0 },
  I32: { bits: 32, code: 0 },
  I64: { bits: 64, code: 0 },
  F16: { bits: 16, code: 2 },
  BF16: { bits: 16, code: 4 },
  F32: { bits: 32, code: 2 },
  F64: { bits: 64, code: 2 },
  C64: { bits: 64, code: 5 },
  F8_E4M3: { bits: 8, code: 10 },
  F8_E4M3FNUZ: { bits: 8, code: 11 },
  F8_E5M2: { bits: 8, code: 12 },
  F8_E5M2FNUZ: { bits: 8, code: 13 },
  F8_E8M0: { bits: 8, code: 14 },
  F6_E2M3: { bits: 6, code: 15 },
  F6_E3M2: { bits: 6, code: 16 },
  F4: { bits: 4, code: 17 },
};

export const DTYPE_NAMES = Object.keys(DTYPES) as DType[];

/** `of` names the tensor, as in " of x". */
export function checkDType(dtype: unknown, of = ""): DType {
  return checkChoice(`The dtype${of}`, dtype, DTYPE_NAMES);
}

/** Returns a copy of a shape or of strides. */
export function checkCounts(what: string, counts: unknown): number[] {
  if (!Array.isArray(counts)) throw new TypeError(`${what} must be an array of numbers, not ${show(counts)}`);
  const copy: unknown[] = [...counts];
  const bad = copy.findIndex((count) => !Number.isSafeInteger(count) || count as number < 0);
  if (bad >= 0) checkInteger(`Each entry in ${what[0].toLowerCase()}${what.slice(1)}`, copy[bad]);
  return copy as number[];
}

export function checkBuffer(what: string, buffer: unknown): PoolBuffer {
  if (!(buffer instanceof PoolBuffer)) {
    throw new TypeError(`${what} must be a pool's buffer, not ${show(buffer)}${explainIfPosted(buffer)}`);
  }
  PoolBuffer.viewOf(buffer).checkLive();
  return buffer;
}

/** The bytes of a tensor with no gaps. Types that are narrower than a byte can give a fraction. */
export function denseBytes(dtype: DType, shape: readonly number[]): number {
  return shape.includes(0) ? 0 : shape.reduce((count, length) => count * length, 1) * DTYPES[dtype].bits / 8;
}

/** The strides, in elements, of a tensor whose last dimension is the innermost. */
export function denseStrides(shape: readonly number[]): number[] {
  const strides = shape.map(() => 1);
  for (let i = shape.length - 2; i >= 0; i--) strides[i] = strides[i + 1] * Math.max(1, shape[i + 1]);
  return strides;
}

/** The bytes from a strided tensor's first element to the end of its last. */
export function spannedBytes(dtype: DType, shape: readonly number[], strides: readonly number[]): number {
  if (shape.includes(0)) return 0;
  const elements = shape.reduce((last, length, i) => last + (length - 1) * strides[i], 0) + 1;
  return Math.ceil(elements * DTYPES[dtype].bits / 8);
}
