import type { Stream } from "../device/api.ts";

/** Where in a buffer a transfer starts, and on which stream it runs. */
export interface TransferOptions {
  /** Bytes into this buffer. Default 0. */
  offset?: number;
  /** Default: the buffer's own stream, but the source's for a copy to pinned memory, and in a capture the capturing one. */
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

/** One of the copies of {@linkcode DeviceBuffer.copyRanges}. */
export interface CopyRange {
  /** Bytes into the target. Default 0. */
  offset?: number;
  /** Bytes into the source. Default 0. */
  sourceOffset?: number;
  /** How many bytes. */
  byteLength: number;
}

/** Options for {@linkcode DeviceBuffer.copyRanges}. */
export type CopyRangesOptions = Pick<TransferOptions, "stream">;

/** Options for a transfer that takes a while. */
export interface ProgressOptions {
  /** Gives it up, rejecting with the signal's reason. */
  signal?: AbortSignal;
  /** Hears how many of its bytes have been moved. */
  onProgress?(done: number, total: number): void;
}

/** Options for {@linkcode DeviceBuffer.readToFile}. */
export interface ReadToFileOptions extends RangeOptions, ProgressOptions {}

/** Options for {@linkcode DeviceBuffer.writeFromFile}. */
export interface WriteFromFileOptions extends ReadToFileOptions {
  /** Bytes into the file. Default 0. */
  fileOffset?: number;
}

/**
 * GPU memory from a pool, aligned to 256 bytes and not initialised. The garbage collector never frees it. Each read,
 * write, fill, copy and launch runs after the earlier uses of the same bytes, on any stream, unless both only read.
 */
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
  /** Whether this handle has been freed, or is a subarray of one that has. */
  readonly freed: boolean;
  /** Ends this handle. With the last, the memory returns to the pool; queued work is safe. A second call throws. */
  free(): void;
  /** Another handle to the same bytes, which outlives this one and has to be freed too. It holds the whole buffer. */
  retain(): this;
  /** Resolves when the work queued on these bytes so far has finished, on every stream. Rejects if the GPU faults. */
  done(): Promise<void>;
  /**
   * Declares that another stream uses the `pointer`. That stream's later work is ordered after the allocation, and after
   * `free()` the memory is not reused until the stream has done all that it had queued by then.
   */
  recordStream(stream: Stream): void;
  /** Copies from the host, in stream order. `data` may be changed as soon as this returns. */
  write(data: ArrayBufferView | ArrayBufferLike, options?: TransferOptions): void;
  /** Waits for the earlier writes, and copies to a new array. */
  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  /** Waits for the earlier writes, and fills `into`, which it returns. */
  read<T extends ArrayBufferView | ArrayBufferLike>(into: T, options?: RangeOptions): T;
  /** Like `read()`, without blocking. The copy is queued at once, so the buffer may be freed meanwhile. */
  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  /** Like `read(into)`, without blocking. The copy is queued at once, so the buffer may be freed meanwhile. */
  readAsync<T extends ArrayBufferView | ArrayBufferLike>(into: T, options?: RangeOptions): Promise<T>;
  /** Queues setting every byte to a number from 0 to 255, or repeating one wider value, such as `Float32Array.of(1)`. */
  fill(value: number | ArrayBufferView, options?: RangeOptions): void;
  /** Queues a copy from another buffer: on this GPU, on another, or pinned. */
  copyFrom(source: DeviceBuffer, options?: CopyOptions): void;
  /**
   * Queues many copies from another buffer, or within this one, as one kernel. All are checked before any is queued. No
   * byte may be written twice, or both read and written.
   */
  copyRanges(source: DeviceBuffer, ranges: Iterable<CopyRange>, options?: CopyRangesOptions): void;
  /**
   * Fills the buffer, or a range of it, from a file. Until it has settled, any other use of those bytes throws. If it
   * fails midway, they are partly written.
   *
   * @throws {RangeError} If the file is too short. Nothing has been written then.
   */
  writeFromFile(path: string | URL, options?: WriteFromFileOptions): Promise<void>;
  /**
   * Saves the buffer, or a range of it. The file is replaced whole or not at all, which takes read and write permission
   * for its folder. Until it has settled, a write to those bytes throws. The buffer may be freed meanwhile.
   */
  readToFile(path: string | URL, options?: ReadToFileOptions): Promise<void>;
  /** A sink whose chunks are written one after another. Too many bytes are an error, and with `byteLength` too few. */
  writable(options?: RangeOptions): WritableStream<ArrayBufferView | ArrayBufferLike>;
  /** A source that reads each chunk as it is asked for. It does not keep the buffer from being freed or changed. */
  readable(options?: RangeOptions): ReadableStream<Uint8Array<ArrayBuffer>>;
  /**
   * A buffer over the bytes from `begin` up to `end`, by default this one's end. It owns nothing: `free()` ends only
   * the subarray, and it dies with this buffer. Parts that do not overlap can be used side by side.
   */
  subarray(begin: number, end?: number): DeviceBuffer;
}

/**
 * Page-locked host memory, which `copyFrom` moves to and from the GPU without blocking. `read`, `write` and `fill` work
 * on the host, after waiting for the earlier work on those bytes.
 */
export interface PinnedBuffer extends DeviceBuffer {
  /**
   * Waits for the work queued on these bytes, and gives them, not a copy. Later work is not ordered against a view that
   * is kept, so call this again each time. Freeing the buffer empties every view of it.
   */
  view(): Uint8Array<ArrayBuffer>;
  /** The memory as another kind of typed array, such as `Float32Array`. */
  view<T extends ArrayBufferView>(type: new (buffer: ArrayBuffer) => T): T;
  /** A part of it, which is pinned too. */
  subarray(begin: number, end?: number): PinnedBuffer;
}
