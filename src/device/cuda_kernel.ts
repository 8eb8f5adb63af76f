import { C } from "../../ffi/constants.ts";
import { hostAddress } from "../../ffi/pointer.ts";
import { driverError } from "../../ffi/status.ts";
import type { DriverSymbols } from "../../ffi/symbols.ts";
import type { KernelParameter } from "./api.ts";
import { type DriverKernel, type Handle, SLOT_BYTES } from "./driver.ts";
import { structSlots } from "./parameters.ts";

/** A loaded function with its argument table built once, so that a launch only writes values. */
export function cudaKernel(cu: DriverSymbols, func: Handle, parameters: readonly KernelParameter[]): DriverKernel {
  const count = parameters.length;
  const structs = structSlots(parameters);
  // The slots, then a pointer to each. An ArrayBuffer's bytes never move.
  const memory = new ArrayBuffer((2 * count + 1) * SLOT_BYTES);
  const base = hostAddress(memory);
  const pointers = new BigUint64Array(memory, count * SLOT_BYTES);
  structs.forEach((struct, i) => pointers[i] = struct ? hostAddress(struct.buffer) : base + BigInt(i * SLOT_BYTES));
  const table = base + BigInt(count * SLOT_BYTES);
  let sharedLimit = 0;

  return {
    slots: new DataView(memory),
    structs,
    askSizes: () => parameterSizes(cu, func),
    launch(s: Int32Array, stream: Handle): void {
      if (s[6] > sharedLimit) sharedLimit = allowShared(cu, func, s[6]);
      const status = cu.cuLaunchKernel(func, s[0], s[1], s[2], s[3], s[4], s[5], s[6], stream, table, 0n);
      if (status !== 0) throw driverError(cu, "cuLaunchKernel", status);
    },
  };
}

/**
 * Returns a limit on dynamic shared memory of at least `bytes`. It starts at 48 KiB less the kernel's static memory,
 * and is never lowered, since every `Kernel` of the same function shares it.
 */
function allowShared(cu: DriverSymbols, func: Handle, bytes: number): number {
  const attribute = C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  const limit = new Int32Array(1);
  let status = cu.cuFuncGetAttribute(limit, attribute, func);
  if (status === 0 && limit[0] < bytes) status = cu.cuFuncSetAttribute(func, attribute, bytes);
  if (status !== 0) throw driverError(cu, `Asking for ${bytes} bytes of shared memory`, status);
  return Math.max(limit[0], bytes);
}

function parameterSizes(cu: DriverSymbols, func: Handle): number[] | undefined {
  if (cu.cuFuncGetParamInfo === null) return undefined;
  const sizes: number[] = [];
  const offset = new BigUint64Array(1);
  const size = new BigUint64Array(1);
  for (;;) {
    const status = cu.cuFuncGetParamInfo(func, BigInt(sizes.length), offset, size);
    // An index past the last parameter is the only way to learn their number.
    if (status !== 0) return status === C.cudaErrorInvalidValue ? sizes : undefined;
    sizes.push(Number(size[0]));
  }
}
