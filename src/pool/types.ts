import type { Stream } from "../device/api.ts";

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
