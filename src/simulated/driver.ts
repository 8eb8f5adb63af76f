import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { asBytes } from "../util/bytes.ts";
import { checkSynchronous } from "../util/check.ts";
import type { DeviceProperties, KernelParameter } from "../device/api.ts";
import {
  type CapturePoint,
  type Driver,
  type DriverKernel,
  type EventKind,
  type Feature,
  type Handle,
  SLOT_BYTES,
} from "../device/driver.ts";
import type { ModuleImage } from "../device/image.ts";
import { structSlots } from "../device/parameters.ts";
import { ROW_BYTES } from "../device/transfer_kernels.ts";
import { GiB } from "../util/size.ts";
import { Allocator } from "./allocator.ts";
import { Capture, captureOf } from "./capture.ts";
import { Events } from "./events.ts";
import { SimulatedExchange } from "./exchange.ts";
import { passed, Queue } from "./gpu.ts";
import { checkAccess, readArguments, type SimulatedLaunch } from "./kernel.ts";
import { checkLaunch, checkPtxVersion, PROPERTIES } from "./launch_limits.ts";
import { Handles, Machine } from "./machine.ts";
import { Pager } from "./pager.ts";

/** A driver that needs no GPU. Work runs as late as CUDA's ordering allows, and CUDA's rules are enforced. */
export class SimulatedDriver implements Driver {
  readonly simulated = true;
  readonly machine = new Machine();
  readonly exchange = new SimulatedExchange();
  readonly #allocator = new Allocator(this.machine);
  readonly #pager = new Pager(this.machine);
  readonly #events = new Events(this.machine);
  readonly #modules = new Handles<{ kernels: ModuleImage["kernels"]; loaded: boolean }>("module");
  readonly #graphs = new Handles<Capture>("graph");
  #streamIds = 0n;

  /** How many objects of each kind exist, for finding leaks. */
  census(): Record<string, number> {
    return {
      mappings: this.machine.space.size,
      streams: this.machine.streams.size,
      pools: this.#allocator.pools.size,
      ...this.#pager.census(),
      events: this.#events.handles.size,
      tokens: this.exchange.published.size,
      modules: this.#modules.size,
      graphs: this.#graphs.size,
    };
  }

  openContext(ordinal: number): Handle {
    return BigInt(ordinal + 1);
  }

  currentContext(): Handle {
    return this.openContext(this.machine.current?.ordinal ?? -1);
  }

  isCurrent(context: Handle): boolean {
    return this.currentContext() === context;
  }

  setContext(context: Handle): void {
    this.machine.current = this.machine.gpus[Number(context) - 1];
  }

  deviceName(_ordinal: number): string {
    return "Simulated GPU";
  }

  /** One for all, so that memory can be shared between simulated devices as between processes on one GPU. */
  deviceUuid(_ordinal: number): string {
    return "0".repeat(32);
  }

  properties(_ordinal: number): DeviceProperties {
    return { ...PROPERTIES };
  }

  supports(ordinal: number, feature: Feature): boolean {
    return !this.machine.gpus[ordinal].lacks.has(feature);
  }

  memoryInfo(): { free: number; total: number } {
    const { total, used, reclaimable } = this.machine.gpu();
    return { free: Math.max(0, total - used - reclaimable), total };
  }

  hostMemoryBytes(): number {
    return 256 * GiB;
  }

  sharedHostBytes(ordinal: number): number {
    const { integrated, total, used } = this.machine.gpus[ordinal];
    return integrated ? total - used : 0;
  }

  refusesExcess(ordinal: number): boolean {
    const { integrated, oversubscribes } = this.machine.gpus[ordinal];
    return !integrated && !oversubscribes;
  }

  synchronize(): void {
    this.machine.synchronize();
  }

  waitForAll(): void {
    this.machine.waitForAll();
  }

  /** Each thread has a simulated machine of its own, which goes with it. */
  reclaimFromWorkers(): boolean {
    return false;
  }

  locate(address: number): number | "host" | undefined {
    const mapping = this.machine.space.find(address);
    return mapping && (mapping.ordinal ?? "host");
  }

