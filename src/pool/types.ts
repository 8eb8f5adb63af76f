import type { CompileOptions, Module, SharedEvent, Stream } from "../device/api.ts";

/** One GPU, or a simulation of one. */
export interface Device extends Disposable {
  /** The model's name, such as "NVIDIA H100 80GB HBM3". */
  readonly name: string;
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
   * pool again; outside a capture, closing never touches the stream. A handle that this device already knows gives
   * the same `Stream` again.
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
   * Another library's memory on this GPU, as a buffer for copies and kernels. `free()` ends only the wrapper, and it is
   * up to the caller that the memory outlasts the work queued on it.
   */
  wrapMemory(pointer: Deno.PointerValue | number | bigint, byteLength: number, options?: WrapOptions): DeviceBuffer;
  /**
   * The memory behind a token from `share()`, in any process or Worker of the same user. It stays valid until this
   * buffer is freed, even if its owner exits.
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

/** Where in a buffer a transfer starts, and on which stream it runs. */
export interface TransferOptions {
  /** Bytes into this buffer. Default 0. */
  offset?: number;
  /**
   * Default: the buffer's own stream, but the source's for a copy from the GPU to pinned memory. Another one is treated
   * as by `recordStream`.
   */
  stream?: Stream;
}

/** A transfer whose length is not fixed by a typed array. */
export interface RangeOptions extends TransferOptions {
  /** How many bytes. Default: all that there are. */
  byteLength?: number;
}

/** Options for {@linkcode DeviceBuffer.copyFrom}. */
export interface CopyOptions extends RangeOptions {
  /** Bytes into the source. Default 0. */
  sourceOffset?: number;
}

/** GPU memory from a pool, aligned to 256 bytes and not initialised. The garbage collector never frees it. */
export interface DeviceBuffer extends Disposable {
  /** The size that was asked for. */
  readonly byteLength: number;
  /** The device address; 0 for an empty buffer. */
  readonly address: number;
  /** The address for FFI calls, made on first use; `null` for an empty buffer. */
  readonly pointer: Deno.PointerValue;
  /** The stream it was allocated on. */
  readonly stream: Stream;
  /** A name for it in snapshots and reports. Default "". */
  label: string;
  /** Returns the memory to the pool; work already queued on its streams is safe. A second call throws. */
  free(): void;
  /**
   * Declares that another stream uses this buffer. That stream's later work is ordered after the allocation, and after
   * `free()` the memory is not reused until the stream has done all that it had queued by then.
   */
  recordStream(stream: Stream): void;
  /** Copies from the host, in stream order. `data` may be changed as soon as this returns. */
  write(data: ArrayBufferView | ArrayBufferLike, options?: TransferOptions): void;
  /** Waits for the stream and copies to a new array. */
  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  /** Waits for the stream and fills `into`, which it returns. */
  read<T extends ArrayBufferView | ArrayBufferLike>(into: T, options?: RangeOptions): T;
  /** Like `read()`, without blocking. The copy is queued at once, so the buffer may be freed meanwhile. */
  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  /** Like `read(into)`, without blocking. The copy is queued at once, so the buffer may be freed meanwhile. */
  readAsync<T extends ArrayBufferView | ArrayBufferLike>(into: T, options?: RangeOptions): Promise<T>;
  /** Queues setting every byte to a value from 0 to 255. */
  fill(byte: number, options?: RangeOptions): void;
  /** Queues a copy from another buffer: on this GPU, on another, or pinned. */
  copyFrom(source: DeviceBuffer, options?: CopyOptions): void;
  /**
   * A buffer over the bytes from `begin` up to `end`, by default this one's end. Using it counts as using this buffer.
   * It owns nothing: `free()` ends only the subarray, and it dies with this buffer.
   */
  subarray(begin: number, end?: number): DeviceBuffer;
}

/** A buffer that changes size where it is. Only the pages in use count as reserved. */
export interface ResizableBuffer extends DeviceBuffer {
  /** The most that it can grow to. */
  readonly maxByteLength: number;
  /**
   * Changes `byteLength`, but not the address, and copies nothing. New bytes are not initialised. Pages are given back
   * once the work that is queued has finished. It cannot shrink while an open graph uses it.
   *
   * @throws {OutOfMemoryError} If there is no room. The buffer is then as it was.
   */
  resize(bytes: number): void;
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
  /** The most that the buffer can grow to. This takes addresses, but no memory. */
  maxByteLength: number;
  /** Default: the device's default stream. */
  stream?: Stream;
}

/**
 * Page-locked host memory, which `copyFrom` moves to and from the GPU without blocking. `read`, `write` and `fill` work
 * on the host, after waiting for the streams that use the buffer; so does `readAsync`, so leave the buffer live and
 * unchanged until that resolves.
 */
export interface PinnedBuffer extends DeviceBuffer {
  /** The bytes themselves, not a copy. Freeing the buffer empties every view of it. */
  view(): Uint8Array<ArrayBuffer>;
  /** The memory as another kind of typed array, such as `Float32Array`. */
  view<T extends ArrayBufferView>(type: new (buffer: ArrayBuffer) => T): T;
  /** A part of it, which is pinned too. */
  subarray(begin: number, end?: number): PinnedBuffer;
}

/** Frees many buffers at once, which is cheaper than a `using` for each. */
export interface Scope<B extends DeviceBuffer = DeviceBuffer> extends Disposable {
  /** Allocates from the pool, by default on the scope's stream. The buffer may also be freed early. */
  allocate(bytes: number, stream?: Stream): B;
  /** Lets a buffer outlive the scope, and returns it. Freeing it is then up to the caller. */
  keep(buffer: B): B;
  /** Frees the scope's buffers. */
  close(): void;
}

/** Something that `debug` mode found. */
export interface DebugReport {
  /** What went wrong. */
  readonly kind: "overrun" | "write-after-free" | "leak";
  /** The details, with the stack that allocated the buffer. */
  readonly message: string;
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
  /** Waits for room in the budget and in the pool, behind only this budget's earlier requests. */
  allocateAsync(bytes: number, options?: AllocateAsyncOptions): Promise<B>;
  /** Its figures. Also works once it is closed. */
  stats(): BudgetStats;
  /** Rejects its waiting requests and frees its buffers, after which a first `free()` of one does nothing. */
  close(): void;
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
