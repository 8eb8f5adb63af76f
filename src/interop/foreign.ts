// Buffers over memory that is not a pool's: another library's, or another owner's shared buffer.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import type { Driver } from "../device/driver.ts";
import type { GpuGraph } from "../device/graph.ts";
import { ReleaseQueue } from "../device/release_queue.ts";
import type { Claim } from "../device/sharing/exchange.ts";
import { parseToken } from "../device/sharing/token.ts";
import { type Fence, type Timeline, whenOver } from "../device/timeline.ts";
import type { WrapMemoryOptions, WrapOptions } from "../pool/api.ts";
import { PoolCore } from "../pool/core.ts";
import { pinnedSettings } from "../pool/options.ts";
import type { DeviceBuffer } from "../storage/api.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import type { SlotPool, Staging } from "../storage/copies.ts";
import { Dependents } from "../storage/dependents.ts";
import type { PinnedStorage } from "../storage/pinned_storage.ts";
import { sharedRecord } from "../storage/shared_records.ts";
import { Storage, type StorageOptions, type StorageOwner } from "../storage/storage.ts";
import { Uses } from "../storage/uses.ts";
import { View } from "../storage/view.ts";
import { checkFunction, checkInteger, checkOptions, explainIfPosted, isPointer, show } from "../util/check.ts";
import { cleanUpEach } from "../util/each.ts";
import { nextTurn } from "../util/turn.ts";
import { Pager } from "../vm/mapping.ts";
import { Reserve } from "../vm/reserve.ts";
import { VirtualRange } from "../vm/virtual_range.ts";

/** One record, by address, for all wrapped memory. So two wrappers of the same bytes are ordered like one. */
const wrappedUses = new WeakMap<Driver, Uses>();

function addressIn(pointer: unknown): number {
  if (pointer === null) return 0;
  const value = isPointer(pointer) ? Deno.UnsafePointer.value(pointer) : pointer;
  if (typeof value === "number" || typeof value === "bigint") return checkInteger("The address to wrap", Number(value));
  throw new TypeError(
    `wrapMemory() takes a Deno.PointerValue or an address, not ${show(pointer)}${explainIfPosted(pointer)}`,
  );
}

export class ForeignMemory implements StorageOwner, Staging, Resource {
  closed = false;
  readonly asleep = false;
  readonly #device: GpuDevice;
  readonly #dependents: Dependents;
  readonly #releases: ReleaseQueue;
  /** What is to be done once nothing uses a storage: a program's `onFree`, or unmapping. */
  readonly #whenUnused = new Map<Storage, () => void>();
  /** Those steps run outside the release queue, since they may call back into it. */
  readonly #due: (() => void)[] = [];
  #watching = false;
  #pager: Pager | undefined;
  #staging: PoolCore | undefined;

  private constructor(device: GpuDevice) {
    this.#device = device;
    this.#dependents = new Dependents(device.context);
    this.#releases = new ReleaseQueue(device.context);
    device.context.resources.add(this);
    device.context.deferredFrees = this;
  }

  static of(device: GpuDevice): ForeignMemory {
    device.context.checkOpen();
    return device.context.deferredFrees as ForeignMemory | undefined ?? new ForeignMemory(device);
  }

