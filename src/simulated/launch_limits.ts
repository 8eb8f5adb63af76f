// What CUDA refuses to load or launch, beyond what gpupool checks itself.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { DeviceProperties } from "../device/api.ts";
import type { DeclaredKernel } from "../device/ptx.ts";
import { KiB } from "../util/size.ts";

/** The limits are an H100's. The architecture is one that every supported NVRTC compiles for. */
export const PROPERTIES: DeviceProperties = {
  computeCapability: 80,
  multiprocessors: 132,
  warpSize: 32,
  maxThreadsPerBlock: 1024,
  maxThreadsPerMultiprocessor: 2048,
  maxSharedMemoryPerBlock: 227 * KiB,
  maxSharedMemoryPerMultiprocessor: 228 * KiB,
};
const MOST_BLOCK_Z = 64;
/** CUDA 13 writes PTX 9, and is the newest that gpupool loads. */
const NEWEST_PTX_MAJOR = 9;

export function checkPtxVersion(version = 0): void {
  if (Math.floor(version) <= NEWEST_PTX_MAJOR) return;
  const message = `PTX ${version.toFixed(1)} is too new: the simulated driver loads up to ${NEWEST_PTX_MAJOR}.x`;
  throw new CudaError(C.cudaErrorUnsupportedPtxVersion, message);
}

function refuse(what: string): never {
  throw new CudaError(C.cudaErrorInvalidValue, `A block cannot have ${what}`);
}

/** `shape` is as in `DriverKernel.launch`. */
export function checkLaunch(shape: Int32Array, kernel: DeclaredKernel | undefined): void {
  const [, , , x, y, z, dynamicBytes] = shape;
  const { staticSharedBytes = 0, mostThreads = Infinity, block } = kernel ?? {};
  const most = PROPERTIES.maxSharedMemoryPerBlock;
  if (dynamicBytes + staticSharedBytes > most) {
    const beside = staticSharedBytes > 0 ? ` beside the kernel's own ${staticSharedBytes}` : "";
    refuse(`${dynamicBytes} bytes of shared memory${beside}; the most is ${most}`);
  }
  if (z > MOST_BLOCK_Z) refuse(`a z of ${z}; the most is ${MOST_BLOCK_Z}`);
  if (x * y * z > mostThreads) refuse(`${x * y * z} threads; the kernel's launch bounds allow ${mostThreads}`);
  if (block !== undefined && `${block}` !== `${[x, y, z]}`) {
    refuse(`the shape [${[x, y, z]}]; the kernel needs [${block}]`);
  }
}
