import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { checkSynchronous } from "../check.ts";
import type { ParameterType } from "../device/api.ts";
import { type Driver, type DriverKernel, type Handle, SLOT_BYTES } from "../device/driver.ts";
import type { ModuleImage } from "../device/image.ts";
import { Allocator } from "./allocator.ts";
import { Capture, type CapturedPoint, captureOf } from "./capture.ts";
import { type Gpu, passed, type Point, Queue } from "./gpu.ts";
import { checkAccess, readArguments, type SimulatedLaunch } from "./kernel.ts";
import { Handles, Machine } from "./machine.ts";
import { GRANULARITY, Pager } from "./pager.ts";

interface SimulatedEvent {
  readonly gpu: Gpu;
  at?: Point | CapturedPoint;
  /** Queries left until the work before it runs. Without this, a loop that only polls would never end. */
  patience: number;
  peeks: number;
}

/** A program that reads its statistics this often is waiting for them to change. */
const MOST_PEEKS = 1000;

/** A driver that needs no GPU. Work runs as late as CUDA's ordering allows, and CUDA's rules are enforced. */
export class SimulatedDriver implements Driver {
  readonly simulated = true;
  readonly machine = new Machine();
  readonly #allocator = new Allocator(this.machine);
  readonly #pager = new Pager(this.machine);
  readonly #events = new Handles<SimulatedEvent>("event");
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
      events: this.#events.size,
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

  supports(_ordinal: number, _feature: "pools" | "pages"): boolean {
    return true;
  }

  memoryInfo(): { free: number; total: number } {
    const { total, used } = this.machine.gpu();
    return { free: total - used, total };
  }

  synchronize(): void {
    this.machine.synchronize("Synchronizing the device");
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

  poolReserve(pool: Handle): undefined {
    this.#allocator.pools.get(pool);
  }

  resetPoolPeak(pool: Handle): void {
    this.#allocator.pools.get(pool);
  }

  pageGranularity(_ordinal: number): number {
    return GRANULARITY;
  }

  reserveRange(bytes: number): number {
    return this.#pager.reserveRange(bytes);
  }

  freeRange(address: number, bytes: number): void {
    this.#pager.freeRange(address, bytes);
  }

  createPage(ordinal: number, bytes: number): Handle {
    return this.#pager.createPage(ordinal, bytes);
  }

  releasePage(page: Handle): void {
    this.#pager.releasePage(page);
  }

  mapPage(address: number, bytes: number, page: Handle): void {
    this.#pager.map(address, bytes, page);
  }

  grantAccess(address: number, bytes: number, ordinal: number): void {
    this.#pager.grantAccess(address, bytes, ordinal);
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
    const { queue } = this.machine.streams.get(stream);
    return { context: this.openContext(queue.gpu.ordinal), blocking: queue.gpu.blocking.has(queue) };
  }

  streamId(stream: Handle): bigint | undefined {
    return this.machine.streams.get(stream).id;
  }

  streamIdle(stream: Handle): boolean {
    return passed(this.machine.uncaptured(stream, "Querying the stream").end);
  }

  syncStream(stream: Handle): void {
    this.machine.waitFor([this.machine.uncaptured(stream, "Synchronizing the stream").end]);
  }

  waitEvent(stream: Handle, event: Handle): void {
    const queue = this.machine.queue(stream), { at } = this.#events.get(event);
    if (at === undefined) return;
    if ("capture" in at) return at.capture.add(queue, at);
    const capture = captureOf(queue);
    if (capture) throw capture.violate(C.cudaErrorStreamCaptureIsolation, "Waiting for outside work");
    this.machine.push(queue, { after: [at], instant: true });
  }

  createEvent(): Handle {
    return this.#events.add({ gpu: this.machine.gpu(), patience: 0, peeks: 0 });
  }

  #event(handle: Handle): SimulatedEvent {
    const event = this.#events.get(handle);
    this.machine.checkCurrent(event.gpu, "event");
    return event;
  }

  destroyEvent(event: Handle): void {
    this.#event(event);
    this.#events.remove(event);
  }

