import { checkInteger, checkOptions, show } from "../util/check.ts";
import { PublicDevice } from "./device.ts";
import { checkRuntime } from "./runtime.ts";
import type { Device } from "../pool/api.ts";
import { parseSize } from "../util/size.ts";
import { SimulatedDriver } from "../simulated/driver.ts";
import type { SimulatedKernel } from "../simulated/kernel.ts";

/** Options for {@linkcode createSimulatedDevice}. */
export interface SimulatedDeviceOptions {
  /** Capacity, as bytes or text. Only bytes that are written cost host memory. Default "16GiB". */
  memory?: number | string;
  /** Decides the order in which independent streams' work runs. Default 0. */
  seed?: number;
  /** CPU twins by kernel name, which run in place of the GPU code in loaded modules. */
  kernels?: Readonly<Record<string, SimulatedKernel>>;
}

// One machine for all, so that copies between simulated GPUs work.
let shared: SimulatedDriver | undefined;

/**
 * Makes a GPU in software, which needs no permission. It holds real bytes, runs queued work as late as CUDA's ordering
 * allows, and faults on access to memory that is not allocated. It says nothing about a real GPU's speed.
 */
export function createSimulatedDevice(options: SimulatedDeviceOptions = {}): Device {
  checkRuntime();
  return plugIn(shared ??= new SimulatedDriver(), options);
}

export function plugIn(driver: SimulatedDriver, options: SimulatedDeviceOptions): PublicDevice {
  checkOptions("createSimulatedDevice()", options, ["memory", "seed", "kernels"]);
  const { memory = "16GiB", seed = 0, kernels = {} } = options;
  if (typeof kernels !== "object" || kernels === null || Object.values(kernels).some((k) => typeof k !== "function")) {
    throw new TypeError(`kernels must be an object of functions by name, not ${show(kernels)}`);
  }
  checkInteger("seed", seed, Number.MIN_SAFE_INTEGER);
  return new PublicDevice(driver, driver.machine.addGpu({ memory: parseSize("memory", memory), seed, kernels }));
}
