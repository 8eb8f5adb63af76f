// What api.txt cannot show: parameters with defaults, and methods' type parameters. Only ever add to this file.
import {
  CudaUnavailableError,
  type Kernel,
  MemoryPool,
  openDevice,
  type ParameterType,
  type PinnedBuffer,
  PinnedPool,
  type Pool,
} from "@gpupool/cuda";
import { createReport } from "@gpupool/cuda/report";
import { createSimulatedDevice, type SimulatedLaunch } from "@gpupool/cuda/testing";

function twin(gpu: SimulatedLaunch, address: number, _seed: bigint): void {
  gpu.read(address, new Float32Array(1)) satisfies Float32Array;
}

export async function calls(): Promise<void> {
  const [device] = [openDevice(), openDevice(0), createSimulatedDevice(), createSimulatedDevice({ kernels: { twin } })];
  const pool = new MemoryPool(device);
  const pinned = new PinnedPool(device);
  const x = await pool.allocateAsync(4);
  x.read(new ArrayBuffer(4)) satisfies ArrayBuffer;
  x.read(new Float32Array(1)) satisfies Float32Array;
  await x.readAsync(new SharedArrayBuffer(4)) satisfies SharedArrayBuffer;
  await x.readAsync(new DataView(new ArrayBuffer(4))) satisfies DataView;
  pinned satisfies Pool;
  await pinned.allocateAsync(4) satisfies PinnedBuffer;
  pinned.scope().allocate(4).view(Float32Array) satisfies Float32Array;
  pinned.allocate(4).view(DataView) satisfies DataView;

  pool.emptyCache();
  const graph = device.createStream().capture(() => {});
  [graph].forEach((each) => each.launch());
  pinned.allocate(4).subarray(1).view() satisfies Uint8Array;
  pinned.budget({ limit: 4 }).tryAllocate(4) satisfies PinnedBuffer | null;
  await pool.sleep();

  const kernel = device.loadModule("").kernel("twin", ["buffer", "u64"]);
  kernel.launch({ grid: 1, block: [1, 1] }, x, 1n);
  kernel.launch({ grid: 1, block: 1 }, null, 1);
  // @ts-expect-error: the arguments follow the parameter types.
  kernel.launch({ grid: 1, block: 1 }, 1, x);
  kernel satisfies Kernel<readonly ["buffer", "u64"]>;
  const sizes: Record<ParameterType, number> = {
    "const buffer": 8,
    buffer: 8,
    i8: 1,
    u8: 1,
    i16: 2,
    u16: 2,
    i32: 4,
    u32: 4,
    i64: 8,
    u64: 8,
    f16: 2,
    bf16: 2,
    f32: 4,
    f64: 8,
  };
  device.loadModule("").kernel("any", Object.keys(sizes) as ParameterType[]) satisfies Kernel;
  (await device.compile("")).kernel("struct", [{ bytes: 8 }]).launch({ grid: 1, block: 1 }, new Float32Array(2));
  device.defaultStream.wait(device.openSharedEvent(device.createSharedEvent().token));
  device.defaultStream.record().elapsedSince(device.defaultStream.record({ timing: true })) satisfies number;
  await device.openShared(await pool.allocateShared(4).share());
  device.wrapMemory(x.pointer, 4);
  await createReport(pool.snapshot());
  throw new CudaUnavailableError("gpu", "none");
}
