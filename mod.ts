/**
 * A caching GPU memory pool for Deno. Importing it loads no library and needs no permission.
 *
 * ```ts ignore
 * import { MemoryPool, openDevice } from "@gpupool/cuda";
 *
 * using device = openDevice(); // needs --allow-ffi
 * using pool = new MemoryPool(device, { limit: "8GiB" });
 * using x = pool.allocate(4096);
 * x.write(new Float32Array(1024).fill(1));
 * console.log(x.read(new Float32Array(1024)), pool.summary());
 * ```
 *
 * @module
 */

export { CudaError, CudaUnavailableError } from "./ffi/errors.ts";
export type {
  CaptureOptions,
  Device,
  Event,
  Graph,
  GraphMemory,
  Kernel,
  LaunchOptions,
  Module,
  ParameterType,
  Stream,
} from "./src/device/api.ts";
export { deviceCount, openDevice } from "./src/device/open.ts";
export type { Snapshot, SnapshotBlock, SnapshotEvent, SnapshotFrame, SnapshotSegment } from "./src/insight/snapshot.ts";
export type { PoolStats, SizeClassStats } from "./src/insight/stats.ts";
export type {
  AllocateAsyncOptions,
  Budget,
  BudgetOptions,
  BudgetStats,
  CopyOptions,
  DebugReport,
  DeviceBuffer,
  PinnedBuffer,
  RangeOptions,
  ResizableBuffer,
  ResizableOptions,
  Scope,
  TransferOptions,
} from "./src/pool/types.ts";
export { OutOfMemoryError } from "./src/pool/out_of_memory.ts";
export {
  MemoryPool,
  type MemoryPoolOptions,
  PinnedPool,
  type PoolOptions,
  type SleepOptions,
} from "./src/pool/pool.ts";
