import type { CompileOptions, DeviceProperties, Module, SharedEvent, Stream } from "../device/api.ts";
import type { DeviceBuffer } from "../storage/api.ts";

/** One GPU, or a simulation of one. */
export interface Device extends Disposable {
  /** The model's name, such as "NVIDIA H100 80GB HBM3". */
  readonly name: string;
  /** Its compute capability, and its limits on threads and shared memory. */
  readonly properties: DeviceProperties;
  /** CUDA's number for this GPU. */
  readonly ordinal: number;
  /** Whether this device came from `createSimulatedDevice`. */
  readonly simulated: boolean;
  /** CUDA's NULL stream. Closing it does nothing. */
  readonly defaultStream: Stream;
  /** Free and total bytes, as `cudaMemGetInfo` reports them. */
  memoryInfo(): { free: number; total: number };
  /** Makes a stream that runs independently of the default stream. */
  createStream(): Stream;
  /**
   * Adopts another library's `cudaStream_t`. Once that library destroys the stream, close the result before using a
   * pool again. A handle that this device already knows gives the same `Stream` again, on drivers before 525 after a wait
   * for the GPU.
   *
   * Closing it, a pool or the device never touches the handle, and waits for all work on the GPU instead. So keep the
   * wrapper for as long as the stream lives.
   */
  wrapStream(pointer: Deno.PointerValue): Stream;
  /** Loads PTX (as text or bytes), a cubin or a fatbin. */
  loadModule(image: string | Uint8Array): Module;
  /**
   * Compiles CUDA C++ with NVRTC, which is loaded only now, and loads the result. The event loop turns meanwhile.
   *
   * @throws {CudaError} With the compiler's log, if the source or an option is wrong.
   */
  compile(source: string, options?: CompileOptions): Promise<Module>;
  /**
   * Another library's memory on this GPU, as a buffer for copies and kernels. `free()` ends only the wrapper, and
   * `onFree` tells when the memory may go.
   */
  wrapMemory(
    pointer: Deno.PointerValue | number | bigint,
    byteLength: number,
    options?: WrapMemoryOptions,
  ): DeviceBuffer;
  /**
   * The memory behind a token from `share()`, in any process or Worker of the same user. It stays valid until this
   * buffer is freed, even if its owner exits, and counts against no pool's limit.
   *
   * @throws {TypeError} If the token is malformed, or is for another version, kind or GPU; or one side is simulated.
   * @throws {Deno.errors.NotFound} If it was withdrawn, or its owner has exited or is in another network namespace.
   * @throws {Deno.errors.PermissionDenied} If its owner is another user.
   * @throws {Deno.errors.TimedOut} If its owner's event loop did not turn for 10 seconds.
   * @throws {Deno.errors.NotSupported} If the system is not Linux.
   */
  openShared(token: string, options?: WrapOptions): Promise<DeviceBuffer>;
  /** Makes an event that streams in other processes and Workers can wait for. */
  createSharedEvent(): SharedEvent;
  /** The event behind a shared event's `token`. */
  openSharedEvent(token: string): SharedEvent;
  /** Blocks until all work on the GPU has finished. */
  synchronize(): void;
  /** Waits for queued work, then closes this device's pools, graphs, modules and streams. */
  close(): void;
}

/** Options for `wrapMemory` and `openShared`. */
export interface WrapOptions {
  /** The buffer's stream. Default: the device's default stream. */
  stream?: Stream;
}

/** Options for `wrapMemory`. */
export interface WrapMemoryOptions extends WrapOptions {
  /** Called once, when no handle, queued work or graph uses the memory any more; at the latest as the device closes. */
  onFree?: () => void;
}

/** A buffer that changes size where it is. Only the pages in use count as reserved. */
export interface ResizableBuffer extends DeviceBuffer {
  /** The most that it can grow to. */
  readonly maxByteLength: number;
  /**
   * Changes `byteLength`, but not the address, and copies nothing. New bytes are not initialised. Pages are given back
   * at the first miss, resize or `emptyCache()` after the queued work has finished, and up to 1/64 more may stay mapped.
   * It cannot shrink while an open graph uses it. A subarray throws `RangeError` while its end is past the buffer's.
   * Histories and logs show a change of size as a free and an allocation.
   *
   * @throws {OutOfMemoryError} If there is no room. The buffer is then as it was.
   */
  resize(bytes: number): void;
}

/**
 * A buffer whose bytes move to pinned host memory when the pool needs the room. They come back, in stream order and at
 * the same address, when it is used. Its `pointer` and `address` throw `TypeError`: other libraries need a `hold()`.
 */
export interface SpillableBuffer extends DeviceBuffer {
  /** Whether all of it is on the GPU, or on its way. */
  readonly resident: boolean;
  /** Starts bringing it back, if that takes no room from what is needed sooner. A cycle of uses needs no such hint. */
  prefetch(): void;
  /** An ordinary buffer over the same bytes, which stay on the GPU until that is freed and its queued work has run. */
  hold(options?: HoldOptions): DeviceBuffer;
  /** A part of it. Using that brings back all of this buffer. */
  subarray(begin: number, end?: number): SpillableBuffer;
}

/** Options for {@linkcode SpillableBuffer.hold}. */
export interface HoldOptions {
  /** Where the work through its `pointer` runs. Default: the buffer's stream. */
  stream?: Stream;
  /** Promises that this work only reads, so that the next eviction need copy nothing. Default false. */
  readOnly?: boolean;
}

