import { CudaUnavailableError, MemoryPool, openDevice, type PinnedBuffer, PinnedPool } from "@gpupool/cuda";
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
  pinned satisfies MemoryPool;
  await pinned.allocateAsync(4) satisfies PinnedBuffer;
  pinned.scope().allocate(4).view(Float32Array) satisfies Float32Array;
  pinned.allocate(4).view(DataView) satisfies DataView;

  const kernel = device.loadModule("").kernel("twin", ["buffer", "u64"]);
  kernel.launch({ grid: 1, block: [1, 1] }, x, 1n);
  kernel.launch({ grid: 1, block: 1 }, null, 1);
  // @ts-expect-error: the arguments follow the parameter types.
  kernel.launch({ grid: 1, block: 1 }, 1, x);
  await createReport(pool.snapshot());
  throw new CudaUnavailableError("gpu", "none");
}
