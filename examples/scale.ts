// A kernel of your own, with a CPU twin so that the examples also run without a GPU.
import { type Device, type DeviceBuffer, deviceCount, openDevice, type Stream } from "@gpupool/cuda";
import { createSimulatedDevice, type SimulatedLaunch } from "@gpupool/cuda/testing";
import { PTX } from "./scale.ptx.ts";

export function scaleTwin(gpu: SimulatedLaunch, values: number, count: number, factor: number): void {
  gpu.write(values, gpu.read(values, new Float32Array(count)).map((value) => value * factor));
}

export function anyDevice(): Device {
  return deviceCount() > 0 ? openDevice() : createSimulatedDevice({ kernels: { scale: scaleTwin } });
}

/** Returns a function that queues multiplying a buffer's floats in place, by default on its own stream. */
export function loadScale(device: Device): (values: DeviceBuffer, factor: number, stream?: Stream) => void {
  const kernel = device.loadModule(PTX).kernel("scale", ["buffer", "i32", "f32"]);
  return (values, factor, stream) => {
    const count = values.byteLength / 4;
    kernel.launch({ grid: Math.ceil(count / 256), block: 256, stream }, values, count, factor);
  };
}
