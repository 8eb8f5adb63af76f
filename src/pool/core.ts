import { Allocator, type AllocatorOwner } from "../allocator/allocator.ts";
import { explain } from "../allocator/explain.ts";
import { PoolMemory } from "../allocator/memory.ts";
import type { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import { deferredFrees, findUnreportedMemory, type Reclaimer, setAwake } from "../allocator/reclaimers.ts";
import type { Request } from "../allocator/request.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import { type Tenant, Waiters } from "../allocator/waiters.ts";
import type { DeviceListener, Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { GpuStream } from "../device/stream.ts";
import { type Block, MAX_UNITS, UNIT, unitsFor } from "../heap/block.ts";
import { Debug } from "../observe/debug.ts";
import { Findings } from "../observe/findings.ts";
import { History } from "../observe/history.ts";
import type { Inspected, SpillFigures } from "../observe/inspected.ts";
import { LogFile } from "../observe/log_file.ts";
import { newRecord } from "../observe/record.ts";
import { captureStack, type Entry } from "../observe/stack.ts";
import { sizeClassOf } from "../resources/free_lists.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import { Dependents } from "../storage/dependents.ts";
import type { PinnedStorage } from "../storage/pinned_storage.ts";
import type { Storage } from "../storage/storage.ts";
import { checkInteger } from "../util/check.ts";
import { MiB } from "../util/size.ts";
import { Buffers, type PoolRequest } from "./buffers.ts";
import { type Callbacks, Handlers } from "./handlers.ts";
import { notesOn, pinnedSettings, type Settings } from "./options.ts";

/** Enough for three files at full speed. More transfers than that share it. */
const MOST_FILE_SLOT_BYTES = 256 * MiB;
const UNCAPPED: Tenant = { admits: () => true };

/** What a pool needs of its spilling, once it has a spillable buffer. */
export interface Spilling {
  readonly figures: SpillFigures;
  readonly evictableBytes: number;
  /** Why the present request could not evict. */
  readonly refusal: string | undefined;
  evict(bytes: number): void;
  /** Unpins the host memory that is not needed. */
  trim(): void;
}

/** A pool behind its public class: it puts the parts together, turns calls into requests, and closes. */
export class PoolCore extends Buffers implements AllocatorOwner, Inspected, Resource, DeviceListener {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly memory: PoolMemory<this>;
  readonly allocator: Allocator;
  readonly waiters: Waiters;
  readonly handlers: Handlers;
  readonly dependents: Dependents;
  /** Whether requests note their callers' stacks. */
  readonly stacks: boolean;
  /** What has to end with the pool, once no work is left. */
  readonly parts = new Set<Resource>();
  spilling: Spilling | undefined;
  /** The transfers to and from files that are under way. */
  transfers = 0;
  /** Sleeping pools that have their bytes in this one, and borrowers. Its memory outlasts its close until they are done. */
  #keepers = 0;
  #staging: PoolCore | undefined;
  #fileSlots: PoolCore | undefined;

  constructor(device: GpuDevice, settings: Settings, callbacks: Callbacks = {}) {
    super();
    const { context } = device;
    this.device = device;
    this.settings = settings;
    this.stacks = Boolean(settings.history?.stacks || settings.debug);
    this.memory = new PoolMemory(context, { backend: settings.backend, limit: settings.limit, owner: this });
    this.allocator = new Allocator(this.memory);
    this.waiters = new Waiters(this.allocator);
    this.handlers = new Handlers(this.allocator, device.streams, callbacks);
    this.dependents = new Dependents(context, { launching: () => this.checkOpen(), closed: () => this.waiters.wake() });
    context.resources.add(this);
    context.listeners.add(this);
    try {
      this.#start();
    } catch (error) {
      if (context.capture === undefined) this.close();
      throw error;
    }
  }

  #start(): void {
    const { settings: { history, log, debug, initialSize }, recorder, memory, allocator } = this;
    recorder.history = history && new History(history.maxEvents);
    recorder.log = log === undefined ? undefined : new LogFile(log);
    memory.reserve.onChange = history && recorder.reserveChanged;
    this.debug = debug && new Debug(this.device.defaultStream, new Findings(debug.onReport));
    this.observed = Boolean(history ?? log ?? debug);
    memory.cache.setSlow("observed", this.observed);
    if (this.debug !== undefined) allocator.reclaimers.push(this.#quarantine(this.debug));
    if (!memory.cache.onHost) allocator.reclaimers.push(deferredFrees(memory));
    allocator.reclaimers.unshift({ reclaim: () => this.collectBorrowed() });
    allocator.reclaimers.push(this.handlers);
    setAwake(memory, !memory.cache.onHost);
    this.captureChanged();
    const units = Math.min(unitsFor(initialSize), Math.floor(memory.reserve.limit / UNIT));
    if (units > 0 && !memory.cache.onHost) findUnreportedMemory(memory, units * UNIT - memory.reserve.measureRoom());
    if (units * UNIT > memory.capacity || !memory.resource.preallocate(units)) throw this.explain(initialSize);
  }

  /** `debug` holds freed memory back while there is room. An overrun may also be why the program is short of it. */
  #quarantine(debug: Debug): Reclaimer {
    const { context } = this.device;
    return {
      reclaim: ({ request: { waits, waking } }) => {
        if (waking || (waits !== "host" && (debug.quarantine.size === 0 || (waits === "never" && context.busy)))) {
          return false;
        }
        const before = this.memory.cache.usage.units * UNIT + debug.quarantinedBytes;
        debug.letGo(waits === "host" && context.capture === undefined);
        debug.findings.deliver();
        return this.closed || this.memory.cache.usage.units * UNIT < before;
      },
    };
  }

  checkOpen(): void {
    if (this.closed) throw new TypeError("The pool is closed");
    if (this.asleep) throw new TypeError("The pool is asleep; await pool.wake() first");
  }

  checkUsable(request?: Request): void {
    if (this.closed || !request?.waking) this.checkOpen();
    request?.cache.stream.checkOpen();
  }

  /** The cache of a stream that a caller has named. */
  cacheOf(stream: unknown): StreamCache<this> {
    const { cache } = this.memory;
    const known = stream instanceof GpuStream ? cache.existing(stream) : undefined;
    if (known !== undefined) return known;
    this.checkOpen();
    return cache.of(this.device.streams.check(stream));
  }

  /** Throws for a request that is misuse. With no stream, it is for the capturing one or else the default. */
  request(bytes: number, stream: unknown, waits: Request["waits"], entry: Entry): PoolRequest {
    this.checkOpen();
    const cache = this.memory.cache.of(this.device.streams.resolve(stream));
    const units = checkInteger("The size in bytes", bytes) === 0 ? 0 : unitsFor(bytes + 2 * this.guardBytes);
    if (units > MAX_UNITS && units * UNIT <= this.memory.capacity) this.checkLargest("The size of one buffer", bytes);
    const placement = units > 0 ? this.allocator.captures.placementOf(cache, units) : undefined;
    const size = placement === undefined ? sizeClassOf(bytes) : "large";
    return { cache, bytes, units, size, placement, waits, frames: this.stacks ? captureStack(entry) : [] };
  }

  checkLargest(what: string, bytes: unknown): number {
    return checkInteger(what, bytes, 0, MAX_UNITS * UNIT - 2 * this.guardBytes);
  }

  allocate(bytes: number, stream: unknown, entry: Entry): PoolBuffer {
    const request = this.request(bytes, stream, "host", entry);
    return this.deliver(request, this.obtain(request));
  }

  /** Serves a request for which the host may wait, or throws. */
  obtain(request: PoolRequest): Block {
    for (;;) {
      const outcome = this.allocator.attempt(request);
      if (typeof outcome === "number") return outcome;
      this.giveUp(request);
    }
  }

  /** A buffer, or undefined if the request would have to wait or fail. */
  tryAllocate(request: PoolRequest): PoolBuffer | undefined {
    const outcome = this.allocator.attempt(request);
    return typeof outcome === "number" ? this.deliver(request, outcome) : undefined;
  }

  /** Throws `OutOfMemoryError`, unless `onOutOfMemory` has made room for another try. */
  giveUp(request: PoolRequest): void {
    const error = this.explain(request);
    this.noteFailure(request, error);
    this.handlers.fail(error, this.allocator.possible(request));
  }

  noteFailure({ bytes, cache, frames }: PoolRequest, error: OutOfMemoryError, budget?: string): void {
    this.recorder.failed(newRecord(0, bytes, cache.stream.handle, frames), error, budget);
  }

  explain(request: Request | number): OutOfMemoryError {
    const { reserve, pageBytes } = this.memory;
    const failed = typeof request === "number"
      ? { bytes: request, units: unitsFor(request), size: "large" as const }
      : request;
    const notes = notesOn(this.settings, reserve.limit, pageBytes).concat(this.spilling?.refusal ?? []);
    return explain(this.allocator, failed, this.asleep, notes);
  }

  captureChanged(): void {
    const capturing = this.device.context.capture !== undefined;
    this.memory.cache.setSlow("capture", capturing);
    if (capturing) return;
    this.evictConfined();
    this.allocator.captures.end();
    this.waiters.wake();
  }

  streamClosed(slot: number): void {
    this.memory.cache.streamClosed(slot);
    if (this.waiters.count > 0) this.waiters.review();
  }

  /** The pinned memory for its own copies. */
  get staging(): PoolCore {
    return this.#staging ??= new PoolCore(this.device, pinnedSettings({}));
  }

  get fileSlots(): PoolCore {
    return this.#fileSlots ??= new PoolCore(this.device, pinnedSettings({ limit: MOST_FILE_SLOT_BYTES }));
  }

  get #stagingPools(): PoolCore[] {
    return [this.#staging, this.#fileSlots].filter((pool) => pool !== undefined);
  }

  get stagingBytes(): number {
    return this.#stagingPools.reduce((sum, { memory }) => sum + memory.reserve.bytes, 0);
  }

  stage(bytes: number): PinnedStorage {
    return this.staging.allocatePinned(bytes);
  }

  stagingExceeds(bytes: number): boolean {
    return this.#staging?.pendingExceeds(bytes) ?? false;
  }

  /** Gives back the staging memory that no copy is using. */
  unpinStaging(): void {
    for (const pool of this.#stagingPools) pool.memory.trimFinished(0);
  }

  /** For gpupool's own use. */
  allocateStorage(bytes: number, stream = this.device.defaultStream): Storage {
    return PoolBuffer.viewOf(this.allocate(bytes, stream, this.allocateStorage)).storage;
  }

  allocatePinned(bytes: number): PinnedStorage {
    return this.allocateStorage(bytes) as PinnedStorage;
  }

  tryPinned(bytes: number): PinnedStorage | undefined {
    const request = this.request(bytes, undefined, "never", this.tryPinned);
    const buffer = this.waiters.count === 0 ? this.tryAllocate(request) : undefined;
    return buffer && PoolBuffer.viewOf(buffer).storage as PinnedStorage;
  }

  async awaitPinned(bytes: number, signal: AbortSignal | undefined): Promise<PinnedStorage> {
    const request = this.request(bytes, undefined, "promise", this.awaitPinned);
    const deliver = (block: Block) => PoolBuffer.viewOf(this.deliver(request, block)).storage as PinnedStorage;
    return await this.waiters.join({ request, tenant: UNCAPPED, signal, deliver, fail: () => this.giveUp(request) });
  }

  pendingExceeds(bytes: number): boolean {
    const { cache } = this.memory;
    if (cache.pendingBytes > bytes) cache.releases.poll();
    return cache.pendingBytes > bytes;
  }

  /** Gives memory back until the reserve is down to `keep`, waiting for work if it has to. */
  trim(keep: number): void {
    const { memory, debug } = this;
    if (keep > 0) memory.trimFinished(keep);
    if (keep > 0 && memory.reserve.bytes <= keep) return;
    debug?.letGo(true);
    memory.trim(keep);
  }

  emptyCache(keep = 0): void {
    this.checkOpen();
    this.device.context.checkNotCapturing("empty the cache");
    this.collectBorrowed();
    this.trim(keep);
    for (const pool of keep === 0 ? this.#stagingPools : []) pool.emptyCache();
    if (keep === 0) this.spilling?.trim();
    this.debug?.findings.deliver();
  }

  /** Keeps its memory, even past a close, until the result is called. */
  keepOpen(): () => void {
    this.#keepers++;
    return () => {
      if (--this.#keepers === 0 && this.closed) this.close();
    };
  }

  borrow(): () => void {
    this.checkOpen();
    return this.device.context.keepOpen(this.keepOpen());
  }

  beginTransfer(): Disposable {
    this.transfers++;
    return { [Symbol.dispose]: () => void this.transfers-- };
  }

  get borrowed(): boolean {
    this.collectBorrowed();
    return this.#keepers > 0;
  }

  /** Takes back what other libraries have let go of. They tell no one. Returns whether there was any. */
  collectBorrowed(): boolean {
    return this.#keepers > 0 && (this.device.context.exports?.collect() ?? false);
  }

  /** If a driver call fails part-way, calling this again finishes the job. */
  close(): void {
    const { device: { context }, memory, recorder, views } = this;
    if (!context.resources.has(this) || context.closed) return;
    context.checkNotCapturing("close a pool");
    if (!this.closed) this.collectBorrowed();
    this.closed = true;
    memory.cache.setSlow("closed", true);
    setAwake(memory, false);
    context.listeners.delete(this);
    this.waiters.rejectAll(new TypeError("The pool was closed while allocateAsync() was waiting"));
    this.dependents.finish();
    for (const part of this.parts) part.close();
    for (const storage of views.open) storage.dropView();
    if (this.#keepers > 0) return;
    for (const pool of this.#stagingPools) pool.close();
    this.debug?.close(recorder.buffers());
    recorder.close();
    memory.close(views.abandoned);
    context.resources.delete(this);
    this.debug?.findings.deliver();
  }
}
