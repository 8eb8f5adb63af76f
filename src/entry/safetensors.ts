/**
 * Loads and saves models in the safetensors format, between files and the GPU.
 *
 * ```ts ignore
 * import { MemoryPool, openDevice } from "@gpupool/cuda";
 * import { loadSafetensors, saveSafetensors } from "@gpupool/cuda/safetensors";
 *
 * using device = openDevice();
 * using pool = new MemoryPool(device);
 * using model = await loadSafetensors(pool, "Llama-3.1-8B");
 * const { buffer, dtype, shape } = model.get("lm_head.weight")!;
 * await saveSafetensors("head.safetensors", { head: { buffer, dtype, shape } });
 * ```
 *
 * @module
 */

export type { DType, Tensor } from "../interop/tensor.ts";
export { type LoadOptions, loadSafetensors, type Tensors } from "../io/safetensors/load.ts";
export { type SaveOptions, saveSafetensors } from "../io/safetensors/save.ts";
