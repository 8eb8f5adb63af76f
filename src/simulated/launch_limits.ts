// What CUDA refuses to launch, beyond what gpupool checks itself. The figures are an H100's.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { KiB } from "../util/size.ts";

const MOST_BLOCK_Z = 64;
const MOST_SHARED_BYTES = 227 * KiB;

/** `shape` is as in `DriverKernel.launch`. */
export function checkLaunch(shape: Int32Array): void {
  const [, , , , , z, sharedBytes] = shape;
  if (sharedBytes > MOST_SHARED_BYTES) {
    const message = `A block cannot have ${sharedBytes} bytes of shared memory; the most is ${MOST_SHARED_BYTES}`;
    throw new CudaError(C.cudaErrorInvalidValue, message);
  }
  if (z > MOST_BLOCK_Z) {
    throw new CudaError(C.cudaErrorInvalidValue, `A block cannot have a z of ${z}; the most is ${MOST_BLOCK_Z}`);
  }
}
