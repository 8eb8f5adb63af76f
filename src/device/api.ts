/** What a kernel's author needs to know of a GPU. */
export interface DeviceProperties {
  /** As in an architecture's name: 90 for sm_90. */
  readonly computeCapability: number;
  /** How many streaming multiprocessors it has. */
  readonly multiprocessors: number;
  /** The threads in a warp. */
  readonly warpSize: number;
  /** The most threads in a block. */
  readonly maxThreadsPerBlock: number;
  /** The most threads that one multiprocessor runs at a time. */
  readonly maxThreadsPerMultiprocessor: number;
  /** The most bytes of shared memory for a block, static and dynamic together. */
  readonly maxSharedMemoryPerBlock: number;
  /** The bytes of shared memory that a multiprocessor's blocks have between them. */
  readonly maxSharedMemoryPerMultiprocessor: number;
}

/** A queue of GPU work that runs in order. */
export interface Stream extends Disposable {
  /** The `cudaStream_t`, for other libraries; `null` for the default stream. */
  readonly pointer: Deno.PointerValue;
  /** Marks the work queued so far. With `timing`, the event can be used in `elapsedSince`. */
  record(options?: { timing?: boolean }): Event;
  /** Makes later work on this stream wait for an event, without blocking the caller. */
  wait(event: Event): void;
  /** Blocks until the work queued so far has finished. */
  synchronize(): void;
  /** Resolves when the work queued so far has finished, and rejects if the GPU faults. */
  done(): Promise<void>;
  /**
   * Records the work that the synchronous `fn` queues as a CUDA graph, instead of running it. A call in `fn` that names
   * no stream goes to this one.
   */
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
  /** The milliseconds on the GPU from `start` to this event, both recorded with `timing`. It blocks until both have passed. */
  elapsedSince(start: Event): number;
  /** Optional: the CUDA event underneath is recycled by itself. */
  close(): void;
}

/** An event that can be recorded again and again, by any process that has it. It stands for its latest record. */
export interface SharedEvent extends Event {
  /** For `openSharedEvent`, until the event that was created is closed. */
  readonly token: string;
  /** Marks the work queued so far on a stream, by default the device's default stream. */
  record(stream?: Stream): void;
  /** Withdraws the token, if this is the event that was created. Those who have opened it keep it. */
  close(): void;
}

/** Captured work that can be run many times. The buffers it uses are given to no one else until it is closed. */
export interface Graph extends Disposable {
  /** Queues one run, after the earlier uses of its buffers, and by default on the stream that captured it. */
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
  /**
   * Finds an `extern "C"` kernel. `parameters` lists its parameters' types, in order, and their sizes are checked. For a
   * cubin or a fatbin that takes driver 550, and a `cuFuncGetParamInfo` call that is meant to fail, which
   * compute-sanitizer lists.
   */
  kernel<const P extends readonly KernelParameter[]>(name: string, parameters: P): Kernel<P>;
  /** Unloads the code, once its queued work has run and the graphs that use it are closed. This may wait for that work. */
  close(): void;
}

/**
 * A kernel parameter's type. `"buffer"` points to a buffer that the kernel may write, and `"const buffer"` to one that it
 * only reads, which lets other readers run beside it. Give any other address as `"u64"`.
 */
export type ParameterType =
  | "buffer"
  | "const buffer"
  | "i8"
  | "u8"
  | "i16"
  | "u16"
  | "i32"
  | "u32"
  | "i64"
  | "u64"
  | "f16"
  | "bf16"
  | "f32"
  | "f64";

/** A kernel's parameter: a type, or the size of a struct that is passed by value, from a typed array or a `DataView`. */
export type KernelParameter = ParameterType | { readonly bytes: number };

/** Options for `compile`. */
export interface CompileOptions {
  /** The file name that the compiler's log uses. Default "kernel.cu". */
  name?: string;
  /** NVRTC's options, such as "-DTILE=32" or "--use_fast_math". The architecture is the GPU's unless one names it. */
  options?: readonly string[];
}

/** A GPU function with typed parameters. */
export interface Kernel<P extends readonly KernelParameter[] = readonly ParameterType[]> {
  /** Queues the kernel, to run after the earlier uses of its buffers on any stream. */
  launch(
    options: LaunchOptions,
    ...args: {
      -readonly [I in keyof P]: P[I] extends "buffer" | "const buffer"
        ? { readonly address: number; readonly stream: Stream; free(): void } | null
        : P[I] extends "i64" | "u64" ? number | bigint
        : P[I] extends { readonly bytes: number } ? ArrayBufferView
        : number;
    }
  ): void;
}

/** The shape of a kernel launch. */
export interface LaunchOptions {
  /** Blocks in the grid, as x or [x, y, z]. With a 0 among them, as for an empty tensor, nothing runs. */
  grid: number | readonly [number, number?, number?];
  /** Threads in a block, as x or [x, y, z]. */
  block: number | readonly [number, number?, number?];
  /** Dynamic shared memory for each block, in bytes. Default 0. */
  sharedMemory?: number;
  /** Default: the stream of the GPU buffers given, which must then agree; with none, the device's default stream. */
  stream?: Stream;
}
