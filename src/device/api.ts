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
  /** Blocks until all work on the GPU has finished. */
  synchronize(): void;
  /** Waits for queued work, then closes this device's pools, graphs, modules and streams. */
  close(): void;
}

/** A queue of GPU work that runs in order. */
export interface Stream extends Disposable {
  /** The `cudaStream_t`, for other libraries; `null` for the default stream. */
  readonly pointer: Deno.PointerValue;
  /** Marks the work queued so far. */
  record(): Event;
  /** Makes later work on this stream wait for an event, without blocking the caller. */
  wait(event: Event): void;
  /** Blocks until the work queued so far has finished. */
  synchronize(): void;
  /** Resolves when the work queued so far has finished, and rejects if the GPU faults. */
  done(): Promise<void>;
  /** Records the work that the synchronous `fn` queues on this stream as a CUDA graph, instead of running it. */
  capture(fn: () => unknown, options?: CaptureOptions): Graph;
  /** Gives up the stream. Queued work still runs, and its cached memory passes to other streams afterwards. */
  close(): void;
}

/** A point in a stream's work. */
export interface Event extends Disposable {
  /** Whether the work before this point has finished. */
  query(): boolean;
  /** Blocks until the work before this point has finished. */
  synchronize(): void;
  /** Resolves when the work before this point has finished, and rejects if the GPU faults. */
  done(): Promise<void>;
  /** Optional: the CUDA event underneath is recycled by itself once it has passed. */
  close(): void;
}

/** Captured work that can be run many times. The buffers it uses are given to no one else until it is closed. */
export interface Graph extends Disposable {
  /** Queues one run, by default on the stream that captured it. */
  launch(stream?: Stream): void;
  /** Destroys the graph. Its memory returns to the pool when the last run has finished. */
  close(): void;
}

/** Options for `capture`. */
export interface CaptureOptions {
  /** Where the capture's temporaries from that memory's pool go. Each of them must be freed in the capture. */
  memory?: GraphMemory;
}

/**
 * Temporaries that several graphs share, from `pool.graphMemory()`. It is as large as the largest of them needs. Their
 * launches never overlap, on whatever streams and in whatever order.
 */
export interface GraphMemory extends Disposable {
  /** The bytes that it holds. */
  readonly byteLength: number;
  /** Takes no more captures. The memory returns once its graphs are closed too. */
  close(): void;
}

/** Loaded GPU code. */
export interface Module extends Disposable {
  /** Finds an `extern "C"` kernel. `parameters` lists its parameters' types, in order. */
  kernel<const P extends readonly ParameterType[]>(name: string, parameters: P): Kernel<P>;
  /** Waits for queued work and unloads the code, or does so once the graphs that use it are closed. */
  close(): void;
}

/** A kernel parameter's type. `"buffer"` is a pointer to a pool's buffer; give any other address as `"u64"`. */
export type ParameterType = "buffer" | "i8" | "u8" | "i16" | "u16" | "i32" | "u32" | "i64" | "u64" | "f32" | "f64";

/** A GPU function with typed parameters. */
export interface Kernel<P extends readonly ParameterType[] = readonly ParameterType[]> {
  /** Queues the kernel. A buffer from another stream is treated as by `recordStream`. */
  launch(
    options: LaunchOptions,
    ...args: {
      -readonly [I in keyof P]: P[I] extends "buffer"
        ? { readonly address: number; readonly stream: Stream; free(): void } | null
        : P[I] extends "i64" | "u64" ? number | bigint
        : number;
    }
  ): void;
}

/** The shape of a kernel launch. */
export interface LaunchOptions {
  /** Blocks in the grid, as x or [x, y, z]. */
  grid: number | readonly [number, number?, number?];
  /** Threads in a block, as x or [x, y, z]. */
  block: number | readonly [number, number?, number?];
  /** Dynamic shared memory for each block, in bytes. Default 0. */
  sharedMemory?: number;
  /** Default: the stream of the GPU buffers given, which must then agree; with none, the device's default stream. */
  stream?: Stream;
}
