import { CudaUnavailableError } from "../../../ffi/errors.ts";
import type { PublicDevice } from "../../entry/device.ts";
import { openDevice } from "../../entry/open.ts";
import { plugIn, type SimulatedDeviceOptions } from "../../entry/simulated_device.ts";
import { SimulatedDriver } from "../../simulated/driver.ts";

export const DEVICE_CHOICES = ["auto", "cuda", "simulated"] as const;

export interface ChosenDevice {
  readonly device: PublicDevice;
  readonly kind: "cuda" | "simulated";
  /** Why it is simulated, if it is. */
  readonly simulatedBecause?: string;
}

export function chooseDevice(
  choice: typeof DEVICE_CHOICES[number] = "auto",
  options: SimulatedDeviceOptions = {},
  simulatedPageBytes?: number,
): ChosenDevice {
  let simulatedBecause = "--device simulated was given.";
  try {
    if (choice !== "simulated") return { device: openDevice() as PublicDevice, kind: "cuda" };
  } catch (error) {
    if (choice === "cuda" || !(error instanceof CudaUnavailableError)) throw error;
    simulatedBecause = error.message.split("\n")[0];
  }
  const driver = new SimulatedDriver();
  driver.machine.pageBytes = simulatedPageBytes ?? driver.machine.pageBytes;
  return { device: plugIn(driver, options), kind: "simulated", simulatedBecause };
}

export function describeDevice({ device, simulatedBecause }: ChosenDevice): string {
  if (simulatedBecause === undefined) return `Device: ${device.name}`;
  return `Device: SIMULATED on the CPU, so no time below says anything about a GPU.\nWhy: ${simulatedBecause}`;
}
