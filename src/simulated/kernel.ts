import { fromBfloat16 } from "../util/bfloat16.ts";
import { asBytes } from "../util/bytes.ts";
import { checkInteger, show } from "../util/check.ts";
import type { KernelParameter, ParameterType } from "../device/api.ts";
import { type DriverKernel, SLOT_BYTES } from "../device/driver.ts";

/** What a kernel's CPU twin sees of its launch. Touching memory that is not allocated faults the device. */
export interface SimulatedLaunch {
  /** Blocks in the grid, as [x, y, z]. */
  readonly grid: readonly [number, number, number];
  /** Threads in a block, as [x, y, z]. */
  readonly block: readonly [number, number, number];
  /** Fills `into` from device memory, and returns it. */
  read<T extends ArrayBufferView>(address: number, into: T): T;
  /** Writes to device memory. */
  write(address: number, data: ArrayBufferView): void;
}

/**
 * A kernel's CPU twin: synchronous, and called once for the whole grid. It gets a bigint for each `"i64"` or `"u64"`
 * argument, a `Uint8Array` of its own for a struct, and a number for any other; for a buffer, that is its address.
 */
// deno-lint-ignore no-explicit-any -- each twin declares its own mixture
export type SimulatedKernel = (launch: SimulatedLaunch, ...args: any[]) => void;

function readAddress(slots: DataView, at: number): number {
  return Number(slots.getBigUint64(at, true));
}

const READERS: Record<ParameterType, (slots: DataView, at: number) => number | bigint> = {
  buffer: readAddress,
  "const buffer": readAddress,
  i8: (slots, at) => slots.getInt8(at),
  u8: (slots, at) => slots.getUint8(at),
  i16: (slots, at) => slots.getInt16(at, true),
  u16: (slots, at) => slots.getUint16(at, true),
  i32: (slots, at) => slots.getInt32(at, true),
  u32: (slots, at) => slots.getUint32(at, true),
  i64: (slots, at) => slots.getBigInt64(at, true),
  u64: (slots, at) => slots.getBigUint64(at, true),
  f16: (slots, at) => slots.getFloat16(at, true),
  bf16: (slots, at) => fromBfloat16(slots.getUint16(at, true)),
  f32: (slots, at) => slots.getFloat32(at, true),
  f64: (slots, at) => slots.getFloat64(at, true),
};

export function readArguments(
  { slots, structs }: Pick<DriverKernel, "slots" | "structs">,
  parameters: readonly KernelParameter[],
): unknown[] {
  return parameters.map((type, i) =>
    typeof type === "string" ? READERS[type](slots, i * SLOT_BYTES) : structs[i]!.slice()
  );
}

/** Checks a twin's arguments to `read` or `write`, and returns the bytes. */
export function checkAccess(method: string, address: unknown, data: unknown): Uint8Array {
  checkInteger(`The address for ${method}()`, address);
  if (!ArrayBuffer.isView(data)) throw new TypeError(`${method}() takes a typed array, not ${show(data)}`);
  return asBytes(data);
}