  malloc(bytes: number): number {
    return this.#allocator.malloc(bytes);
  }

  free(address: number): void {
    this.#allocator.free(address);
  }

  hostAlloc(bytes: number): number {
    return this.#allocator.hostAlloc(bytes);
  }

  hostFree(address: number): void {
    this.#allocator.hostFree(address);
  }

  hostView(address: number, bytes: number): ArrayBuffer {
    const { store, base } = this.machine.space.find(address)!;
    return store.view(address - base, bytes);
  }

  dropHostView(address: number, view: ArrayBuffer): void {
    const { store, base } = this.machine.space.find(address)!;
    store.dropView(address - base, view);
  }

  createPool(ordinal: number): Handle {
    return this.#allocator.createPool(ordinal);
  }

  destroyPool(pool: Handle): void {
    this.#allocator.destroyPool(pool);
  }

  mallocAsync(pool: Handle, bytes: number, stream: Handle): number {
    return this.#allocator.mallocAsync(pool, bytes, stream);
  }

  freeAsync(address: number, stream: Handle): void {
    this.#allocator.freeAsync(address, stream);
  }

  trimPool(pool: Handle): void {
    this.#allocator.trimPool(pool);
  }

  poolReserve(pools: readonly Handle[]): undefined {
    for (const pool of pools) this.#allocator.pools.get(pool);
  }

  resetPoolPeak(pool: Handle): void {
    this.#allocator.pools.get(pool);
  }

  pageGranularity(_ordinal: number): number {
    return this.machine.pageBytes;
  }

  reserveRange(bytes: number): number {
    return this.#pager.reserveRange(bytes);
  }

  freeRange(address: number, bytes: number): void {
    this.#pager.freeRange(address, bytes);
  }

  createPage(ordinal: number, bytes: number, exportable = false): Handle {
    return this.#pager.createPage(ordinal, bytes, exportable);
  }

  exportPage(page: Handle): number {
    return this.#pager.exportPage(page);
  }

  importPage(descriptor: number): Handle {
    return this.#pager.importPage(descriptor);
  }

  closeDescriptor(descriptor: number): void {
    this.#pager.closeDescriptor(descriptor);
  }

  releasePage(page: Handle): void {
    this.#pager.releasePage(page);
  }

  mapPage(address: number, bytes: number, page: Handle): void {
    this.#pager.map(address, bytes, page);
  }

  grantAccess(address: number, bytes: number, ordinal: number, readOnly = false): void {
    this.#pager.grantAccess(address, bytes, ordinal, readOnly);
  }

  unmapPage(address: number, bytes: number): void {
    this.#pager.unmap(address, bytes);
  }

