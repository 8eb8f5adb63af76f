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
  CompileOptions,
  Event,
  Graph,
  GraphMemory,
  Kernel,
  KernelParameter,
  LaunchOptions,
  Module,
  ParameterType,
  SharedEvent,
  Stream,
} from "./src/device/api.ts";
export { deviceCount, openDevice } from "./src/entry/open.ts";
export type { Snapshot, SnapshotBlock, SnapshotEvent, SnapshotFrame, SnapshotSegment } from "./src/insight/snapshot.ts";
export type { PoolStats, SizeClassStats } from "./src/insight/stats.ts";
export type {
  AllocateAsyncOptions,
  Budget,
  BudgetOptions,
  BudgetStats,
  CopyOptions,
  DebugReport,
  Device,
  DeviceBuffer,
  PinnedBuffer,
  RangeOptions,
  ResizableBuffer,
  ResizableOptions,
  Scope,
  SharedBuffer,
  ShareOptions,
  TransferOptions,
  WrapOptions,
} from "./src/pool/types.ts";
export { OutOfMemoryError } from "./src/pool/out_of_memory.ts";
export {
  MemoryPool,
  type MemoryPoolOptions,
  PinnedPool,
  type PoolOptions,
  type SleepOptions,
} from "./src/pool/pool.ts";
