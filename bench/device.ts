import { chooseDevice } from "../src/tools/cli/choose_device.ts";

const chosen = chooseDevice("auto", { memory: "1TiB" });

export const device = chosen.device;
export const noGpu: boolean = device.simulated;
export const hasFfi: boolean = Deno.permissions.querySync({ name: "ffi" }).state === "granted";

/** Labels a group of figures that did not come from a GPU. */
export function group(name: string): string {
  return noGpu ? `${name} (simulated device)` : name;
}

if (noGpu) console.error(`${chosen.simulatedBecause}\nUsing the simulated device, and leaving out what needs a GPU.`);
