import { cString, fromCString } from "../../ffi/c_string.ts";
import { C } from "../../ffi/constants.ts";
import { hostAvailableBytes, hostMemoryBytes } from "../../ffi/host_memory.ts";
import { libc } from "../../ffi/libc.ts";
import type { Cuda } from "../../ffi/load.ts";
import { hostAddress, viewOf } from "../../ffi/pointer.ts";
import { isWsl } from "../../ffi/proc.ts";
import { driverError, runtimeError } from "../../ffi/status.ts";
import { accessRights, LAYOUTS, pageProperties, poolProperties } from "../../ffi/structs.ts";
import type { DriverSymbols, RuntimeSymbols } from "../../ffi/symbols.ts";
import type { DescriptorObserver } from "./sharing/exchange.ts";
import { SocketExchange } from "./sharing/socket_exchange.ts";
import type { DeviceProperties, KernelParameter } from "./api.ts";
import { addCopy, latestNodes } from "./cuda_graph.ts";
import { cudaKernel } from "./cuda_kernel.ts";
import {
  type CapturePoint,
  type Driver,
  type DriverKernel,
  type DriverReserve,
  type EventKind,
  type Feature,
  type Handle,
  NULL_STREAM,
} from "./driver.ts";
import type { ModuleImage } from "./image.ts";
import { readProperties } from "./properties.ts";
import { MOST_ROW_BYTES, TransferKernels } from "./transfer_kernels.ts";
import { reclaim } from "./workers/reclaim.ts";

const FEATURES: Record<Feature | "rdma", number> = {
  pools: C.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
  pages: C.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
  sharing: C.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
  rdma: C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
};

const EVENT_FLAGS: Record<EventKind, number> = {
  plain: C.cudaEventDisableTiming,
  timing: 0,
  shared: C.cudaEventDisableTiming | C.cudaEventInterprocess,
};

const FIRST_WITH_POOL_CAPS = 12020;

// One out-parameter for all calls: a fresh array would cost more than most of them.
const out = new ArrayBuffer(8);
const out64 = new BigUint64Array(out);
const out32 = new Uint32Array(out);

function outNumber(): number {
  return out32[0] + out32[1] * 2 ** 32;
}

/** The driver over real CUDA. */
export class CudaDriver implements Driver {
  readonly simulated = false;
  readonly cuda: Cuda;
  readonly exchange: SocketExchange;
  readonly #rt: RuntimeSymbols;
  readonly #cu: DriverSymbols;
  /** By ordinal. */
  readonly #integrated: boolean[] = [];
  readonly #rdma: boolean[] = [];
  /** The graphs that some executable ones were made from. */
  readonly #editable = new Map<Handle, Handle>();
  /** By context. */
  readonly #transferKernels = new Map<Handle, TransferKernels>();

  constructor(cuda: Cuda, observer?: DescriptorObserver) {
    this.cuda = cuda;
    this.exchange = new SocketExchange(observer);
    this.#rt = cuda.runtime;
    this.#cu = cuda.driver;
  }

  #checkRt(call: keyof RuntimeSymbols, status: number): void {
    if (status !== 0) throw runtimeError(this.#rt, call, status);
  }

  #checkCu(call: keyof DriverSymbols, status: number): void {
    if (status !== 0) throw driverError(this.#cu, call, status);
  }