  /** `blocking` makes the kind that other libraries often have, which synchronizes with the NULL stream. */
  createStream(blocking = false): Handle {
    const queue = new Queue(this.machine.gpu());
    if (blocking) queue.gpu.blocking.add(queue);
    return this.machine.streams.add({ queue, id: ++this.#streamIds });
  }

  destroyStream(stream: Handle): void {
    const queue = this.machine.uncaptured(stream, "Destroying the stream");
    queue.gpu.blocking.delete(queue);
    this.machine.streams.remove(stream);
  }

  describeStream(stream: Handle): { context: Handle; blocking: boolean } {
    const { queue } = this.machine.stream(stream);
    return { context: this.openContext(queue.gpu.ordinal), blocking: queue.gpu.blocking.has(queue) };
  }

  streamId(stream: Handle): bigint | undefined {
    return this.machine.stream(stream).id;
  }

  nullStreamBarred(): boolean {
    return [...this.machine.gpu().blocking].some(captureOf);
  }

  streamIdle(stream: Handle): boolean {
    return passed(this.machine.uncaptured(stream, "Querying the stream").end);
  }

  syncStream(stream: Handle): void {
    this.machine.waitFor([this.machine.uncaptured(stream, "Synchronizing the stream").end]);
  }

  waitEvent(stream: Handle, event: Handle): void {
    this.#events.order(stream, event);
  }

  createEvent(kind: EventKind = "plain"): Handle {
    return this.#events.create(kind);
  }

  exportEvent(event: Handle): string[] {
    return this.#events.export(event);
  }

  importEvent(words: readonly string[]): Handle {
    return this.#events.import(words);
  }

  destroyEvent(event: Handle): void {
    this.#events.destroy(event);
  }

  recordEvent(event: Handle, stream: Handle): void {
    this.#events.record(event, stream);
  }

  eventDone(event: Handle): boolean {
    return this.#events.done(event);
  }

  peekEvent(event: Handle): boolean {
    return this.#events.peek(event);
  }

  syncEvent(event: Handle): void {
    this.#events.wait(event);
  }

  elapsed(start: Handle, end: Handle): number {
    return this.#events.elapsed(start, end);
  }

  /** Waits until a copy that was queued now could run. That takes in the streams that this one synchronizes with. */
  #takeTurn(stream: Handle): void {
    const queue = this.machine.uncaptured(stream, "A copy that blocks");
    this.machine.push(queue, { instant: true });
    this.machine.waitFor([queue.end]);
  }

  upload(to: number, from: Uint8Array, stream: Handle): void {
    this.#takeTurn(stream);
    this.machine.space.write(this.machine.gpu().ordinal, to, from);
  }

  download(to: Uint8Array, from: number, stream: Handle): void {
    this.#takeTurn(stream);
    this.machine.space.read(this.machine.gpu().ordinal, from, to);
  }

  /** In a capture, notes that the graph can be made only while some addresses are mapped. */
  #needMapped(stream: Handle, bytes: number, ...addresses: number[]): void {
    const capture = captureOf(this.machine.queue(stream));
    for (const address of addresses) capture?.copied.push({ address, bytes });
  }

  copy(to: number, from: number, bytes: number, stream: Handle): void {
    this.#needMapped(stream, bytes, to, from);
    this.#submitCopy(to, from, bytes, stream);
  }

  copyByKernel(to: number, from: number, bytes: number, stream: Handle): void {
    this.#submitCopy(to, from, bytes, stream);
  }

