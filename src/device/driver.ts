import type { Cuda } from "../../ffi/load.ts";
import type { Exchange } from "./sharing/exchange.ts";
import type { DeviceProperties, KernelParameter } from "./api.ts";
import type { ModuleImage } from "./image.ts";

/** An opaque CUDA handle: a context, stream, event, pool, page, module or graph. */
export type Handle = bigint;

export const NULL_STREAM: Handle = 0n;

/** Bytes from one kernel argument to the next in `DriverKernel.slots`. */
export const SLOT_BYTES = 8;

export interface DriverKernel {
  /** Where the arguments go before a launch, little-endian. */
  readonly slots: DataView;
  /** Structs go here instead, at their parameters' indexes. */
  readonly structs: readonly (Uint8Array | undefined)[];
  /** The parameters' sizes in bytes, where the driver can tell. compute-sanitizer reports this as a failed call. */
  askSizes?(): number[] | undefined;
  /** `shape` is the grid's x, y and z, the block's, then the shared memory in bytes. */
  launch(shape: Int32Array, stream: Handle): void;
}

/** A place in a stream's captured work. */
export type CapturePoint = readonly unknown[];

export type Feature = "pools" | "pages" | "sharing";

export type EventKind = "plain" | "timing" | "shared";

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
  /** The libraries under it, if it is real. */
  readonly cuda?: Cuda;
  readonly exchange: Exchange;

  /** Also makes the thread's capture mode relaxed, so that its calls leave other threads' captures alone. */
  openContext(ordinal: number): Handle;
  /** 0n when there is none. */
  currentContext(): Handle;
  /** The same question, for a launch: it makes no bigint. */
  isCurrent(context: Handle): boolean;
  setContext(context: Handle): void;
  deviceName(ordinal: number): string;
  /** In hexadecimal. It is the same in every process, as an ordinal is not. */
  deviceUuid(ordinal: number): string;
  properties(ordinal: number): DeviceProperties;
  supports(ordinal: number, feature: Feature): boolean;
  memoryInfo(): { free: number; total: number };
  hostMemoryBytes(): number;
  /** What the host has available, for a GPU that shares its memory; otherwise 0. `free` leaves out the page cache. */
  sharedHostBytes(ordinal: number): number;
  /** Whether a request for more than there is fails. On Windows it gets the host's memory, and on a shared one it swaps. */
  refusesExcess(ordinal: number): boolean;
  /** Waits for all work on the GPU. During any thread's capture it fails, and invalidates that. */
  synchronize(): void;
  /** The same, slower, but safe during a capture. */
  waitForAll(): void;
  /** Gives back what Workers that have ended left behind, and returns whether there was any. */
  reclaimFromWorkers(options: { wait: boolean }): boolean;
  /** The ordinal of the GPU that an address is on. Undefined if CUDA does not know it. */
  locate(address: number): number | "host" | undefined;

  malloc(bytes: number): number;
  free(address: number): void;
  hostAlloc(bytes: number): number;
  hostFree(address: number): void;
  /** Pinned memory as an `ArrayBuffer`. Pass it to `dropHostView` before the memory is reused. */
  hostView(address: number, bytes: number): ArrayBuffer;
  dropHostView(address: number, view: ArrayBuffer): void;

  /** Makes a memory pool that keeps idle memory until it is trimmed, and takes no more than `mostBytes` from the GPU. */
  createPool(ordinal: number, mostBytes?: number): Handle;
  destroyPool(pool: Handle): void;
  mallocAsync(pool: Handle, bytes: number, stream: Handle): number;
  freeAsync(address: number, stream: Handle): void;
  trimPool(pool: Handle): void;
  /** Only real CUDA knows this. */
  poolReserve(pools: readonly Handle[]): DriverReserve | undefined;
  resetPoolPeak(pool: Handle): void;

  /** What page sizes and mapped addresses must be multiples of. */
  pageGranularity(ordinal: number): number;
  reserveRange(bytes: number): number;
  freeRange(address: number, bytes: number): void;
  createPage(ordinal: number, bytes: number, exportable?: boolean): Handle;
  /** A new file descriptor, which keeps the page's memory until it is closed. */
  exportPage(page: Handle): number;
  importPage(descriptor: number): Handle;
  closeDescriptor(descriptor: number): void;
  releasePage(page: Handle): void;
  /** One page may be mapped at several addresses. None is usable before `grantAccess`. */
  mapPage(address: number, bytes: number, page: Handle): void;
  grantAccess(address: number, bytes: number, ordinal: number, readOnly?: boolean): void;
  /** Does not wait for the work that uses the address. */
  unmapPage(address: number, bytes: number): void;

  /** Makes a non-blocking stream. */
  createStream(): Handle;
  destroyStream(stream: Handle): void;
  describeStream(stream: Handle): { context: Handle; blocking: boolean };
  /** A number that no other stream ever has; undefined if the driver is too old. */
  streamId(stream: Handle): bigint | undefined;
  /** Whether a blocking stream is capturing. Any use of the NULL stream, even a query, would invalidate that. */
  nullStreamBarred(): boolean;
  streamIdle(stream: Handle): boolean;
  syncStream(stream: Handle): void;
  waitEvent(stream: Handle, event: Handle): void;
  createEvent(kind?: EventKind): Handle;
  /** Words for a token, for `importEvent`. In the same process that gives the owner's own handle, and elsewhere a new one. */
  exportEvent(event: Handle): string[];
  importEvent(words: readonly string[], sameProcess: boolean): Handle;
  destroyEvent(event: Handle): void;
  recordEvent(event: Handle, stream: Handle): void;
  eventDone(event: Handle): boolean;
  /** The same, for a report. Asking does not hurry a simulated GPU on, as `eventDone` does. */
  peekEvent(event: Handle): boolean;
  syncEvent(event: Handle): void;
  /** Milliseconds between two timing events that have passed. */
  elapsed(start: Handle, end: Handle): number;

  /** Copies from JavaScript's memory, and waits for the stream. */
  upload(to: number, from: Uint8Array, stream: Handle): void;
  /** Copies to JavaScript's memory, and waits for the stream. */
  download(to: Uint8Array, from: number, stream: Handle): void;
  /** Queues a copy between addresses in device or pinned memory. */
  copy(to: number, from: number, bytes: number, stream: Handle): void;
  /** Queues the copies in a table in pinned memory, which run side by side. See `transfer_kernels.ts`. */
  copyRanges(table: number, rows: number, stream: Handle): void;
  copyPeer(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number, stream: Handle): void;
  fill(address: number, byte: number, bytes: number, stream: Handle): void;
  /** A graph with a `copy` or a `fill` can be made only while their addresses are mapped. These two need no such care. */
  copyByKernel(to: number, from: number, bytes: number, stream: Handle): void;
  /** Repeats a 32-bit word. */
  fillByKernel(address: number, word: number, bytes: number, stream: Handle): void;

  loadModule(image: ModuleImage): Handle;
  unloadModule(module: Handle): void;
  getKernel(module: Handle, name: string, parameters: readonly KernelParameter[]): DriverKernel;

  /** Captures in relaxed mode, which lets the pool grow and poll events meanwhile. */
  beginCapture(stream: Handle): void;
  /** Ends the capture, also when it throws, and returns an executable graph. Only an `editable` one takes a copy. */
  endCapture(stream: Handle, editable?: boolean): Handle;
  capturePoint(stream: Handle): CapturePoint;
  /** A graph like another, with a copy at a point of its capture. It is editable in the other's place. */
  withCopy(graph: Handle, at: CapturePoint, to: number, from: number, bytes: number): Handle;
  launchGraph(graph: Handle, stream: Handle): void;
  destroyGraph(graph: Handle): void;
}
