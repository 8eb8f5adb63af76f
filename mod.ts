/**
 * A caching GPU memory pool, for Deno programs that drive CUDA: their own kernels, cuBLAS or an inference engine. A warm
 * allocation makes no call into CUDA, streams and graphs change a program's speed but never its bytes, and a model may
 * be larger than the GPU.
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
 * | Load and save models, and exchange tensors | `@gpupool/cuda/safetensors`, `@gpupool/cuda/dlpack` |
 * | Order work, await it, and capture graphs | {@linkcode Stream} |
 * | Compile and launch kernels | {@linkcode Device}, {@linkcode Kernel} |
 * | Copy without blocking | {@linkcode PinnedPool} |
 * | Serve a model | {@linkcode GraphMemory}, {@linkcode ResizableBuffer}, {@linkcode SparseBuffer}, {@linkcode Budget}, {@linkcode SleepOptions} |
 * | Share with other processes, Workers and Python | {@linkcode SharedBuffer}, {@linkcode SharedEvent} |
 * | Find out why memory ran out | {@linkcode OutOfMemoryError}, and `createReport` in `@gpupool/cuda/report` |
 *
 * ## Coming from PyTorch or RMM
 *
 * | PyTorch (`torch.cuda`) | RMM | gpupool |
 * | --- | --- | --- |
 * | Built in | `pool_memory_resource` | `new MemoryPool(device)` |
 * | `caching_allocator_alloc(n, stream=s)` | `device_buffer(n, s)` | `pool.allocate(n, s)` |
 * | `del tensor` | The destructor | `buffer.free()`, `using` or `pool.scope()` |
 * | `tensor.detach()` | `shared_ptr` | `buffer.retain()` |
 * | `tensor.data_ptr()` | `buffer.data()` | `buffer.address`, `buffer.pointer` |
 * | `tensor.record_stream(s)` | `buffer.set_stream(s)`, with your own events | Nothing; for a raw pointer, `recordStream(s)` |
 * | `ExternalStream(p)` | `cuda_stream_view(p)` | `device.wrapStream(p)` |
 * | `with graph(g):` | | `stream.capture(fn)` |
 * | `graph(g, pool=graph_pool_handle())` | | `stream.capture(fn, { memory })`, in any order |
 * | `tensor[begin:end]` | | `buffer.subarray(begin, end)` |
 * | `tensor.resize_(n)`, which copies | `buffer.resize(n, s)`, which copies | `allocateResizable`, `buffer.resize(n)` |
 * | vLLM's `sleep()`, `wake_up()` | | `pool.sleep()`, `pool.wake()` |
 * | A tensor through `torch.multiprocessing` | | `allocateShared`, `share()`, `openShared()` |
 * | `Event(interprocess=True)` | | `device.createSharedEvent()` |
 * | `Event(enable_timing=True)`, `elapsed_time` | | `record({ timing: true })`, `elapsedSince` |
 * | `torch.as_tensor` of another library's array | | `device.wrapMemory(p, n)` |
 * | `to_dlpack`, `from_dlpack` | | `toDLPack`, `fromDLPack` |
 * | `safetensors.torch.load_file` | | `loadSafetensors(pool, path)` |
 * | accelerate's `cpu_offload` | cuDF's spilling | `pool.allocateSpillable(n)` |
 * | `pin_memory=True` | `pinned_host_memory_resource` | `new PinnedPool(device)` |
 * | | `initial_pool_size` | `initialSize` |
 * | `set_per_process_memory_fraction(0.8)` | `maximum_pool_size` | `limit: "80%"`, `pool.setLimit()` |
 * | | `limiting_resource_adaptor` | `pool.budget({ limit })` |
 * | `expandable_segments:True` | | `backend: "expandable"` |
 * | `PYTORCH_CUDA_ALLOC_CONF` | | `GPUPOOL_CONF` |
 * | `empty_cache()` | | `pool.emptyCache()` |
 * | `memory_allocated()`, `max_memory_allocated()` | `statistics_resource_adaptor` | `stats().allocatedBytes`, `peakAllocatedBytes` |
 * | `memory_reserved()` | `pool_size()` | `stats().reservedBytes` |
 * | `reset_peak_memory_stats()` | | `pool.resetPeakStats()` |
 * | `memory_stats()["num_ooms"]` | | `stats().failedAllocations` |
 * | `memory_summary()` | | `pool.summary()` |
 * | `mem_get_info()` | `available_device_memory()` | `device.memoryInfo()` |
 * | `memory._record_memory_history()` | `logging_resource_adaptor` | `history`, `log` |
 * | `memory._snapshot()` | | `pool.snapshot()` |
 * | | `failure_callback_resource_adaptor` | `onPressure`, `onOutOfMemory` |
 * | | `tracking_resource_adaptor` | `debug` |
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
