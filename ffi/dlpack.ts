// DLPack's `DLManagedTensorVersioned`, in memory of the C library's, which outlives any thread's JavaScript.
import { LIBC } from "./environment.ts";

/** Constants and offsets under their names in dlpack.h, which the tests compare them with. */
export const DL = { DLPACK_MAJOR_VERSION: 1, DLPACK_FLAG_BITMASK_READ_ONLY: 1, kDLCUDA: 2, kDLCUDAHost: 3 } as const;
export const DL_LAYOUT = {
  size: 80,
  fields: {
    "version.major": 0,
    "version.minor": 4,
    "deleter": 16,
    "flags": 24,
    "dl_tensor.data": 32,
    "dl_tensor.device.device_type": 40,
    "dl_tensor.device.device_id": 44,
    "dl_tensor.ndim": 48,
    "dl_tensor.dtype.code": 52,
    "dl_tensor.dtype.bits": 53,
    "dl_tensor.dtype.lanes": 54,
    "dl_tensor.shape": 56,
    "dl_tensor.strides": 64,
    "dl_tensor.byte_offset": 72,
  },
} as const;

const AT = DL_LAYOUT.fields;
/** The first with all the types that safetensors has. */
const MINOR_VERSION = 1;
const MOST_DIMENSIONS = 64;

export interface ManagedTensor {
  readonly address: number;
  readonly deviceType: number;
  readonly deviceId: number;
  readonly code: number;
  readonly bits: number;
  readonly lanes: number;
  readonly shape: number[];
  /** Before DLPack 1.2, a dense tensor could leave them out. */
  readonly strides: number[] | undefined;
  readonly readOnly: boolean;
}

/**
 * The deleter is C's `time`, which stores the clock in the struct's version. A callback into JavaScript would wait for
 * the event loop, and so deadlock a thread that JavaScript is waiting for.
 */
const SYMBOLS = {
  calloc: { parameters: ["usize", "usize"], result: "pointer" },
  free: { parameters: ["pointer"], result: "void" },
  deleter: { name: globalThis.Deno?.build.os === "windows" ? "_time64" : "time", type: "pointer" },
} as const;

let c: Deno.DynamicLibrary<typeof SYMBOLS>["symbols"] | undefined;

function fieldsAt(pointer: Deno.PointerObject, bytes: number = DL_LAYOUT.size): DataView {
  return new DataView(Deno.UnsafePointerView.getArrayBuffer(pointer, bytes));
}

/** A struct that has been given to a consumer. */
export class ExportedTensor {
  readonly pointer: Deno.PointerObject;
  readonly #fields: DataView;

  constructor(tensor: ManagedTensor & { strides: number[] }) {
    const { shape, strides } = tensor;
    const bytes = DL_LAYOUT.size + 16 * shape.length;
    c ??= Deno.dlopen(LIBC[Deno.build.os] ?? "libSystem.B.dylib", SYMBOLS).symbols;
    this.pointer = c.calloc(1n, BigInt(bytes))!;
    const fields = this.#fields = fieldsAt(this.pointer, bytes);
    const arrays = Deno.UnsafePointer.value(this.pointer) + BigInt(DL_LAYOUT.size);
    fields.setUint32(AT["version.major"], DL.DLPACK_MAJOR_VERSION, true);
    fields.setUint32(AT["version.minor"], MINOR_VERSION, true);
    fields.setBigUint64(AT["deleter"], Deno.UnsafePointer.value(c.deleter), true);
    fields.setUint8(AT["flags"], tensor.readOnly ? DL.DLPACK_FLAG_BITMASK_READ_ONLY : 0);
    fields.setBigUint64(AT["dl_tensor.data"], BigInt(tensor.address), true);
    fields.setInt32(AT["dl_tensor.device.device_type"], tensor.deviceType, true);
    fields.setInt32(AT["dl_tensor.device.device_id"], tensor.deviceId, true);
    fields.setInt32(AT["dl_tensor.ndim"], shape.length, true);
    fields.setUint8(AT["dl_tensor.dtype.code"], tensor.code);
    fields.setUint8(AT["dl_tensor.dtype.bits"], tensor.bits);
    fields.setUint16(AT["dl_tensor.dtype.lanes"], tensor.lanes, true);
    fields.setBigUint64(AT["dl_tensor.shape"], arrays, true);
    fields.setBigUint64(AT["dl_tensor.strides"], arrays + BigInt(8 * shape.length), true);
    [...shape, ...strides].forEach((count, i) => fields.setBigInt64(DL_LAYOUT.size + 8 * i, BigInt(count), true));
  }

  get deleted(): boolean {
    return this.#fields.getUint32(AT["version.major"], true) !== DL.DLPACK_MAJOR_VERSION;
  }

  free(): void {
    c!.free(this.pointer);
  }
}

/** Reads a producer's struct. Calling the second result gives it back. */
export function readTensor(pointer: Deno.PointerObject): [ManagedTensor, () => void] {
  const fields = fieldsAt(pointer);
  const major = fields.getUint32(AT["version.major"], true);
  if (major !== DL.DLPACK_MAJOR_VERSION) {
    throw new TypeError(
      `That is no DLManagedTensorVersioned of DLPack 1: its version reads ${major}. ` +
        "In Python, ask for one with __dlpack__(max_version=(1, 0)).",
    );
  }
  const dimensions = fields.getInt32(AT["dl_tensor.ndim"], true);
  if (dimensions < 0 || dimensions > MOST_DIMENSIONS) {
    throw new RangeError(`A tensor has 0 to ${MOST_DIMENSIONS} dimensions, not ${dimensions}`);
  }
  const pointerAt = (at: number) => Deno.UnsafePointer.create(fields.getBigUint64(at, true));
  function countsAt(at: number): number[] | undefined {
    const array = pointerAt(at);
    if (array === null) return dimensions === 0 ? [] : undefined;
    return Array.from({ length: dimensions }, (_, i) => Number(new Deno.UnsafePointerView(array).getBigInt64(8 * i)));
  }
  const shape = countsAt(AT["dl_tensor.shape"]);
  if (shape === undefined) throw new TypeError(`The tensor has ${dimensions} dimensions, but no shape`);
  const tensor = {
    address: Number(
      fields.getBigUint64(AT["dl_tensor.data"], true) + fields.getBigUint64(AT["dl_tensor.byte_offset"], true),
    ),
    deviceType: fields.getInt32(AT["dl_tensor.device.device_type"], true),
    deviceId: fields.getInt32(AT["dl_tensor.device.device_id"], true),
    code: fields.getUint8(AT["dl_tensor.dtype.code"]),
    bits: fields.getUint8(AT["dl_tensor.dtype.bits"]),
    lanes: fields.getUint16(AT["dl_tensor.dtype.lanes"], true),
    shape,
    strides: countsAt(AT["dl_tensor.strides"]),
    readOnly: (fields.getUint8(AT["flags"]) & DL.DLPACK_FLAG_BITMASK_READ_ONLY) !== 0,
  };
  const signature = { parameters: ["pointer"], result: "void" } as const;
  const deleter = pointerAt(AT["deleter"]) as Deno.PointerValue<typeof signature>;
  return [tensor, () => deleter && new Deno.UnsafeFnPointer(deleter, signature).call(pointer)];
}
