// The kernels of decoder.cu, with their parameters' types.
import type { Kernel, Module } from "@gpupool/cuda";

/** A `Row` is three 32-bit integers: the token, its position, and its sequence's slot in the key-value cache. */
export const ROW_BYTES = 12;

/** What `linear` does with each result. */
export const STORE = 0;
export const RELU = 1;
export const ADD = 2;

export interface Kernels {
  readonly embed: Kernel<["buffer", "buffer", "buffer", "buffer"]>;
  readonly normalize: Kernel<["buffer", "buffer"]>;
  readonly linear: Kernel<["buffer", "buffer", "buffer", "i32", "i32"]>;
  readonly attend: Kernel<["buffer", "buffer", "buffer", "buffer", "i32"]>;
  readonly choose: Kernel<["buffer", "buffer"]>;
}

export function findKernels(module: Module): Kernels {
  return {
    embed: module.kernel("embed", ["buffer", "buffer", "buffer", "buffer"]),
    normalize: module.kernel("normalize", ["buffer", "buffer"]),
    linear: module.kernel("linear", ["buffer", "buffer", "buffer", "i32", "i32"]),
    attend: module.kernel("attend", ["buffer", "buffer", "buffer", "buffer", "i32"]),
    choose: module.kernel("choose", ["buffer", "buffer"]),
  };
}