  recordEvent(handle: Handle, stream: Handle): void {
    const queue = this.machine.queue(stream), event = this.#event(handle), capture = captureOf(queue);
    if (!capture) this.machine.push(queue, { instant: true });
    event.at = capture?.point(queue) ?? queue.end;
    event.peeks = 0;
    event.patience = 4 + queue.gpu.random(8);
  }

  recordAll(handle: Handle): void {
    const event = this.#event(handle), all = new Queue(event.gpu);
    all.push({ after: this.machine.everything("Recording the whole context"), instant: true });
    event.at = all.end;
    event.peeks = 0;
    event.patience = 4 + event.gpu.random(8);
  }

  #points(event: Handle): Point[] {
    const { at } = this.#event(event);
    if (at !== undefined && "capture" in at) throw at.capture.violate(C.cudaErrorCapturedEvent, "Querying the event");
    return at === undefined ? [] : [at];
  }

  eventDone(event: Handle): boolean {
    const points = this.#points(event);
    if (--this.#event(event).patience < 0) this.machine.waitFor(points);
    return points.every(passed);
  }

  peekEvent(event: Handle): boolean {
    const points = this.#points(event);
    if (++this.#event(event).peeks > MOST_PEEKS) this.machine.waitFor(points);
    return points.every(passed);
  }

  syncEvent(event: Handle): void {
    this.machine.waitFor(this.#points(event));
  }

  upload(to: number, from: Uint8Array, stream: Handle): void {
    this.syncStream(stream);
    this.machine.space.write(this.machine.gpu().ordinal, to, from);
  }

  download(to: Uint8Array, from: number, stream: Handle): void {
    this.syncStream(stream);
    this.machine.space.read(this.machine.gpu().ordinal, from, to);
  }

  copy(to: number, from: number, bytes: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu();
    this.copyPeer(to, ordinal, from, ordinal, bytes, stream);
  }

  copyPeer(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number, stream: Handle): void {
    this.machine.submit(stream, () => this.machine.space.copy(to, toOrdinal, from, fromOrdinal, bytes));
  }

  fill(address: number, byte: number, bytes: number, stream: Handle): void {
    const { ordinal } = this.machine.gpu(), { space } = this.machine;
    this.machine.submit(
      stream,
      () => space.each(ordinal, address, bytes, (store, at, _, n) => store.fill(at, n, byte)),
    );
  }

  loadModule({ binary, kernels }: ModuleImage): Handle {
    this.machine.gpu();
    if (kernels === undefined && !binary) {
      throw new CudaError(C.cudaErrorInvalidKernelImage, "The module image is not PTX, a cubin or a fatbin");
    }
    return this.#modules.add({ kernels, loaded: true });
  }

  unloadModule(module: Handle): void {
    this.machine.gpu();
    this.#modules.remove(module).loaded = false;
  }

  getKernel(handle: Handle, name: string, parameters: readonly ParameterType[]): DriverKernel {
    const gpu = this.machine.gpu(), module = this.#modules.get(handle), { space } = this.machine;
    if (module.kernels?.has(name) === false) throw new CudaError(C.cudaErrorSymbolNotFound, `No kernel "${name}"`);
    if (!Object.hasOwn(gpu.kernels, name)) {
      const advice = `pass its CPU twin as createSimulatedDevice({ kernels: { ${name} } })`;
      throw new TypeError(`A simulated device cannot run GPU code; to launch "${name}", ${advice}`);
    }
    const slots = new DataView(new ArrayBuffer(parameters.length * SLOT_BYTES));
    const launch = ([gx, gy, gz, bx, by, bz]: Int32Array, stream: Handle): void => {
      const args = readArguments(slots, parameters);
      const view: SimulatedLaunch = {
        grid: [gx, gy, gz],
        block: [bx, by, bz],
        read: (address, into) => (space.read(gpu.ordinal, address, checkAccess("read", address, into)), into),
        write: (address, data) => space.write(gpu.ordinal, address, checkAccess("write", address, data)),
      };
      this.machine.submit(stream, () => {
        if (!module.loaded) {
          throw new CudaError(C.cudaErrorIllegalAddress, `Kernel "${name}" ran after it was unloaded`);
        }
        checkSynchronous(`The twin of "${name}"`, gpu.kernels[name](view, ...args));
      });
    };
    return { slots, launch };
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
    return this.#graphs.add(capture);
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
