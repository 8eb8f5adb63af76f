/**
 * A simulated GPU, for testing code that uses gpupool where there is no CUDA.
 *
 * ```ts
 * import { MemoryPool } from "@gpupool/cuda";
 * import { createSimulatedDevice } from "@gpupool/cuda/testing";
 *
 * using device = createSimulatedDevice({ memory: "80GiB" });
 * using pool = new MemoryPool(device);
 * using x = pool.allocate(4);
 * x.fill(7);
 * console.log(x.read()); // Uint8Array [7, 7, 7, 7]
 * ```
 *
 * @module
 */

export { createSimulatedDevice, type SimulatedDeviceOptions } from "./simulated_device.ts";
export type { SimulatedKernel, SimulatedLaunch } from "../simulated/kernel.ts";
