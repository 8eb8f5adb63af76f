import { C } from "../../ffi/constants.ts";
import type { Cuda } from "../../ffi/load.ts";
import { driverError, runtimeError } from "../../ffi/status.ts";
import { pageProperties, poolProperties, readWriteAccess } from "../../ffi/structs.ts";
import type { DriverSymbols, RuntimeSymbols } from "../../ffi/symbols.ts";
import type { ParameterType } from "./api.ts";
import { cudaKernel } from "./cuda_kernel.ts";
import { type Driver, type DriverKernel, type DriverReserve, type Handle, NULL_STREAM } from "./driver.ts";
import type { ModuleImage } from "./image.ts";

// One out-parameter for all calls: a fresh array would cost more than most of them.
const out = new ArrayBuffer(8);
const out64 = new BigUint64Array(out);
const out32 = new Uint32Array(out);

function outNumber(): number {
  return out32[0] + out32[1] * 2 ** 32;
}

function cString(bytes: Uint8Array): string {
  return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
}

/** The driver over real CUDA. */
export class CudaDriver implements Driver {
  readonly simulated = false;
  readonly #rt: RuntimeSymbols;
  readonly #cu: DriverSymbols;

  constructor(cuda: Cuda) {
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
    return cString(name);
  }

  supports(ordinal: number, feature: "pools" | "pages"): boolean {
    const attribute = feature === "pools"
      ? C.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
      : C.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
    this.#checkCu("cuDeviceGetAttribute", this.#cu.cuDeviceGetAttribute(out, attribute, this.#device(ordinal)));
    return out32[0] !== 0;
  }

  memoryInfo(): { free: number; total: number } {
    const total = new BigUint64Array(1);
    this.#checkRt("cudaMemGetInfo", this.#rt.cudaMemGetInfo(out, total));
    return { free: outNumber(), total: Number(total[0]) };
  }

  synchronize(): void {
    this.#checkRt("cudaDeviceSynchronize", this.#rt.cudaDeviceSynchronize());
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

  hostView(address: number, bytes: number): ArrayBuffer {
    return Deno.UnsafePointerView.getArrayBuffer(Deno.UnsafePointer.create(BigInt(address))!, bytes);
  }

  dropHostView(_address: number, view: ArrayBuffer): void {
    view.transfer(0);
  }

  createPool(ordinal: number): Handle {
    this.#checkRt("cudaMemPoolCreate", this.#rt.cudaMemPoolCreate(out, poolProperties(ordinal)));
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

  poolReserve(pool: Handle): DriverReserve {
    const reservedBytes = this.#getPool(pool, C.cudaMemPoolAttrReservedMemCurrent);
    // After a reset the driver's peak reads 0 until the pool next grows.
    const peakReservedBytes = Math.max(reservedBytes, this.#getPool(pool, C.cudaMemPoolAttrReservedMemHigh));
    return { reservedBytes, peakReservedBytes };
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

  createPage(ordinal: number, bytes: number): Handle {
    this.#checkCu("cuMemCreate", this.#cu.cuMemCreate(out, BigInt(bytes), pageProperties(ordinal), 0n));
    return out64[0];
  }

  releasePage(page: Handle): void {
    this.#checkCu("cuMemRelease", this.#cu.cuMemRelease(page));
  }

  mapPage(address: number, bytes: number, page: Handle): void {
    this.#checkCu("cuMemMap", this.#cu.cuMemMap(BigInt(address), BigInt(bytes), 0n, page, 0n));
  }

  grantAccess(address: number, bytes: number, ordinal: number): void {
    this.#checkCu(
      "cuMemSetAccess",
      this.#cu.cuMemSetAccess(BigInt(address), BigInt(bytes), readWriteAccess(ordinal), 1n),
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

  streamIdle(stream: Handle): boolean {
    return this.#ready("cudaStreamQuery", this.#rt.cudaStreamQuery(stream));
  }

  syncStream(stream: Handle): void {
    this.#checkRt("cudaStreamSynchronize", this.#rt.cudaStreamSynchronize(stream));
  }

  waitEvent(stream: Handle, event: Handle): void {
    this.#checkRt("cudaStreamWaitEvent", this.#rt.cudaStreamWaitEvent(stream, event, 0));
  }

  createEvent(): Handle {
    this.#checkRt("cudaEventCreateWithFlags", this.#rt.cudaEventCreateWithFlags(out, C.cudaEventDisableTiming));
    return out64[0];
  }

  destroyEvent(event: Handle): void {
    this.#checkRt("cudaEventDestroy", this.#rt.cudaEventDestroy(event));
  }

  recordEvent(event: Handle, stream: Handle): void {
    this.#checkRt("cudaEventRecord", this.#rt.cudaEventRecord(event, stream));
  }

  recordAll(event: Handle): void {
    const record = this.#cu.cuCtxRecordEvent;
    if (record !== null) return this.#checkCu("cuCtxRecordEvent", record(this.currentContext(), event));
    this.synchronize();
    this.recordEvent(event, NULL_STREAM);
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
    const values = BigUint64Array.of(Deno.UnsafePointer.value(Deno.UnsafePointer.of(log)), BigInt(log.length - 1));
    const status = this.#cu.cuModuleLoadDataEx(out, image.bytes, options.length, options, values);
    if (status === 0) return out64[0];
    const hint = status === C.cudaErrorUnsupportedPtxVersion
      ? "\nBuild it with an older nvcc, or update the driver."
      : "";
    throw driverError(this.#cu, "cuModuleLoadDataEx", status, cString(log) + hint);
  }

  unloadModule(module: Handle): void {
    this.#checkCu("cuModuleUnload", this.#cu.cuModuleUnload(module));
  }

  getKernel(module: Handle, name: string, parameters: readonly ParameterType[]): DriverKernel {
    const status = this.#cu.cuModuleGetFunction(out, module, new TextEncoder().encode(`${name}\0`));
    this.#checkCu("cuModuleGetFunction", status);
    return cudaKernel(this.#cu, out64[0], parameters.length);
  }

  beginCapture(stream: Handle): void {
    this.#checkRt("cudaStreamBeginCapture", this.#rt.cudaStreamBeginCapture(stream, C.cudaStreamCaptureModeRelaxed));
  }

  endCapture(stream: Handle): Handle {
    this.#checkRt("cudaStreamEndCapture", this.#rt.cudaStreamEndCapture(stream, out));
    const graph = out64[0];
    const status = this.#rt.cudaGraphInstantiateWithFlags(out, graph, 0n);
    this.#rt.cudaGraphDestroy(graph);
    this.#checkRt("cudaGraphInstantiateWithFlags", status);
    return out64[0];
  }

  launchGraph(graph: Handle, stream: Handle): void {
    this.#checkRt("cudaGraphLaunch", this.#rt.cudaGraphLaunch(graph, stream));
  }

  destroyGraph(graph: Handle): void {
    this.#checkRt("cudaGraphExecDestroy", this.#rt.cudaGraphExecDestroy(graph));
  }
}