/**
 * Addresses with memory only where it is committed. A copy, fill or read of any other bytes throws `RangeError`. A kernel
 * that touches them faults the GPU, as at any other bad address.
 */
export interface SparseBuffer extends DeviceBuffer {
  /** The bytes of its pages, which are usually of 2 MiB. */
  readonly committedBytes: number;
  /**
   * Adds the pages that the bytes from `begin` up to `end` lack. New ones are not initialised. Graphs stay valid.
   *
   * @throws {OutOfMemoryError} If there is no room. The buffer is then as it was.
   */
  commit(begin: number, end?: number): void;
  /** Drops the pages that lie wholly in those bytes. They serve other requests once the queued work has finished. */
  decommit(begin: number, end?: number): void;
}

/** A buffer with pages of its own, which begins as zeros, and which other processes and Workers can open. */
export interface SharedBuffer extends DeviceBuffer {
  /** Waits for the work queued on it, and gives a token for `device.openShared()`. Freeing the buffer withdraws that. */
  share(options?: ShareOptions): Promise<string>;
}

/** Options for `share()`. */
export interface ShareOptions {
  /** Makes writes through the token fail. It stops mistakes, but not a reader that means harm. Default false. */
  readOnly?: boolean;
}

/** Options for `allocateResizable`. */
export interface ResizableOptions {
  /** The most that the buffer can grow to, as bytes or text such as "1GiB". This takes addresses, but no memory. */
  maxByteLength: number | string;
  /** Default: the device's default stream. */
  stream?: Stream;
}

/** Frees many buffers at once, which is cheaper than a `using` for each. */
export interface Scope<B extends DeviceBuffer = DeviceBuffer> extends Disposable {
  /** Allocates from the pool, by default on the scope's stream. The buffer may also be freed early. */
  allocate(bytes: number, stream?: Stream): B;
  /**
   * Lets one of its buffers outlive the scope, and returns it. Freeing it is then up to the caller. A subarray of one
   * holds all of that buffer until it is freed.
   */
  keep<T extends DeviceBuffer>(buffer: T): T;
  /** Takes over a buffer, from the caller or from another scope, and returns it. This scope will free it. */
  adopt<T extends DeviceBuffer>(buffer: T): T;
  /** Frees the scope's buffers. */
  close(): void;
}

/** Options for `allocateAsync`. */
export interface AllocateAsyncOptions {
  /** Default: the device's default stream. */
  stream?: Stream;
  /** Gives up the wait, rejecting with the signal's reason. */
  signal?: AbortSignal;
}

/** Options for `pool.budget()`. */
export interface BudgetOptions {
  /** The most bytes that its buffers may have live, each rounded up to 256. Bytes, or text such as "512MiB". */
  limit: number | string;
  /** For errors and `stats()`. Default "". */
  name?: string;
}

/** A cap on one tenant's live bytes. It sets no memory aside, so the pool may run out first. */
export interface Budget<B extends DeviceBuffer = DeviceBuffer> extends Disposable {
  /** As the pool's. Past the cap it throws `OutOfMemoryError`, and calls none of the pool's handlers. */
  allocate(bytes: number, stream?: Stream): B;
  /** A buffer, or `null` if the budget or the pool has no room now. */
  tryAllocate(bytes: number, stream?: Stream): B | null;
  /**
   * Waits for room in the budget and in the pool, behind only this budget's earlier requests. So other tenants can
   * overtake it for as long as they keep the pool full, unless the caps add up to no more than the limit.
   */
  allocateAsync(bytes: number, options?: AllocateAsyncOptions): Promise<B>;
  /** Opens a scope whose buffers come from this budget. */
  scope(stream?: Stream): Scope<B>;
  /** Its figures. Also works once it is closed. */
  stats(): BudgetStats;
  /** Rejects its waiting requests and frees its buffers, after which a first `free()` of one does nothing. */
  close(): void;
}

/** A `MemoryPool`'s budget, which has that pool's other kinds of buffer too. */
export interface MemoryBudget extends Budget {
  /** It counts as its present size, so `resize` may meet the cap. */
  allocateResizable(bytes: number, options: ResizableOptions): ResizableBuffer;
  /** It counts in full, wherever its bytes are. */
  allocateSpillable(bytes: number, stream?: Stream): SpillableBuffer;
  /** It counts as its committed bytes, so `commit` may meet the cap. */
  allocateSparse(bytes: number, stream?: Stream): SparseBuffer;
  /** As the pool's. */
  allocateShared(bytes: number, stream?: Stream): SharedBuffer;
}

/** A budget's figures at one moment. */
export interface BudgetStats {
  /** As it was given. */
  name: string;
  /** The cap on `allocatedBytes`. */
  limit: number;
  /** Live bytes, as asked for. */
  requestedBytes: number;
  /** Live bytes, each buffer rounded up to 256. */
  allocatedBytes: number;
  /** The highest `allocatedBytes`. */
  peakAllocatedBytes: number;
  /** Buffers allocated and not yet freed. */
  liveBuffers: number;
  /** Buffers ever allocated. */
  allocations: number;
  /** Requests that ended in `OutOfMemoryError`, or in `null` from `tryAllocate`. */
  failedAllocations: number;
  /** Calls of `allocateAsync` that are waiting now. */
  waitingAllocations: number;
}
