/**
 * A caching GPU memory pool, for Deno programs that drive CUDA: their own kernels, cuBLAS or an inference engine. A warm
 * allocation makes no call into CUDA, memory is never reused while a stream or a graph may touch it, and running out of
 * memory comes with an explanation.
 *
 * ```ts ignore
 * import { MemoryPool, openDevice } from "@gpupool/cuda";
 *
 * using device = openDevice(); // GPU 0; run with --allow-ffi
 * using pool = new MemoryPool(device, { limit: "8GiB" });
 * using x = pool.allocate(16);
 * x.write(Float32Array.of(1, 2, 3, 4));
 * // Hand x.pointer to cuBLAS, or x itself to a kernel of your own.
 * console.log(x.read(new Float32Array(4)), pool.summary());
 * ```
 *
 * It needs Deno 2.7.6 or later, an NVIDIA driver and libcudart 11.8, 12 or 13, but no compiler. Importing it loads no
 * library and needs no permission. With no GPU, use `createSimulatedDevice()` from `@gpupool/cuda/testing`.
 *
 * ```sh
 * deno run -A jsr:@gpupool/cuda/cli doctor        # what CUDA was found, or what is missing
 * deno run -A jsr:@gpupool/cuda/cli churn         # trains a network on raw CUDA and on the pool
 * deno run -A jsr:@gpupool/cuda/cli report FILE   # why a gpupool, PyTorch or RMM program ran out of memory
 * ```
 *
 * ## Where to look
 *
 * | To | See |
 * | --- | --- |
 * | Allocate, set a limit, and read the figures | {@linkcode MemoryPool}, {@linkcode DeviceBuffer} |
 * | Hold little more than is live | `backend: "expandable"` in {@linkcode MemoryPoolOptions} |
 * | Run a model that is larger than the GPU | {@linkcode SpillableBuffer} |
 * | Order work, await it, and capture graphs | {@linkcode Stream} |
 * | Compile and launch kernels | {@linkcode Device}, {@linkcode Kernel} |
 * | Copy without blocking | {@linkcode PinnedPool} |
 * | Serve a model | {@linkcode GraphMemory}, {@linkcode ResizableBuffer}, {@linkcode SparseBuffer}, {@linkcode Budget}, {@linkcode SleepOptions} |
 * | Share with other processes, Workers and Python | {@linkcode SharedBuffer}, {@linkcode SharedEvent} |
 * | Find out why memory ran out | {@linkcode OutOfMemoryError}, and `createReport` in `@gpupool/cuda/report` |
 *
 * ## Limits
 *
 * - Buffers are freed by `free()`, `using` or a scope, never by the garbage collector.
 * - A pool belongs to one thread. Each Worker makes its own.
 * - Work through a raw `pointer` is not ordered for you. If it is on another stream, say so with `recordStream`.
 * - It has run on Linux x86-64 with one H100 or H200. Windows, WSL, Arm and several real GPUs are untried.
 *
 * The manual, with the benchmarks, is the `docs` folder of this package's files.
 *
 * @module
 */

export { CudaError, CudaUnavailableError } from "./ffi/errors.ts";
export type {
  CaptureOptions,
  CompileOptions,
  DeviceProperties,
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
export type {
  Snapshot,
  SnapshotBlock,
  SnapshotEvent,
  SnapshotFrame,
  SnapshotSegment,
} from "./src/observe/snapshot_format.ts";
export type { PoolStats, SizeClassStats } from "./src/observe/stats_format.ts";
export type {
  AllocateAsyncOptions,
  Budget,
  BudgetOptions,
  BudgetStats,
  Device,
  HoldOptions,
  MemoryBudget,
  ResizableBuffer,
  ResizableOptions,
  Scope,
  SharedBuffer,
  ShareOptions,
  SparseBuffer,
  SpillableBuffer,
  WrapMemoryOptions,
  WrapOptions,
} from "./src/pool/api.ts";
export type { DebugReport } from "./src/observe/findings.ts";
export type {
  CopyOptions,
  CopyRange,
  CopyRangesOptions,
  DeviceBuffer,
  PinnedBuffer,
  ProgressOptions,
  RangeOptions,
  ReadToFileOptions,
  TransferOptions,
  WriteFromFileOptions,
} from "./src/storage/api.ts";
export { OutOfMemoryError } from "./src/allocator/out_of_memory.ts";
export {
  MemoryPool,
  type MemoryPoolOptions,
  PinnedPool,
  type Pool,
  type PoolOptions,
  type SleepOptions,
} from "./src/pool/pool.ts";
