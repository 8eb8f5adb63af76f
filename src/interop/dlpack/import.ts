import { DL, readTensor } from "../../../ffi/dlpack.ts";
import { GpuDevice } from "../../device/device.ts";
import type { Device, WrapOptions } from "../../pool/api.ts";
import { checkOptions, isPointer, show } from "../../util/check.ts";
import { ForeignMemory } from "../foreign.ts";
import { checkCounts, denseStrides, DTYPE_NAMES, DTYPES, spannedBytes, type Tensor } from "../tensor.ts";

/** A tensor whose elements need not adjoin. Its buffer reaches from the first to the last. */
export interface StridedTensor extends Tensor {
  /** In elements. */
  readonly strides: readonly number[];
}

/**
 * Takes a `DLManagedTensorVersioned` from another library. Its deleter is called once the buffer has been freed and its
 * work has run. If this throws, the tensor is still the caller's. Needs `--allow-ffi`.
 *
 * @param options `stream` is where the producer has made it ready, and the buffer's. Default: the default stream.
 */
export function fromDLPack(device: Device, pointer: Deno.PointerValue, options: WrapOptions = {}): StridedTensor {
  const gpu = GpuDevice.from(device);
  checkOptions("fromDLPack()", options, ["stream"]);
  if (!isPointer(pointer)) throw new TypeError(`fromDLPack() takes a pointer to a tensor, not ${show(pointer)}`);
  const [tensor, onFree] = readTensor(pointer);
  const { address, deviceType, deviceId, code, bits, lanes, readOnly } = tensor;
  if (deviceType !== DL.kDLCUDA) {
    throw new TypeError(`The tensor is not in a CUDA GPU's own memory: its device type is ${deviceType}`);
  }
  if (deviceId !== gpu.ordinal) throw new TypeError(`The tensor is on GPU ${deviceId}, not on GPU ${gpu.ordinal}`);
  const dtype = DTYPE_NAMES.find((name) => DTYPES[name].code === code && DTYPES[name].bits === bits && lanes === 1);
  if (dtype === undefined) {
    throw new TypeError(`The tensor's type has no dtype: its code is ${code}, with ${bits} bits and ${lanes} lanes`);
  }
  const shape = checkCounts("The tensor's shape", tensor.shape);
  // A dimension of one element may have any stride.
  const given = tensor.strides?.map((stride, i) => shape[i] > 1 ? stride : Math.abs(stride));
  const strides = checkCounts("The tensor's strides", given ?? denseStrides(shape));
  const bytes = spannedBytes(dtype, shape, strides);
  const buffer = ForeignMemory.of(gpu).wrap(address, bytes, { stream: options.stream, onFree }, readOnly);
  return { buffer, dtype, shape, strides };
}
