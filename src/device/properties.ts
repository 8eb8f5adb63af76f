// Reads what a GPU is, from CUDA's attributes.
import { C } from "../../ffi/constants.ts";
import type { DeviceProperties } from "./api.ts";

export function readProperties(attribute: (key: number) => number): DeviceProperties {
  return {
    computeCapability: 10 * attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
      attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
    multiprocessors: attribute(C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
    warpSize: attribute(C.CU_DEVICE_ATTRIBUTE_WARP_SIZE),
    maxThreadsPerBlock: attribute(C.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK),
    maxThreadsPerMultiprocessor: attribute(C.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
    maxSharedMemoryPerBlock: attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
    maxSharedMemoryPerMultiprocessor: attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
  };
}
