/**
 * Exchanges tensors with PyTorch, CuPy and other libraries in the same process, with no copy. Both calls deal in a
 * pointer to DLPack's `DLManagedTensorVersioned`, which Python keeps in a capsule named "dltensor_versioned".
 *
 * ```ts ignore
 * import { fromDLPack, toDLPack } from "@gpupool/cuda/dlpack";
 *
 * const pointer = toDLPack(buffer, { dtype: "F32", shape: [2, 3] });
 * const { buffer: same, shape } = fromDLPack(device, pointer);
 * ```
 *
 * @module
 */

export { toDLPack, type ToDLPackOptions } from "../interop/dlpack/export.ts";
export { fromDLPack, type StridedTensor } from "../interop/dlpack/import.ts";
export type { DType, Tensor } from "../interop/tensor.ts";
