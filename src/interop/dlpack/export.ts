import { DL, ExportedTensor } from "../../../ffi/dlpack.ts";
import type { Stream } from "../../device/api.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { SpillableBuffer } from "../../pool/api.ts";
import type { DeviceBuffer } from "../../storage/api.ts";
import { PoolBuffer } from "../../storage/buffer.ts";
import { checkOptions, show } from "../../util/check.ts";
import { checkBuffer, checkCounts, checkDType, denseStrides, type DType, DTYPES, spannedBytes } from "../tensor.ts";
import { Exports, handOver } from "./borrowed.ts";

/** Options for {@linkcode toDLPack}. */
export interface ToDLPackOptions {
  /** The type of the elements. */
  dtype: DType;
  /** The length of each dimension, outermost first. */
  shape: readonly number[];
  /** In elements. Default: dense, with the last dimension innermost. */
  strides?: readonly number[];
  /** Where the consumer will use it. Default: the default stream, as for PyTorch and CuPy. */
  stream?: Stream;
}

/** An owning handle whose bytes stay on the GPU. */
function pin(buffer: PoolBuffer, stream: GpuStream): PoolBuffer {
  return "hold" in buffer ? (buffer as PoolBuffer & SpillableBuffer).hold({ stream }) as PoolBuffer : buffer.retain();
}

/**
 * Gives a buffer to another library, as a pointer to a `DLManagedTensorVersioned`. The consumer's stream waits for the
 * work queued so far, and the buffer's later uses wait for that stream. The memory stays until the deleter is called,
 * from any thread, even if the buffer is freed or its pool or device is closed. Needs `--allow-ffi`.
 */
export function toDLPack(buffer: DeviceBuffer, options: ToDLPackOptions): Deno.PointerObject {
  const source = checkBuffer("The first argument of toDLPack()", buffer);
  checkOptions("toDLPack()", options, ["dtype", "shape", "strides", "stream"]);
  const { context, table } = source.stream;
  context.checkNotCapturing("give a buffer to another library");
  const stream = table.default.resolve(options.stream);
  const dtype = checkDType(options.dtype);
  const shape = checkCounts("The shape", options.shape);
  const strides = options.strides === undefined ? denseStrides(shape) : checkCounts("The strides", options.strides);
  if (strides.length !== shape.length) {
    throw new RangeError(`The shape ${show(shape)} and the strides ${show(strides)} must be of one length`);
  }
  const bytes = spannedBytes(dtype, shape, strides);
  if (bytes > source.byteLength) {
    throw new RangeError(
      `${dtype} of shape ${show(shape)} spans ${bytes} bytes, but the buffer has ${source.byteLength}`,
    );
  }

  const own = PoolBuffer.viewOf(source);
  own.storage.checkBacked?.(own.start, own.start + bytes);

  const exports = Exports.of(context);
  exports.collectSome();
  const view = PoolBuffer.viewOf(pin(source, stream));
  try {
    const { storage, start } = view;
    const { bits, code } = DTYPES[dtype];
    if (bytes > 0 && (storage.address + start) % Math.ceil(bits / 8) !== 0) {
      throw new RangeError(`A subarray from ${own.start} is not aligned for ${dtype}`);
    }
    handOver(view, stream);
    const tensor = new ExportedTensor({
      address: bytes === 0 ? 0 : storage.address + start,
      deviceType: storage.onHost ? DL.kDLCUDAHost : DL.kDLCUDA,
      deviceId: storage.onHost ? 0 : context.ordinal,
      code,
      bits,
      lanes: 1,
      shape,
      strides,
      readOnly: !storage.writable,
    });
    exports.add({ tensor, view, storage: own.storage, stream, start: own.start, end: own.start + bytes });
    return tensor.pointer;
  } catch (error) {
    view.free();
    throw error;
  }
}