  wrap(pointer: unknown, byteLength: number, options: WrapMemoryOptions, readOnly = false): DeviceBuffer {
    checkOptions("wrapMemory()", options, ["stream", "onFree"]);
    checkFunction("onFree", options.onFree);
    const given = addressIn(pointer);
    const bytes = checkInteger("byteLength", byteLength);
    const address = bytes === 0 ? 0 : given;
    const { streams, context: { driver } } = this.#device;
    const stream = streams.resolve(options.stream);
    if (bytes > 0) this.#checkOnDevice(address, bytes);
    if (!wrappedUses.has(driver)) wrappedUses.set(driver, new Uses());
    const shared = { uses: wrappedUses.get(driver)!, origin: address };
    const { onFree } = options;
    return this.#newBuffer(
      { owner: this, stream, address, bytes, shared, readOnly },
      onFree && (() => callBack(onFree)),
    );
  }

  /** A kernel that is given a bad address ends the GPU's use for the whole process, so both ends are looked up. */
  #checkOnDevice(address: number, bytes: number): void {
    const { context } = this.#device;
    const what = `Cannot wrap ${bytes} bytes at 0x${address.toString(16)}`;
    const [first, last] = [address, address + bytes - 1].map((at) => context.call((driver) => driver.locate(at)));
    if (first === undefined) throw new TypeError(`${what}: CUDA knows no memory there`);
    if (first === "host") throw new TypeError(`${what}: that is host memory`);
    if (first !== context.ordinal) {
      throw new TypeError(`${what}: that is on GPU ${first}, not on GPU ${context.ordinal}`);
    }
    if (last !== first) throw new RangeError(`${what}: the memory there ends sooner`);
  }

  async open(text: unknown, options: WrapOptions): Promise<DeviceBuffer> {
    checkOptions("openShared()", options, ["stream"]);
    const { streams, context, context: { driver } } = this.#device;
    const token = parseToken("memory", text);
    const stream = streams.resolve(options.stream);
    context.prepareToOpen(token);
    const claim = await driver.exchange.claim(token);
    try {
      const { id, offset, byteLength: bytes, readOnly } = claim.terms;
      stream.checkOpen();
      const range = this.#map(claim);
      const shared = { uses: sharedRecord(id), origin: 0 };
      const address = range.base + offset;
      return this.#newBuffer({ owner: this, stream, address, bytes, shared, readOnly }, () => range.close());
    } finally {
      driver.closeDescriptor(claim.descriptor);
    }
  }

  #map({ terms: { gpu, pageBytes, readOnly }, descriptor }: Claim): VirtualRange {
    const { context } = this.#device;
    context.checkSameGpu(gpu);
    const pager = this.#pager ??= new Pager(context, new Reserve(Infinity, () => Infinity), "shared buffers need it");
    const source = { create: (driver: Driver) => driver.importPage(descriptor), imported: true, readOnly };
    const range = VirtualRange.reserve(pager, pageBytes, source);
    pager.releases.attempt(() => {
      if (range?.commit(range.base, range.base + pageBytes)) return;
      const what = range === undefined ? 'addresses (see "ulimit -v")' : "memory";
      throw new CudaError(
        C.cudaErrorMemoryAllocation,
        `The driver has no ${what} to map a shared buffer of ${pageBytes} bytes`,
      );
    }, () => range?.close());
    return range!;
  }

  #newBuffer(options: StorageOptions, whenUnused?: () => void): PoolBuffer {
    const storage = new Storage(options);
    // The program had the address all along.
    storage.exposed = storage.addressRead = true;
    if (whenUnused !== undefined) this.#whenUnused.set(storage, whenUnused);
    return PoolBuffer.over({ stream: options.stream, owner: this, fast: false }, new View(storage));
  }

  get #stagingPool(): PoolCore {
    return this.#staging ??= new PoolCore(this.#device, pinnedSettings({}));
  }

  get fileSlots(): SlotPool {
    return this.#stagingPool.fileSlots;
  }

  stage(bytes: number): PinnedStorage {
    return this.#stagingPool.allocatePinned(bytes);
  }

  borrow(): () => void {
    return this.#device.context.keepOpen(() => {});
  }

  stagingExceeds(bytes: number): boolean {
    return this.#staging?.pendingExceeds(bytes) ?? false;
  }

  noteGraph(graph: GpuGraph): void {
    this.#dependents.addGraph(graph);
  }

  noteStream(timeline: Timeline): void {
    this.#dependents.addStream(timeline);
  }

  noteLabel(): void {}

  free(storage: Storage): void {
    const { graph } = storage.stream;
    if (graph !== undefined && this.#whenUnused.has(storage)) storage.holdFor(graph);
    storage.end();
    if (storage.graphs === 0) this.release(storage);
  }

  release(storage: Storage): void {
    const step = this.#whenUnused.get(storage);
    if (step === undefined || this.closed) return;
    const fences = storage.fences();
    this.#releases.add(fences, () => this.#whenUnused.delete(storage) && this.#due.push(step));
    this.collect();
    // After a failure of the driver, the next free or the device's close looks again.
    if (!this.#watching) this.#watch().catch(() => {});
  }

  async #watch(): Promise<void> {
    this.#watching = true;
    try {
      // Teardown is synchronous, so by the next turn a wrapped stream that has been destroyed has been closed too.
      await nextTurn();
      while (!this.closed && this.#releases.size > 0) {
        await whenOver(this.fences());
        this.collect();
      }
    } finally {
      this.#watching = false;
    }
  }

  fences(): Fence[] {
    return this.#releases.fences();
  }

  /** Runs the steps for the storages that nothing uses any more. Returns whether there were any. */
  collect(): boolean {
    if (this.closed || this.#device.context.capture !== undefined) return false;
    this.#releases.poll({ closing: true });
    const steps = this.#due.splice(0);
    cleanUpEach(steps, (step) => step());
    this.#pager?.releases.settle();
    return steps.length > 0;
  }

  close(): void {
    this.closed = true;
    this.#dependents.finish();
    const unused = [...this.#whenUnused].filter(([storage]) => storage.keepers === 0);
    for (const [storage] of unused) this.#whenUnused.delete(storage);
    cleanUpEach([...this.#due.splice(0), ...unused.map(([, step]) => step)], (step) => step());
    // The device closes it again, once no other library has the rest.
    if (this.#whenUnused.size > 0) return;
    this.#pager?.close();
    this.#device.context.resources.delete(this);
  }
}

/** `onFree` runs inside whatever call finds its work finished, so its error is reported as an event listener's is. */
function callBack(onFree: () => void): void {
  try {
    onFree();
  } catch (error) {
    reportError(error);
  }
}