  #ready(call: keyof RuntimeSymbols, status: number): boolean {
    if (status === C.cudaErrorNotReady) return false;
    this.#checkRt(call, status);
    return true;
  }

  #device(ordinal: number): number {
    this.#checkCu("cuDeviceGet", this.#cu.cuDeviceGet(out, ordinal));
    return out32[0];
  }

  openContext(ordinal: number): Handle {
    const mode = Int32Array.of(C.cudaStreamCaptureModeRelaxed);
    this.#checkCu("cuThreadExchangeStreamCaptureMode", this.#cu.cuThreadExchangeStreamCaptureMode(mode));
    // Never released: the last release resets the context, which other libraries share.
    this.#checkCu("cuDevicePrimaryCtxRetain", this.#cu.cuDevicePrimaryCtxRetain(out, this.#device(ordinal)));
    return out64[0];
  }

  currentContext(): Handle {
    this.#checkCu("cuCtxGetCurrent", this.#cu.cuCtxGetCurrent(out));
    return out64[0];
  }

  isCurrent(context: Handle): boolean {
    return this.#cu.cuCtxGetCurrent(out) === 0 && out64[0] === context;
  }

  setContext(context: Handle): void {
    this.#checkCu("cuCtxSetCurrent", this.#cu.cuCtxSetCurrent(context));
  }

  deviceName(ordinal: number): string {
    const name = new Uint8Array(256);
    this.#checkCu("cuDeviceGetName", this.#cu.cuDeviceGetName(name, name.length - 1, this.#device(ordinal)));
    return fromCString(name);
  }

  deviceUuid(ordinal: number): string {
    const uuid = new Uint8Array(LAYOUTS.CUuuid.size);
    this.#checkCu("cuDeviceGetUuid_v2", this.#cu.cuDeviceGetUuid_v2(uuid, this.#device(ordinal)));
    return uuid.toHex();
  }

  #attribute(ordinal: number, attribute: number): number {
    this.#checkCu("cuDeviceGetAttribute", this.#cu.cuDeviceGetAttribute(out, attribute, this.#device(ordinal)));
    return out32[0];
  }

  properties(ordinal: number): DeviceProperties {
    return readProperties((attribute) => this.#attribute(ordinal, attribute));
  }

  supports(ordinal: number, feature: Feature): boolean {
    return this.#attribute(ordinal, FEATURES[feature]) !== 0;
  }

  memoryInfo(): { free: number; total: number } {
    const total = new BigUint64Array(1);
    this.#checkRt("cudaMemGetInfo", this.#rt.cudaMemGetInfo(out, total));
    return { free: outNumber(), total: Number(total[0]) };
  }

  hostMemoryBytes(): number {
    return hostMemoryBytes();
  }

  #isIntegrated(ordinal: number): boolean {
    return this.#integrated[ordinal] ??= this.#attribute(ordinal, C.CU_DEVICE_ATTRIBUTE_INTEGRATED) !== 0;
  }

  sharedHostBytes(ordinal: number): number {
    return this.#isIntegrated(ordinal) ? hostAvailableBytes() : 0;
  }

  refusesExcess(ordinal: number): boolean {
    return Deno.build.os === "linux" && !isWsl() && !this.#isIntegrated(ordinal);
  }

  synchronize(): void {
    const status = this.#rt.cudaDeviceSynchronize();
    if (status === 0) return;
    const error = runtimeError(this.#rt, "cudaDeviceSynchronize", status);
    if (status !== C.cudaErrorStreamCaptureUnsupported) throw error;
    // The capture may be one that a Worker left open when it ended.
    if (this.reclaimFromWorkers({ wait: true })) return this.synchronize();
    error.message += ". Another Worker or library is capturing a graph; stream.synchronize() works meanwhile.";
    throw error;
  }

  /**
   * CUDA cannot know which work uses a pinned byte, so freeing one waits for all of it, and a relaxed thread may do that
   * during a capture. `cudaFree` would too, but a full GPU has no byte to spare.
   */
  waitForAll(): void {
    if (this.#rt.cudaHostAlloc(out, 1n, 0) === 0) return this.#checkRt("cudaFreeHost", this.#rt.cudaFreeHost(out64[0]));
    // Closing has to work when nothing more can be pinned, since it may be what frees some.
    this.#rt.cudaGetLastError();
    this.synchronize();
  }

  reclaimFromWorkers({ wait }: { wait: boolean }): boolean {
    return reclaim(this, wait);
  }

  locate(address: number): number | "host" | undefined {
    const ask = (attribute: number) => this.#cu.cuPointerGetAttribute(out, attribute, BigInt(address));
    const status = ask(C.CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    if (status === C.cudaErrorInvalidValue) return undefined;
    this.#checkCu("cuPointerGetAttribute", status);
    if (out32[0] === C.CU_MEMORYTYPE_HOST) return "host";
    this.#checkCu("cuPointerGetAttribute", ask(C.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL));
    return out32[0];
  }

  malloc(bytes: number): number {
    this.#checkRt("cudaMalloc", this.#rt.cudaMalloc(out, BigInt(bytes)));
    return outNumber();
  }

  free(address: number): void {
    this.#checkRt("cudaFree", this.#rt.cudaFree(BigInt(address)));
  }

  hostAlloc(bytes: number): number {
    this.#checkRt("cudaHostAlloc", this.#rt.cudaHostAlloc(out, BigInt(bytes), C.cudaHostAllocPortable));
    return outNumber();
  }

  hostFree(address: number): void {
    this.#checkRt("cudaFreeHost", this.#rt.cudaFreeHost(BigInt(address)));
  }

  /** Locks pages that the process has already. */
  pin(address: number, bytes: number): void {
    const flags = C.cudaHostRegisterPortable;
    this.#checkRt("cudaHostRegister", this.#rt.cudaHostRegister(BigInt(address), BigInt(bytes), flags));
  }

  unpin(address: number): void {
    this.#checkRt("cudaHostUnregister", this.#rt.cudaHostUnregister(BigInt(address)));
  }

  hostView(address: number, bytes: number): ArrayBuffer {
    return viewOf(BigInt(address), bytes);
  }

  dropHostView(_address: number, view: ArrayBuffer): void {
    view.transfer(0);
  }

  createPool(ordinal: number, mostBytes = Infinity): Handle {
    const capped = this.cuda.driverVersion >= FIRST_WITH_POOL_CAPS && mostBytes < this.memoryInfo().total;
    const properties = poolProperties(ordinal, capped ? mostBytes : 0);
    this.#checkRt("cudaMemPoolCreate", this.#rt.cudaMemPoolCreate(out, properties));
    const pool = out64[0];
    try {
      this.#setPool(pool, C.cudaMemPoolAttrReleaseThreshold, 2n ** 64n - 1n);
    } catch (error) {
      this.#rt.cudaMemPoolDestroy(pool);
      throw error;
    }
    return pool;
  }

  #setPool(pool: Handle, attribute: number, value: bigint): void {
    out64[0] = value;
    this.#checkRt("cudaMemPoolSetAttribute", this.#rt.cudaMemPoolSetAttribute(pool, attribute, out));
  }

  #getPool(pool: Handle, attribute: number): number {
    this.#checkRt("cudaMemPoolGetAttribute", this.#rt.cudaMemPoolGetAttribute(pool, attribute, out));
    return outNumber();
  }

  destroyPool(pool: Handle): void {
    this.#checkRt("cudaMemPoolDestroy", this.#rt.cudaMemPoolDestroy(pool));
  }

  mallocAsync(pool: Handle, bytes: number, stream: Handle): number {
    this.#checkRt("cudaMallocFromPoolAsync", this.#rt.cudaMallocFromPoolAsync(out, BigInt(bytes), pool, stream));
    return outNumber();
  }

  freeAsync(address: number, stream: Handle): void {
    this.#checkRt("cudaFreeAsync", this.#rt.cudaFreeAsync(BigInt(address), stream));
  }

  trimPool(pool: Handle): void {
    this.#checkRt("cudaMemPoolTrimTo", this.#rt.cudaMemPoolTrimTo(pool, 0n));
  }

  poolReserve(pools: readonly Handle[]): DriverReserve {
    const reservedBytes = pools.reduce(
      (sum, pool) => sum + this.#getPool(pool, C.cudaMemPoolAttrReservedMemCurrent),
      0,
    );
    const peaks = pools.map((pool) => this.#getPool(pool, C.cudaMemPoolAttrReservedMemHigh));
    // After a reset the driver's peak reads 0 until the pool next grows.
    return { reservedBytes, peakReservedBytes: Math.max(reservedBytes, ...peaks) };
  }

  resetPoolPeak(pool: Handle): void {
    this.#setPool(pool, C.cudaMemPoolAttrReservedMemHigh, 0n);
  }

  pageGranularity(ordinal: number): number {
    const status = this.#cu.cuMemGetAllocationGranularity(
      out,
      pageProperties(ordinal),
      C.CU_MEM_ALLOC_GRANULARITY_MINIMUM,
    );
    this.#checkCu("cuMemGetAllocationGranularity", status);
    return outNumber();
  }

  reserveRange(bytes: number): number {
    this.#checkCu("cuMemAddressReserve", this.#cu.cuMemAddressReserve(out, BigInt(bytes), 0n, 0n, 0n));
    return outNumber();
  }

  freeRange(address: number, bytes: number): void {
    this.#checkCu("cuMemAddressFree", this.#cu.cuMemAddressFree(BigInt(address), BigInt(bytes)));
  }

  createPage(ordinal: number, bytes: number, exportable = false): Handle {
    const properties = pageProperties(ordinal, { exportable, rdma: this.#rdma[ordinal] ??= this.#hasRdma(ordinal) });
    this.#checkCu("cuMemCreate", this.#cu.cuMemCreate(out, BigInt(bytes), properties, 0n));
    return out64[0];
  }

  /** Windows has no use for it, and under WSL some drivers claim it and then cannot map such a page. */
  #hasRdma(ordinal: number): boolean {
    return Deno.build.os === "linux" && !isWsl() && this.#attribute(ordinal, FEATURES.rdma) !== 0;
  }

  exportPage(page: Handle): number {
    const status = this.#cu.cuMemExportToShareableHandle(out, page, C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0n);
    this.#checkCu("cuMemExportToShareableHandle", status);
    return out32[0];
  }

  importPage(descriptor: number): Handle {
    const type = C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    this.#checkCu(
      "cuMemImportFromShareableHandle",
      this.#cu.cuMemImportFromShareableHandle(out, BigInt(descriptor), type),
    );
    return out64[0];
  }

  closeDescriptor(descriptor: number): void {
    libc().close(descriptor);
  }

  releasePage(page: Handle): void {
    this.#checkCu("cuMemRelease", this.#cu.cuMemRelease(page));
  }

  mapPage(address: number, bytes: number, page: Handle): void {
    this.#checkCu("cuMemMap", this.#cu.cuMemMap(BigInt(address), BigInt(bytes), 0n, page, 0n));
  }

  grantAccess(address: number, bytes: number, ordinal: number, readOnly = false): void {
    this.#checkCu(
      "cuMemSetAccess",
      this.#cu.cuMemSetAccess(BigInt(address), BigInt(bytes), accessRights(ordinal, readOnly), 1n),
    );
  }

  unmapPage(address: number, bytes: number): void {
    this.#checkCu("cuMemUnmap", this.#cu.cuMemUnmap(BigInt(address), BigInt(bytes)));
  }

  createStream(): Handle {
    this.#checkRt("cudaStreamCreateWithFlags", this.#rt.cudaStreamCreateWithFlags(out, C.cudaStreamNonBlocking));
    return out64[0];
  }

  destroyStream(stream: Handle): void {
    this.#checkRt("cudaStreamDestroy", this.#rt.cudaStreamDestroy(stream));
  }

  describeStream(stream: Handle): { context: Handle; blocking: boolean } {
    this.#checkCu("cuStreamGetCtx", this.#cu.cuStreamGetCtx(stream, out));
    const context = out64[0];
    this.#checkRt("cudaStreamGetFlags", this.#rt.cudaStreamGetFlags(stream, out));
    return { context, blocking: (out32[0] & C.cudaStreamNonBlocking) === 0 };
  }

  streamId(stream: Handle): bigint | undefined {
    return this.#cu.cuStreamGetId?.(stream, out) === 0 ? out64[0] : undefined;
  }

  nullStreamBarred(): boolean {
    const status = this.#rt.cudaStreamIsCapturing(NULL_STREAM, out);
    if (status === C.cudaErrorStreamCaptureImplicit) this.#rt.cudaGetLastError();
    else this.#checkRt("cudaStreamIsCapturing", status);
    return status !== 0;
  }

  streamIdle(stream: Handle): boolean {
    return this.#ready("cudaStreamQuery", this.#rt.cudaStreamQuery(stream));
  }

  syncStream(stream: Handle): void {
    this.#checkRt("cudaStreamSynchronize", this.#rt.cudaStreamSynchronize(stream));
  }

  waitEvent(stream: Handle, event: Handle): void {
    this.#checkRt("cudaStreamWaitEvent", this.#rt.cudaStreamWaitEvent(stream, event, 0));
  }

  createEvent(kind: EventKind = "plain"): Handle {
    const check = kind === "shared" ? this.#checkSharedEvent : this.#checkRt;
    check.call(this, "cudaEventCreateWithFlags", this.#rt.cudaEventCreateWithFlags(out, EVENT_FLAGS[kind]));
    return out64[0];
  }

  #checkSharedEvent(call: keyof RuntimeSymbols, status: number): void {
    if (status === 0) return;
    const error = runtimeError(this.#rt, call, status);
    if (status === C.cudaErrorMemoryAllocation) {
      error.message +=
        ". A process can have only a few thousand shared events at once, so close those that are not needed";
    }
    error.message +=
      ". CUDA keeps shared events in /dev/shm, which has to be writable and the same for both processes: " +
      "give containers one IPC namespace, as with --ipc=host.";
    throw error;
  }

  /** CUDA does not open a handle in the process that made it, so the event itself goes along too. */
  exportEvent(event: Handle): string[] {
    const handle = new Uint8Array(LAYOUTS.cudaIpcEventHandle_t.size);
    this.#checkSharedEvent("cudaIpcGetEventHandle", this.#rt.cudaIpcGetEventHandle(handle, event));
    return [handle.toHex(), event.toString(16)];
  }

  importEvent([handle, event]: readonly string[], sameProcess: boolean): Handle {
    if (sameProcess) return BigInt(`0x${event}`);
    this.#checkSharedEvent("cudaIpcOpenEventHandle", this.#rt.cudaIpcOpenEventHandle(out, Uint8Array.fromHex(handle)));
    return out64[0];
  }

  /** Destroys an ended Worker's shared event, once those who have opened it are done. The sockets are its holders'. */
  adoptEvent(event: Handle, listener: number, peers: readonly number[]): void {
    this.exchange.adopt(event, listener, peers, () => this.destroyEvent(event));
  }

  destroyEvent(event: Handle): void {
    this.#checkRt("cudaEventDestroy", this.#rt.cudaEventDestroy(event));
  }

  recordEvent(event: Handle, stream: Handle): void {
    this.#checkRt("cudaEventRecord", this.#rt.cudaEventRecord(event, stream));
  }

  eventDone(event: Handle): boolean {
    return this.#ready("cudaEventQuery", this.#rt.cudaEventQuery(event));
  }

  peekEvent(event: Handle): boolean {
    return this.eventDone(event);
  }

  syncEvent(event: Handle): void {
    this.#checkRt("cudaEventSynchronize", this.#rt.cudaEventSynchronize(event));
  }

  elapsed(start: Handle, end: Handle): number {
    this.#checkRt("cudaEventElapsedTime", this.#rt.cudaEventElapsedTime(out, start, end));
    return new Float32Array(out)[0];
  }

  upload(to: number, from: Uint8Array, stream: Handle): void {
    const status = this.#rt.upload(BigInt(to), from, BigInt(from.length), C.cudaMemcpyHostToDevice, stream);
    this.#checkRt("cudaMemcpyAsync", status);
    this.syncStream(stream);
  }

  download(to: Uint8Array, from: number, stream: Handle): void {
    const status = this.#rt.download(to, BigInt(from), BigInt(to.length), C.cudaMemcpyDeviceToHost, stream);
    this.#checkRt("cudaMemcpyAsync", status);
    this.syncStream(stream);
  }

  copy(to: number, from: number, bytes: number, stream: Handle): void {
    const status = this.#rt.cudaMemcpyAsync(BigInt(to), BigInt(from), BigInt(bytes), C.cudaMemcpyDefault, stream);
    this.#checkRt("cudaMemcpyAsync", status);
  }

  get #transfers(): TransferKernels {
    const context = this.currentContext();
    if (!this.#transferKernels.has(context)) this.#transferKernels.set(context, new TransferKernels(this));
    return this.#transferKernels.get(context)!;
  }

  copyRanges(table: number, rows: number, stream: Handle): void {
    this.#transfers.launch("copy_ranges", rows, stream, table);
  }

  copyByKernel(to: number, from: number, bytes: number, stream: Handle): void {
    this.#transfers.launch("copy_range", Math.ceil(bytes / MOST_ROW_BYTES), stream, to, from, bytes);
  }

  fillByKernel(address: number, word: number, bytes: number, stream: Handle): void {
    this.#transfers.launch("fill_range", Math.ceil(bytes / MOST_ROW_BYTES), stream, address, word, bytes);
  }

  copyPeer(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number, stream: Handle): void {
    const status = this.#rt.cudaMemcpyPeerAsync(
      BigInt(to),
      toOrdinal,
      BigInt(from),
      fromOrdinal,
      BigInt(bytes),
      stream,
    );
    this.#checkRt("cudaMemcpyPeerAsync", status);
  }

  fill(address: number, byte: number, bytes: number, stream: Handle): void {
    this.#checkRt("cudaMemsetAsync", this.#rt.cudaMemsetAsync(BigInt(address), byte, BigInt(bytes), stream));
  }

  loadModule(image: ModuleImage): Handle {
    const log = new Uint8Array(4096);
    const options = Int32Array.of(C.CU_JIT_ERROR_LOG_BUFFER, C.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
    const values = BigUint64Array.of(hostAddress(log), BigInt(log.length - 1));
    const status = this.#cu.cuModuleLoadDataEx(out, image.bytes, options.length, options, values);
    if (status === 0) return out64[0];
    const hint = status === C.cudaErrorUnsupportedPtxVersion
      ? "\nBuild it with an older nvcc, or update the driver."
      : "";
    throw driverError(this.#cu, "cuModuleLoadDataEx", status, fromCString(log) + hint);
  }

  unloadModule(module: Handle): void {
    this.#checkCu("cuModuleUnload", this.#cu.cuModuleUnload(module));
  }

  getKernel(module: Handle, name: string, parameters: readonly KernelParameter[]): DriverKernel {
    const status = this.#cu.cuModuleGetFunction(out, module, cString(name));
    this.#checkCu("cuModuleGetFunction", status);
    return cudaKernel(this.#cu, out64[0], parameters);
  }

  beginCapture(stream: Handle): void {
    this.#checkRt("cudaStreamBeginCapture", this.#rt.cudaStreamBeginCapture(stream, C.cudaStreamCaptureModeRelaxed));
  }

  endCapture(stream: Handle, editable = false): Handle {
    this.#checkRt("cudaStreamEndCapture", this.#rt.cudaStreamEndCapture(stream, out));
    const graph = out64[0];
    const status = this.#rt.cudaGraphInstantiateWithFlags(out, graph, 0n);
    if (editable && status === 0) this.#editable.set(out64[0], graph);
    else this.#rt.cudaGraphDestroy(graph);
    this.#checkRt("cudaGraphInstantiateWithFlags", status);
    return out64[0];
  }

  capturePoint(stream: Handle): CapturePoint {
    return latestNodes(this.cuda, stream);
  }

  withCopy(executable: Handle, at: CapturePoint, to: number, from: number, bytes: number): Handle {
    const graph = this.#editable.get(executable)!;
    addCopy(this.cuda, graph, at as Handle[], to, from, bytes);
    this.#checkRt("cudaGraphInstantiateWithFlags", this.#rt.cudaGraphInstantiateWithFlags(out, graph, 0n));
    this.#editable.delete(executable);
    this.#editable.set(out64[0], graph);
    return out64[0];
  }

  launchGraph(graph: Handle, stream: Handle): void {
    this.#checkRt("cudaGraphLaunch", this.#rt.cudaGraphLaunch(graph, stream));
  }

  destroyGraph(graph: Handle): void {
    this.#checkRt("cudaGraphExecDestroy", this.#rt.cudaGraphExecDestroy(graph));
    if (this.#editable.has(graph)) this.#rt.cudaGraphDestroy(this.#editable.get(graph)!);
    this.#editable.delete(graph);
  }
}
