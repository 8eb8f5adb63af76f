// The driver of a Worker. It enters each thing in the journal after making it, and strikes it out before giving it
// back, so that whenever the Worker ends, nothing is given back twice.
import { C } from "../../../ffi/constants.ts";
import { CudaError } from "../../../ffi/errors.ts";
import { libc, LINUX } from "../../../ffi/libc.ts";
import type { Cuda } from "../../../ffi/load.ts";
import { CudaDriver } from "../cuda_driver.ts";
import type { CapturePoint, EventKind, Handle } from "../driver.ts";
import type { ModuleImage } from "../image.ts";
import { Journal, type Kind } from "./journal.ts";

export class WorkerDriver extends CudaDriver {
  readonly #journal: Journal;
  readonly #pinnedBytes = new Map<number, number>();

  constructor(cuda: Cuda) {
    const journal = new Journal();
    super(cuda, {
      opened: (kind, descriptor, event = 0n) =>
        journal.add({ kind, context: 0n, handle: BigInt(descriptor), bytes: Number(event) }),
      closing: (kind, descriptor) => journal.remove(kind, BigInt(descriptor)),
    });
    this.#journal = journal;
  }

  #made<T extends Handle | number>(kind: Kind, handle: T, bytes = 0): T {
    this.#journal.add({ kind, context: this.currentContext(), handle: BigInt(handle), bytes });
    return handle;
  }

  #going<T extends Handle | number>(kind: Kind, handle: T): T {
    this.#journal.remove(kind, BigInt(handle));
    return handle;
  }

  override malloc(bytes: number): number {
    return this.#made("memory", super.malloc(bytes));
  }

  override free(address: number): void {
    super.free(this.#going("memory", address));
  }

  /** `cudaFreeHost` is all or nothing. Pages of its own can be unlocked, and yet stay for a view that has outlived it. */
  override hostAlloc(bytes: number): number {
    const { PROT_READ, PROT_WRITE, MAP_PRIVATE, MAP_ANONYMOUS } = LINUX;
    const mapped = libc().mmap(0n, BigInt(bytes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0n);
    const address = Number(BigInt.asIntN(64, mapped));
    if (address < 0) throw new CudaError(C.cudaErrorMemoryAllocation, `The system has no ${bytes} bytes to lock`);
    try {
      this.pin(address, bytes);
    } catch (error) {
      libc().munmap(BigInt(address), BigInt(bytes));
      throw error;
    }
    this.#pinnedBytes.set(address, bytes);
    return this.#made("pinned", address, bytes);
  }

  override hostFree(address: number): void {
    this.unpin(this.#going("pinned", address));
    libc().munmap(BigInt(address), BigInt(this.#pinnedBytes.get(address)!));
    this.#pinnedBytes.delete(address);
  }

  override hostView(address: number, bytes: number): ArrayBuffer {
    return super.hostView(this.#made("view", address, bytes), bytes);
  }

  override dropHostView(address: number, view: ArrayBuffer): void {
    super.dropHostView(this.#going("view", address), view);
  }

  override createPool(ordinal: number, mostBytes?: number): Handle {
    return this.#made("pool", super.createPool(ordinal, mostBytes));
  }

  override destroyPool(pool: Handle): void {
    super.destroyPool(this.#going("pool", pool));
  }

  override mallocAsync(pool: Handle, bytes: number, stream: Handle): number {
    return this.#made("poolMemory", super.mallocAsync(pool, bytes, stream));
  }

  override freeAsync(address: number, stream: Handle): void {
    super.freeAsync(this.#going("poolMemory", address), stream);
  }

  override reserveRange(bytes: number): number {
    return this.#made("range", super.reserveRange(bytes), bytes);
  }

  override freeRange(address: number, bytes: number): void {
    super.freeRange(this.#going("range", address), bytes);
  }

  override createPage(ordinal: number, bytes: number, exportable?: boolean): Handle {
    return this.#made("page", super.createPage(ordinal, bytes, exportable));
  }

  override importPage(descriptor: number): Handle {
    return this.#made("page", super.importPage(descriptor));
  }

  override releasePage(page: Handle): void {
    super.releasePage(this.#going("page", page));
  }

  override mapPage(address: number, bytes: number, page: Handle): void {
    super.mapPage(address, bytes, page);
    this.#made("mapping", address, bytes);
  }

  override unmapPage(address: number, bytes: number): void {
    super.unmapPage(this.#going("mapping", address), bytes);
  }

  override createStream(): Handle {
    return this.#made("stream", super.createStream());
  }

  override destroyStream(stream: Handle): void {
    super.destroyStream(this.#going("stream", stream));
  }

  /** Another library's stream may be gone by the time that anyone would ask it. */
  override describeStream(stream: Handle): { context: Handle; blocking: boolean } {
    this.#made("foreignWork", this.currentContext());
    return super.describeStream(stream);
  }

  override createEvent(kind?: EventKind): Handle {
    return this.#made(kind === "shared" ? "sharedEvent" : "event", super.createEvent(kind));
  }

  override importEvent(words: readonly string[], sameProcess: boolean): Handle {
    const event = super.importEvent(words, sameProcess);
    return sameProcess ? event : this.#made("sharedEvent", event);
  }

  override adoptEvent(event: Handle, listener: number, peers: readonly number[]): void {
    super.adoptEvent(this.#made("sharedEvent", event), listener, peers);
  }

  override destroyEvent(event: Handle): void {
    super.destroyEvent(this.#going("sharedEvent", this.#going("event", event)));
  }

  override loadModule(image: ModuleImage): Handle {
    return this.#made("module", super.loadModule(image));
  }

  override unloadModule(module: Handle): void {
    super.unloadModule(this.#going("module", module));
  }

  override beginCapture(stream: Handle): void {
    super.beginCapture(stream);
    this.#made("capture", stream);
  }

  override endCapture(stream: Handle, editable?: boolean): Handle {
    return this.#made("graph", super.endCapture(this.#going("capture", stream), editable));
  }

  override withCopy(graph: Handle, at: CapturePoint, to: number, from: number, bytes: number): Handle {
    return this.#made("graph", super.withCopy(graph, at, to, from, bytes));
  }

  override destroyGraph(graph: Handle): void {
    super.destroyGraph(this.#going("graph", graph));
  }
}
