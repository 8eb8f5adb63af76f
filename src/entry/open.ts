import { CudaError, CudaUnavailableError } from "../../ffi/errors.ts";
import { type Cuda, loadCuda } from "../../ffi/load.ts";
import { checkInteger, checkOptions, show } from "../util/check.ts";
import { CudaDriver } from "../device/cuda_driver.ts";
import { WorkerDriver } from "../device/workers/worker_driver.ts";
import type { Device } from "../pool/api.ts";
import { IN_WORKER } from "../../ffi/thread.ts";
import { PublicDevice } from "./device.ts";
import { checkRuntime } from "./runtime.ts";

const drivers = new Map<Cuda, CudaDriver>();

/**
 * Opens a GPU, loading CUDA on first use. Needs `--allow-ffi`, and never falls back to a simulation.
 *
 * @param ordinal CUDA's number for the GPU.
 * @param options `library` is libcudart's path, or its folder, in place of the search for it.
 * @throws {CudaUnavailableError} If the permission, library, driver or GPU is missing.
 */
export function openDevice(ordinal: number = 0, options: { library?: string } = {}): Device {
  checkRuntime();
  checkInteger("The GPU's ordinal", ordinal);
  checkOptions("openDevice()", options, ["library"]);
  const { library } = options;
  if (library !== undefined && (typeof library !== "string" || library === "")) {
    throw new TypeError(`library must be a path, not ${show(library)}`);
  }
  const cuda = loadCuda(library);
  if (ordinal >= cuda.deviceCount) {
    const seen = cuda.deviceCount === 1 ? "only GPU 0" : `GPUs 0 to ${cuda.deviceCount - 1}`;
    throw new CudaUnavailableError("gpu", `Cannot open GPU ${ordinal}: CUDA sees ${seen}. Check CUDA_VISIBLE_DEVICES.`);
  }
  // Deno loads this on first use, which would stall the event loop for 10 ms in the program's first wait.
  void globalThis.setImmediate;
  const keepsJournal = IN_WORKER && Deno.build.os === "linux";
  if (!drivers.has(cuda)) drivers.set(cuda, keepsJournal ? new WorkerDriver(cuda) : new CudaDriver(cuda));
  try {
    const driver = drivers.get(cuda)!;
    driver.reclaimFromWorkers({ wait: false });
    return new PublicDevice(driver, ordinal);
  } catch (error) {
    if (!(error instanceof CudaError)) throw error;
    const advice = "It may be full, or held exclusively by another process: check nvidia-smi.";
    throw new CudaUnavailableError("gpu", `Cannot open GPU ${ordinal}: ${error.message}. ${advice}`);
  }
}

/** The number of GPUs that CUDA sees; 0 when CUDA cannot be loaded, for which `openDevice()` gives the reason. */
export function deviceCount(): number {
  checkRuntime();
  try {
    return loadCuda().deviceCount;
  } catch (error) {
    if (error instanceof CudaUnavailableError) return 0;
    throw error;
  }
}
