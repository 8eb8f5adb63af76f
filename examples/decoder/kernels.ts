// The kernels of decoder.cu, with their parameters' types.
import type { Kernel, Module } from "@gpupool/cuda";

/** A `Row` is three 32-bit integers: the token, its position, and its sequence's slot in the key-value cache. */
export const ROW_BYTES = 12;

/** What `linear` does with each result. */
export const STORE = 0;
export const RELU = 1;
export const ADD = 2;

export interface Kernels {
  readonly embed: Kernel<["buffer", "const buffer", "const buffer", "const buffer"]>;
  readonly normalize: Kernel<["buffer", "const buffer"]>;
  readonly linear: Kernel<["buffer", "const buffer", "const buffer", "i32", "i32"]>;
  readonly attend: Kernel<["buffer", "const buffer", "buffer", "const buffer", "i32"]>;
  readonly choose: Kernel<["buffer", "const buffer"]>;
}

export function findKernels(module: Module): Kernels {
  return {
    embed: module.kernel("embed", ["buffer", "const buffer", "const buffer", "const buffer"]),
    normalize: module.kernel("normalize", ["buffer", "const buffer"]),
    linear: module.kernel("linear", ["buffer", "const buffer", "const buffer", "i32", "i32"]),
    attend: module.kernel("attend", ["buffer", "const buffer", "buffer", "const buffer", "i32"]),
    choose: module.kernel("choose", ["buffer", "const buffer"]),
  };
}
