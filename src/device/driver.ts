import type { ParameterType } from "./api.ts";
import type { ModuleImage } from "./image.ts";

/** An opaque CUDA handle: a context, stream, event, pool, page, module or graph. */
export type Handle = bigint;

export const NULL_STREAM: Handle = 0n;

/** Bytes from one kernel argument to the next in `DriverKernel.slots`. */
export const SLOT_BYTES = 8;

export interface DriverKernel {
  /** Where the arguments go before a launch, little-endian. */
  readonly slots: DataView;
  /** The parameters' sizes in bytes, where the driver can tell. compute-sanitizer reports this as a failed call. */
  askSizes?(): number[] | undefined;
  /** `shape` is the grid's x, y and z, the block's, then the shared memory in bytes. */
  launch(shape: Int32Array, stream: Handle): void;
}

export interface DriverReserve {
  reservedBytes: number;
  peakReservedBytes: number;
}

/**
 * All that gpupool asks of CUDA, with CUDA's own rules: calls act on the thread's current context, and a failure throws
 * a `CudaError`. Reach it through `Context`, which sees to the former.
 */
export interface Driver {
  readonly simulated: boolean;

  openContext(ordinal: number): Handle;
  /** 0n when there is none. */
  currentContext(): Handle;
  /** The same question, for a launch: it makes no bigint. */
  isCurrent(context: Handle): boolean;
  setContext(context: Handle): void;
  deviceName(ordinal: number): string;
  supports(ordinal: number, feature: "pools" | "pages"): boolean;
  memoryInfo(): { free: number; total: number };
  synchronize(): void;

  malloc(bytes: number): number;
  free(address: number): void;
  hostAlloc(bytes: number): number;
  hostFree(address: number): void;
  /** Pinned memory as an `ArrayBuffer`. Pass it to `dropHostView` before the memory is reused. */
  hostView(address: number, bytes: number): ArrayBuffer;
  dropHostView(address: number, view: ArrayBuffer): void;

  /** Makes a memory pool that keeps idle memory until it is trimmed. */
  createPool(ordinal: number): Handle;
  destroyPool(pool: Handle): void;
  mallocAsync(pool: Handle, bytes: number, stream: Handle): number;
  freeAsync(address: number, stream: Handle): void;
  trimPool(pool: Handle): void;
  /** Only real CUDA knows this. */
  poolReserve(pool: Handle): DriverReserve | undefined;
  resetPoolPeak(pool: Handle): void;

  /** What page sizes and mapped addresses must be multiples of. */
  pageGranularity(ordinal: number): number;
  reserveRange(bytes: number): number;
  freeRange(address: number, bytes: number): void;
  createPage(ordinal: number, bytes: number): Handle;
  releasePage(page: Handle): void;
  /** One page may be mapped at several addresses. None is usable before `grantAccess`. */
  mapPage(address: number, bytes: number, page: Handle): void;
  grantAccess(address: number, bytes: number, ordinal: number): void;
  /** Does not wait for the work that uses the address. */
  unmapPage(address: number, bytes: number): void;

  /** Makes a non-blocking stream. */
  createStream(): Handle;
  destroyStream(stream: Handle): void;
  describeStream(stream: Handle): { context: Handle; blocking: boolean };
  /** A number that no other stream ever has; undefined if the driver is too old. */
  streamId(stream: Handle): bigint | undefined;
  streamIdle(stream: Handle): boolean;
  syncStream(stream: Handle): void;
  waitEvent(stream: Handle, event: Handle): void;
  createEvent(): Handle;
  destroyEvent(event: Handle): void;
  recordEvent(event: Handle, stream: Handle): void;
  /** Records the end of all work on the GPU, or on an older driver waits for it. Breaks any capture under way. */
  recordAll(event: Handle): void;
  eventDone(event: Handle): boolean;
  /** The same, for a report. Asking does not hurry a simulated GPU on, as `eventDone` does. */
  peekEvent(event: Handle): boolean;
  syncEvent(event: Handle): void;

  /** Copies from JavaScript's memory, and waits for the stream. */
  upload(to: number, from: Uint8Array, stream: Handle): void;
  /** Copies to JavaScript's memory, and waits for the stream. */
  download(to: Uint8Array, from: number, stream: Handle): void;
  /** Queues a copy between addresses in device or pinned memory. */
  copy(to: number, from: number, bytes: number, stream: Handle): void;
  copyPeer(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number, stream: Handle): void;
  fill(address: number, byte: number, bytes: number, stream: Handle): void;

  loadModule(image: ModuleImage): Handle;
  unloadModule(module: Handle): void;
  getKernel(module: Handle, name: string, parameters: readonly ParameterType[]): DriverKernel;

  /** Captures in relaxed mode, which lets the pool grow and poll events meanwhile. */
  beginCapture(stream: Handle): void;
  /** Ends the capture, also when it throws, and returns an executable graph. */
  endCapture(stream: Handle): Handle;
  launchGraph(graph: Handle, stream: Handle): void;
  destroyGraph(graph: Handle): void;
}