  #submitCopy(to: number, from: number, bytes: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu();
    const { space } = this.machine;
    const source = captureOf(this.machine.queue(stream)) ? undefined : space.find(from);
    const changed = source?.store.watch(from - source.base, bytes);
    this.machine.submit(stream, () => {
      if (changed?.()) {
        const race = `A view of pinned memory was changed while a copy of ${bytes} bytes from it was queued`;
        throw new CudaError(C.cudaErrorLaunchFailure, `${race}. Call view() again before each change: it waits.`);
      }
      space.copy(to, ordinal, from, ordinal, bytes);
    });
  }

  copyRanges(table: number, rows: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu();
    const { space } = this.machine;
    this.machine.submit(stream, () => {
      const words = new BigUint64Array(rows * ROW_BYTES / 8);
      space.read(ordinal, table, new Uint8Array(words.buffer));
      for (let at = 0; at < words.length; at += 3) {
        space.copy(Number(words[at]), ordinal, Number(words[at + 1]), ordinal, Number(words[at + 2]));
      }
    });
  }

  copyPeer(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number, stream: Handle): void {
    this.machine.uncaptured(stream, "A copy between GPUs");
    this.machine.submit(stream, () => this.machine.space.copy(to, toOrdinal, from, fromOrdinal, bytes));
  }

  fill(address: number, byte: number, bytes: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu();
    const { space } = this.machine;
    this.#needMapped(stream, bytes, address);
    this.machine.submit(stream, () => space.fill(ordinal, address, bytes, byte));
  }

  fillByKernel(address: number, word: number, bytes: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu();
    const pattern = asBytes(Uint32Array.of(word));
    this.machine.submit(stream, () => this.machine.space.repeat(ordinal, address, bytes, pattern));
  }

  loadModule({ binary, kernels, ptxVersion }: ModuleImage): Handle {
    this.machine.gpu();
    checkPtxVersion(ptxVersion);
    if (kernels === undefined && !binary) {
      throw new CudaError(C.cudaErrorInvalidKernelImage, "The module image is not PTX, a cubin or a fatbin");
    }
    return this.#modules.add({ kernels, loaded: true });
  }

  unloadModule(module: Handle): void {
    this.machine.gpu();
    this.#modules.remove(module).loaded = false;
  }

  getKernel(handle: Handle, name: string, parameters: readonly KernelParameter[]): DriverKernel {
    const gpu = this.machine.gpu();
    const module = this.#modules.get(handle);
    const { space } = this.machine;
    if (module.kernels?.has(name) === false) throw new CudaError(C.cudaErrorSymbolNotFound, `No kernel "${name}"`);
    if (!Object.hasOwn(gpu.kernels, name)) {
      const advice = `pass its CPU twin as createSimulatedDevice({ kernels: { ${name} } })`;
      throw new TypeError(`A simulated device cannot run GPU code; to launch "${name}", ${advice}`);
    }
    const slots = new DataView(new ArrayBuffer(parameters.length * SLOT_BYTES));
    const structs = structSlots(parameters);
    const launch = (shape: Int32Array, stream: Handle): void => {
      checkLaunch(shape, module.kernels?.get(name));
      const [gx, gy, gz, bx, by, bz] = shape;
      const args = readArguments({ slots, structs }, parameters);
      const view: SimulatedLaunch = {
        grid: [gx, gy, gz],
        block: [bx, by, bz],
        read(address, into) {
          space.read(gpu.ordinal, address, checkAccess("read", address, into));
          return into;
        },
        write: (address, data) => space.write(gpu.ordinal, address, checkAccess("write", address, data)),
      };
      this.machine.submit(stream, () => {
        if (!module.loaded) {
          throw new CudaError(C.cudaErrorIllegalAddress, `Kernel "${name}" ran after it was unloaded`);
        }
        checkSynchronous(`The twin of "${name}"`, gpu.kernels[name](view, ...args));
      });
    };
    return { slots, structs, launch };
  }

  beginCapture(stream: Handle): void {
    const queue = this.machine.uncaptured(stream, "Beginning a capture");
    if (queue === queue.gpu.nullStream) {
      throw new CudaError(C.cudaErrorStreamCaptureUnsupported, "The NULL stream cannot be captured");
    }
    new Capture(queue);
  }

  endCapture(stream: Handle): Handle {
    const capture = captureOf(this.machine.queue(stream));
    if (capture === undefined) throw new CudaError(C.cudaErrorInvalidValue, "The stream is not being captured");
    capture.end();
    return this.#instantiate(capture);
  }

  #instantiate(capture: Capture): Handle {
    if (capture.copied.every(({ address, bytes }) => this.machine.space.covers(address, bytes))) {
      return this.#graphs.add(capture);
    }
    throw new CudaError(
      C.cudaErrorInvalidValue,
      "A graph cannot be made while a copy's or a fill's memory is unmapped",
    );
  }

  /** It is a node that does what is added to its list. */
  capturePoint(stream: Handle): CapturePoint {
    const added: (() => void)[] = [];
    this.machine.submit(stream, () => added.forEach((work) => work()));
    return added;
  }

  withCopy(graph: Handle, at: CapturePoint, to: number, from: number, bytes: number): Handle {
    const { ordinal } = this.machine.gpu();
    const capture = this.#graphs.get(graph);
    // Runs that are queued already were launched without it.
    const launches = capture.launches;
    (at as (() => void)[]).push(() =>
      capture.running > launches && this.machine.space.copy(to, ordinal, from, ordinal, bytes)
    );
    return this.#instantiate(capture);
  }

  launchGraph(graph: Handle, stream: Handle): void {
    const queue = this.machine.uncaptured(stream, "Launching a graph");
    this.machine.push(queue, { instant: true });
    this.machine.push(queue, { after: [this.#graphs.get(graph).run(queue.end, this.machine.space)] });
  }

  destroyGraph(graph: Handle): void {
    this.machine.gpu();
    this.#graphs.remove(graph);
  }
}
