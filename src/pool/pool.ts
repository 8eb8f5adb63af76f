import type { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import type { GraphMemory, Stream } from "../device/api.ts";
import { GpuDevice } from "../device/device.ts";
import * as blocks from "../heap/block.ts";
import type { DebugReport } from "../observe/findings.ts";
import { takeSnapshot } from "../observe/snapshot.ts";
import type { Snapshot } from "../observe/snapshot_format.ts";
import { bytesByLabel, readStats, summarize } from "../observe/stats.ts";
import type { PoolStats } from "../observe/stats_format.ts";
import type { DeviceBuffer, PinnedBuffer } from "../storage/api.ts";
import * as buffers from "../storage/buffer.ts";
import { checkNoMore, checkOptions, show } from "../util/check.ts";
import { allocateInTurn, type Caller } from "./allocate_async.ts";
import type {
  AllocateAsyncOptions,
  Budget,
  BudgetOptions,
  Device,
  MemoryBudget,
  ResizableBuffer,
  ResizableOptions,
  Scope,
  SharedBuffer,
  SparseBuffer,
  SpillableBuffer,
} from "./api.ts";
import { PoolBudget } from "./budget.ts";
import { PoolCore } from "./core.ts";
import { PoolGraphMemory } from "./graph_memory.ts";
import { setLimit } from "./limit.ts";
import { MemoryPoolBudget } from "./memory_budget.ts";
import { describeSettings, deviceSettings, parseLimit, pinnedSettings } from "./options.ts";
import { allocateResizable } from "./resizable.ts";
import { BufferScope } from "./scope.ts";
import { allocateShared } from "./shared.ts";
import { Sleep } from "./sleep.ts";
import { checkSleep } from "./sleep_contents.ts";
import { allocateSparse } from "./sparse.ts";
import { allocateSpillable } from "./spill/buffer.ts";

const { NONE } = blocks;
const { PoolBuffer } = buffers;

/** Options that every pool takes. A size is bytes, or text such as "512MiB" or "80%" of the GPU's memory. */
export interface PoolOptions<P extends Pool = Pool> {
  /** The most that the pool may reserve. Default: no limit. */
  limit?: number | string;
  /** Memory to reserve at once, for requests of any size. Default 0. */
  initialSize?: number | string;
  /** Keeps the latest events (100,000 by default) for `snapshot()`, with call stacks if asked. Default false. */
  history?: boolean | { maxEvents?: number; stacks?: boolean };
  /** A file to write every allocation and free to, in RMM's CSV format. Needs `--allow-write`. */
  log?: string | URL;
  /**
   * Called with the shortfall before a request fails or `allocateAsync` starts to wait, so that a cache can evict. It is
   * called again for as long as it frees something. If holes are in the way, it is given the request's whole size. It is
   * not called for a request that is larger than the limit or the GPU.
   */
  onPressure?(bytes: number, pool: P): void;
  /**
   * Called before `OutOfMemoryError` is thrown, to save a snapshot or to free caches. If it returns true and has freed
   * something, the request is tried again.
   */
  onOutOfMemory?(error: OutOfMemoryError, pool: P): boolean | void;
}

/** Options for a `MemoryPool`. */
export interface MemoryPoolOptions extends PoolOptions<MemoryPool> {
  /** Where memory comes from. Default "mempool", or the next that the GPU has; "expandable" reserves less, and can `sleep()`. */
  backend?: "mempool" | "expandable" | "malloc";
  /**
   * Guards buffers against overruns, poisons freed ones and reports leaks; slow. Without `onReport`, corruption throws
   * from the call that finds it, and leaks are printed. Default false.
   *
   * Guards of 256 bytes or more count as allocated, and are checked by `free()`, `emptyCache()` and `close()`. Freed
   * memory is filled with 0xFF and held back, up to 64 MiB or 1,024 buffers, and checked when it is let go. Buffers that
   * are allocated or freed during a capture, or freed while a graph holds them or the pool sleeps, are not checked. A
   * shared buffer is not poisoned, since others may still use it. One that `sleep()` discards wakes filled with 0xFF.
   * Spillable and sparse buffers are checked for leaks only.
   */
  debug?: boolean | { onReport?: (report: DebugReport) => void };
  /** The most host memory that spilling may pin. A percentage is of the host's memory. Default "50%". */
  spillLimit?: number | string;
}

/** Options for `sleep()`. */
export interface SleepOptions {
  /** Buffers whose bytes need not be kept. They stay allocated, and wake uninitialised. */
  discard?: Iterable<DeviceBuffer>;
  /** Where the copies go. Closing it takes effect once the pool has woken. Default: pinned memory of the pool's own. */
  into?: PinnedPool;
}

const cores = new WeakMap<Pool, PoolCore>();

export function coreOf(pool: Pool): PoolCore {
  return cores.get(pool)!;
}

/** What a `MemoryPool` and a `PinnedPool` have in common. */
export abstract class Pool<B extends DeviceBuffer = DeviceBuffer> implements Disposable {
  readonly #core: PoolCore;
  /** Its own `allocateAsync` has no cap but the pool's. */
  readonly #tenant: Caller = { entry: this.allocateAsync, admits: () => true, accept: (buffer) => buffer };

  /** Makes an empty pool, or one that holds `initialSize`. */
  protected constructor(device: Device, options: PoolOptions, memory: "device" | "pinned") {
    const gpu = GpuDevice.from(device);
    const settings = memory === "pinned" ? pinnedSettings(options) : deviceSettings(gpu, options);
    const { onPressure, onOutOfMemory } = options;
    this.#core = new PoolCore(gpu, settings, {
      onPressure: onPressure && ((bytes) => onPressure(bytes, this)),
      onOutOfMemory: onOutOfMemory && ((error) => onOutOfMemory(error, this)),
    });
    cores.set(this, this.#core);
  }

  /** Allocates a buffer. */
  abstract allocate(bytes: number, stream?: Stream): B;

  /**
   * A buffer, or `null` if there is no room now. It never blocks, so it evicts only spillable buffers that are idle and
   * on the host already. It calls neither `onPressure` nor `onOutOfMemory`.
   */
  tryAllocate(bytes: number, stream?: Stream): B | null {
    const core = this.#core;
    const buffer = core.tryAllocate(core.request(bytes, stream, "never", Pool.prototype.tryAllocate));
    if (buffer === undefined) core.handlers.failures++;
    return buffer as B | undefined ?? null;
  }

  /**
   * Allocates a buffer, waiting in turn until other tasks have freed enough. Rejects at once with `OutOfMemoryError` if
   * the request is larger than the limit or the GPU, and later if the pool is empty and it still does not fit. Only
   * then is `onOutOfMemory` called. Plain `allocate` does not queue behind it. With `malloc` and in a `PinnedPool`, making
   * room under a limit can block.
   */
  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<B> {
    return await allocateInTurn(this.#core, this.#tenant, bytes, options) as DeviceBuffer as B;
  }

  /** Opens a scope, whose buffers are freed together when it closes. `stream` is the default for its allocations. */
  scope(stream?: Stream): Scope<B> {
    return new BufferScope(this.#core, this, this.#core, stream);
  }

  /** Opens a cap on the live bytes of one tenant, with a queue of its own for `allocateAsync`. */
  budget(options: BudgetOptions): Budget<B> {
    return new PoolBudget(this.#core, options);
  }

  /**
   * Gives back the memory that it can without moving live buffers, until the reserve is down to `keep`, by default 0. It
   * waits for the pool's streams if it has to.
   */
  emptyCache(options: { keep?: number | string } = {}): void {
    checkOptions("emptyCache()", options, ["keep"]);
    const { keep = 0 } = options;
    this.#core.emptyCache(parseLimit("keep", keep, this.#core.memory.totalBytes));
  }

  /**
   * Raises or lowers the limit; `Infinity` removes it. Lowering releases what it has to.
   *
   * @throws {RangeError} If live buffers and graphs keep more than that reserved. Nothing has changed then.
   */
  setLimit(size: number | string): void {
    setLimit(this.#core, parseLimit("The limit", size, this.#core.memory.totalBytes));
  }

  /** The pool's figures. Also works once it is closed. */
  stats(): PoolStats {
    this.#core.collectBorrowed();
    return readStats(this.#core);
  }

  /** The live bytes under each label, as asked for. Those of buffers with none are under "". */
  bytesByLabel(): Record<string, number> {
    return bytesByLabel(this.#core);
  }

  /** Sets every peak to its current value. */
  resetPeakStats(): void {
    this.#core.checkOpen();
    const { cache, reserve, resource, pager } = this.#core.memory;
    resource.resetPeak?.();
    cache.usage.resetPeaks();
    reserve.peakBytes = reserve.bytes;
    if (pager !== undefined) pager.peakBytes = pager.bytes;
  }

  /** A table of allocated, reserved and fragmented memory, for people to read. */
  summary(): string {
    return summarize(this.#core, describeSettings(this.#core.settings));
  }

  /** The segments and blocks, and the history if it is on, in the layout of PyTorch's memory snapshots. */
  snapshot(): Snapshot;
  snapshot(...extra: unknown[]): Snapshot {
    checkNoMore("snapshot() takes no path (save it with JSON.stringify)", extra);
    this.#core.checkOpen();
    return takeSnapshot(this.#core, this.#core.settings.backend);
  }

  /**
   * Waits for queued work and releases all memory. Live buffers become unusable, and graphs that use any are closed.
   */
  close(): void {
    this.#core.close();
  }

  /** Closes the pool. */
  [Symbol.dispose](): void {
    this.close();
  }
}

/**
 * A caching, stream-ordered pool of GPU memory.
 *
 * ```ts
 * import { MemoryPool } from "@gpupool/cuda";
 * import { createSimulatedDevice } from "@gpupool/cuda/testing";
 *
 * using device = createSimulatedDevice(); // or openDevice()
 * using pool = new MemoryPool(device, { limit: "8GiB" });
 * using x = pool.allocate(4096);
 * x.write(new Float32Array(1024).fill(1));
 * console.log(x.read(new Float32Array(1024)), pool.summary());
 * ```
 */
export class MemoryPool extends Pool {
  readonly #core: PoolCore;
  /** The stream that `allocate` was last given, and its cache. */
  #stream: Stream | undefined = undefined;
  #cache: StreamCache<PoolCore>;
  #sleep: Sleep | undefined;

  /** Makes an empty pool, or one that holds `initialSize`. */
  constructor(device: Device, options: MemoryPoolOptions = {}) {
    super(device, options, "device");
    this.#core = coreOf(this);
    this.#cache = this.#core.cacheOf(device.defaultStream);
  }

  /**
   * Allocates a buffer for work on `stream`: by default the device's default stream, or in a capture the capturing one.
   *
   * @throws {OutOfMemoryError} If there is no room even after recovery. The pool works afterwards.
   */
  allocate(bytes: number, stream?: Stream): DeviceBuffer {
    if (stream !== this.#stream) this.#switchTo(stream);
    const cache = this.#cache;
    const size = typeof bytes === "number" ? bytes | 0 : 0;
    // From 2 GiB up, sizes are no small integers, and take the slow path.
    if (size > 0 && size === bytes && cache.fast) {
      const block = cache.take(size) || cache.takeAfterMerging(size);
      if (block !== NONE) return new PoolBuffer(cache, block, size);
    }
    return this.#core.allocate(bytes, stream, MemoryPool.prototype.allocate);
  }

  #switchTo(stream: Stream | undefined): void {
    this.#cache = this.#core.cacheOf(stream === undefined ? this.#core.device.defaultStream : stream);
    this.#stream = stream;
  }

  /** Allocates a buffer that can grow to `maxByteLength`, and shrink, without moving. */
  allocateResizable(bytes: number, options: ResizableOptions): ResizableBuffer {
    return allocateResizable(this.#core, bytes, options, MemoryPool.prototype.allocateResizable);
  }

  /**
   * Allocates a buffer whose bytes wait on the host when the pool needs the room, so that a model may be larger than the
   * limit or the GPU. It takes whole pages, usually of 2 MiB.
   */
  allocateSpillable(bytes: number, stream?: Stream): SpillableBuffer {
    return allocateSpillable(this.#core, bytes, stream, MemoryPool.prototype.allocateSpillable);
  }

  /** Allocates addresses, and no memory until parts of them are committed. */
  allocateSparse(bytes: number, stream?: Stream): SparseBuffer {
    return allocateSparse(this.#core, bytes, stream, MemoryPool.prototype.allocateSparse);
  }

  /** Allocates a buffer of zeros that can be shared with other processes and Workers. It takes whole pages of its own. */
  allocateShared(bytes: number, stream?: Stream): SharedBuffer {
    return allocateShared(this.#core, bytes, stream, MemoryPool.prototype.allocateShared);
  }

  /** Opens a cap on the live bytes of one tenant, with a queue of its own for `allocateAsync`. */
  override budget(options: BudgetOptions): MemoryBudget {
    return new MemoryPoolBudget(this.#core, options);
  }

  /**
   * Memory for the temporaries of several graphs. Give it to each as `stream.capture(fn, { memory })`. It shrinks to the
   * largest that is still open. A launch on another stream than the last costs an event.
   */
  graphMemory(): GraphMemory;
  graphMemory(...extra: unknown[]): GraphMemory {
    checkNoMore("graphMemory() takes no size (it grows as captures need)", extra);
    return new PoolGraphMemory(this.#core);
  }

  /**
   * Waits for queued work, copies the live buffers to the host, and gives the GPU all the pool's memory. From this call
   * until `wake()` has resolved, buffers can be freed and `stats()` read, and other uses throw. An `allocateAsync` that was
   * waiting goes on waiting. Only for `expandable`, and not while the pool has a shared buffer or an exported tensor,
   * whose holders would keep the old pages, nor during a file's transfer. It happens wholly or not at all.
   */
  async sleep(options: SleepOptions = {}): Promise<void> {
    checkOptions("sleep()", options, ["discard", "into"]);
    const core = this.#core;
    const { discard = [], into } = options;
    const discarded = checkSleep(core, discard);
    if (into !== undefined) {
      if (!(into instanceof PinnedPool)) throw new TypeError(`into must be a PinnedPool, not ${show(into)}`);
      if (coreOf(into).closed) throw new TypeError("The PinnedPool to sleep into is closed");
    }
    this.#sleep ??= new Sleep(core);
    await this.#sleep.sleep(discarded, into === undefined ? core.staging : coreOf(into));
  }

  /**
   * Takes the memory back and restores it, after which every address and graph is valid again. If the GPU has no room,
   * it rejects with `OutOfMemoryError`, and can be tried again. A pool that is awake stays so.
   */
  async wake(): Promise<void> {
    if (this.#core.closed) throw new TypeError("The pool is closed");
    await this.#sleep?.wake();
  }

  /** True from the call of `sleep()` until `wake()` has resolved. */
  get asleep(): boolean {
    return this.#core.asleep;
  }
}

/**
 * The same pool over page-locked host memory. A new buffer is ready for the host at once: a freed block is reused only
 * after every stream that used it has finished. A buffer's stream is only the default for its copies.
 */
export class PinnedPool extends Pool<PinnedBuffer> {
  /** Makes an empty pool, or one that holds `initialSize`. Sizes cannot be percentages here. */
  constructor(device: Device, options: PoolOptions<PinnedPool> = {}) {
    super(device, options, "pinned");
  }

  /** Allocates a buffer that the host may use at once. */
  allocate(bytes: number, stream?: Stream): PinnedBuffer {
    return coreOf(this).allocate(bytes, stream, PinnedPool.prototype.allocate) as DeviceBuffer as PinnedBuffer;
  }
}
