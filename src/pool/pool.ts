// First, so that in a bundle the rest of the pool lies between this file and the mark at the end of this one.
import { markEndOfOwnCode } from "./observe/stack.ts";
import { checkNoMore, checkOptions, show } from "../util/check.ts";
import type { GraphMemory, Stream } from "../device/api.ts";
import { GpuDevice } from "../device/device.ts";
import * as blocks from "../heap/block.ts";
import type { Snapshot } from "../observe/snapshot_format.ts";
import type { PoolStats } from "../observe/stats_format.ts";
import { allocateInTurn, type Tenant } from "./allocate_async.ts";
import { Assembly, type PoolKind } from "./assembly.ts";
import { PoolBudget } from "./budget.ts";
import * as buffers from "./buffer/buffer.ts";
import type { Lane } from "./cache/lane.ts";
import { takeSnapshot } from "./inspect/snapshot.ts";
import { bytesByLabel, readStats, summarize } from "./inspect/stats.ts";
import { deviceMemory, pinnedMemory } from "./kinds.ts";
import { deviceSettings, parseLimit, pinnedSettings } from "./options.ts";
import type { OutOfMemoryError } from "./out_of_memory.ts";
import { checkSleep, newGraphMemory, newResizable, newShared } from "./paged.ts";
import { BufferScope } from "./scope.ts";
import type {
  AllocateAsyncOptions,
  Budget,
  BudgetOptions,
  DebugReport,
  Device,
  DeviceBuffer,
  PinnedBuffer,
  ResizableBuffer,
  ResizableOptions,
  Scope,
  SharedBuffer,
} from "./types.ts";

const { NONE } = blocks;
const { PoolBuffer } = buffers;

/** The pool's own `allocateAsync` has no cap but the pool's. */
const UNCAPPED: Tenant = { admits: () => true, accept: (buffer) => buffer };

/** Options that every pool takes. A size is bytes, or text such as "512MiB" or "80%" of the GPU's memory. */
export interface PoolOptions {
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
   * called again for as long as it frees something.
   */
  onPressure?: (bytes: number, pool: MemoryPool) => void;
  /**
   * Called before `OutOfMemoryError` is thrown, to save a snapshot or to free caches. If it returns true and has freed
   * something, the request is tried again.
   */
  onOutOfMemory?: (error: OutOfMemoryError, pool: MemoryPool) => boolean | void;
}

/** Options for a `MemoryPool`. */
export interface MemoryPoolOptions extends PoolOptions {
  /** Where memory comes from. Default "mempool", or the next that the GPU has; "expandable" reserves less, and can `sleep()`. */
  backend?: "mempool" | "expandable" | "malloc";
  /**
   * Guards buffers against overruns, poisons freed ones and reports leaks; slow. Without `onReport`, corruption throws
   * from the call that finds it, and leaks are printed. Default false.
   */
  debug?: boolean | { onReport?: (report: DebugReport) => void };
}

/** Options for `sleep()`. */
export interface SleepOptions {
  /** Buffers whose bytes need not be kept. They stay allocated, and wake uninitialised. */
  discard?: Iterable<DeviceBuffer>;
  /** Where the copies go. It must stay open until the pool has woken. Default: pinned memory of the pool's own. */
  into?: PinnedPool;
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
export class MemoryPool implements Disposable {
  readonly #parts: Assembly;
  /** The stream that `allocate` was last given, and its lane. */
  #stream: Stream | undefined = undefined;
  #lane: Lane<PoolKind>;

  /** Makes an empty pool, or one that holds `initialSize`. */
  constructor(device: Device, options: MemoryPoolOptions = {}) {
    const gpu = GpuDevice.from(device);
    const pinned = this instanceof PinnedPool;
    const settings = pinned ? pinnedSettings(options) : deviceSettings(gpu, options);
    const { onPressure, onOutOfMemory } = options;
    this.#parts = new Assembly(
      gpu,
      settings,
      pinned ? pinnedMemory : (owner) => deviceMemory(gpu, owner),
      {
        onPressure: onPressure && ((bytes) => onPressure(bytes, this)),
        onOutOfMemory: onOutOfMemory && ((error) => onOutOfMemory(error, this)),
      },
    );
    this.#lane = this.#parts.laneFor(undefined);
  }

  /**
   * Allocates a buffer for work on `stream`, by default the device's default stream.
   *
   * @throws {OutOfMemoryError} If there is no room even after recovery. The pool works afterwards.
   */
  allocate(bytes: number, stream?: Stream): DeviceBuffer {
    if (stream !== this.#stream) {
      this.#lane = this.#parts.switchTo(stream, this.#lane);
      this.#stream = stream;
    }
    const lane = this.#lane;
    const size = typeof bytes === "number" ? bytes | 0 : 0;
    // From 2 GiB up, sizes are no small integers, and take the general path.
    if (size > 0 && size === bytes && lane.plain) {
      const block = lane.take(size) || lane.takeAfterMerging(size);
      if (block !== NONE) return new PoolBuffer(lane, block, size);
    }
    return this.#parts.allocate(lane, bytes);
  }

  /** A buffer, or `null` if there is no room now. It never blocks, and calls neither `onPressure` nor `onOutOfMemory`. */
  tryAllocate(bytes: number, stream?: Stream): DeviceBuffer | null {
    const parts = this.#parts;
    const lane = parts.laneFor(stream);
    const buffer = parts.tryAllocate(lane, { ...parts.request(lane, bytes), neverBlocks: true });
    if (buffer === undefined) parts.shortage.failures++;
    return buffer ?? null;
  }

  /**
   * Allocates a buffer, waiting in turn until other tasks have freed enough. Rejects at once with `OutOfMemoryError` if
   * the request is larger than the limit or the GPU, and later if the pool is empty and it still does not fit. Only
   * then is `onOutOfMemory` called.
   */
  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<DeviceBuffer> {
    return await allocateInTurn(this.#parts, UNCAPPED, bytes, options);
  }

  /** Allocates a buffer that can grow to `maxByteLength`, and shrink, without moving. */
  allocateResizable(bytes: number, options: ResizableOptions): ResizableBuffer {
    return newResizable(this.#parts, bytes, options);
  }

  /** Allocates a buffer of zeros that can be shared with other processes and Workers. It takes whole pages of its own. */
  allocateShared(bytes: number, stream?: Stream): SharedBuffer {
    return newShared(this.#parts, bytes, stream);
  }

  /** Opens a scope, whose buffers are freed together when it closes. `stream` is the default for its allocations. */
  scope(stream?: Stream): Scope {
    this.#parts.checkOpen();
    if (stream !== undefined) this.#parts.device.streams.check(stream);
    return new BufferScope(this, stream);
  }

  /** Opens a cap on the live bytes of one tenant, with a queue of its own for `allocateAsync`. */
  budget(options: BudgetOptions): Budget {
    this.#parts.checkOpen();
    return new PoolBudget(this, this.#parts, options);
  }

  /** Memory for the temporaries of several graphs. Give it to each as `stream.capture(fn, { memory })`. */
  graphMemory(): GraphMemory;
  graphMemory(...extra: unknown[]): GraphMemory {
    checkNoMore("graphMemory() takes no size (it grows as captures need)", extra);
    return newGraphMemory(this.#parts);
  }

  /**
   * Gives back the memory that it can without moving live buffers, until the reserve is down to `keep`, by default 0. It
   * waits for the pool's streams if it has to.
   */
  emptyCache(options: { keep?: number | string } = {}): void {
    checkOptions("emptyCache()", options, ["keep"]);
    const { keep = 0 } = options;
    this.#parts.emptyCache(parseLimit("keep", keep, this.#parts.kind.totalBytes));
  }

  /**
   * Raises or lowers the limit; `Infinity` removes it. Lowering releases what it has to.
   *
   * @throws {RangeError} If live buffers and graphs keep more than that reserved. Nothing has changed then.
   */
  setLimit(size: number | string): void {
    this.#parts.setLimit(parseLimit("The limit", size, this.#parts.kind.totalBytes));
  }

  /**
   * Waits for queued work, copies the live buffers to the host, and gives the GPU all the pool's memory. From this call
   * until `wake()` has resolved, buffers can be freed and `stats()` read, and other uses throw. Only for `expandable`.
   */
  async sleep(options: SleepOptions = {}): Promise<void> {
    checkOptions("sleep()", options, ["discard", "into"]);
    const parts = this.#parts;
    const { discard = [], into } = options;
    const discarded = checkSleep(parts, discard);
    if (into !== undefined) {
      if (!(into instanceof PinnedPool)) throw new TypeError(`into must be a PinnedPool, not ${show(into)}`);
      if (into.#parts.closed) throw new TypeError("The PinnedPool to sleep into is closed");
    }
    await parts.sleep.sleep(discarded, into ?? parts.kind.staging!);
  }

  /**
   * Takes the memory back and restores it, after which every address and graph is valid again. If the GPU has no room,
   * it rejects with `OutOfMemoryError`, and can be tried again. A pool that is awake stays so.
   */
  async wake(): Promise<void> {
    if (this.#parts.closed) throw new TypeError("The pool is closed");
    await this.#parts.sleep.wake();
  }

  /** True from the call of `sleep()` until `wake()` has resolved. */
  get asleep(): boolean {
    return this.#parts.asleep;
  }

  /** The pool's figures. Also works once it is closed. */
  stats(): PoolStats {
    return readStats(this.#parts);
  }

  /** The live bytes under each label, as asked for. Those of buffers with none are under "". */
  bytesByLabel(): Record<string, number> {
    return bytesByLabel(this.#parts);
  }

  /** Sets every peak to its current value. */
  resetPeakStats(): void {
    const { usage, reserve, growth, arenas } = this.#parts;
    this.#parts.checkOpen();
    growth.resetPeak();
    usage.resetPeaks();
    reserve.peakBytes = reserve.bytes;
    arenas.peakBytes = arenas.bytes;
  }

  /** A table of allocated, reserved and fragmented memory, for people to read. */
  summary(): string {
    return summarize(this.#parts);
  }

  /** The segments and blocks, and the history if it is on, in the layout of PyTorch's memory snapshots. */
  snapshot(): Snapshot;
  snapshot(...extra: unknown[]): Snapshot {
    checkNoMore("snapshot() takes no path (save it with JSON.stringify)", extra);
    this.#parts.checkOpen();
    return takeSnapshot(this.#parts);
  }

  /**
   * Waits for queued work and releases all memory. Live buffers become unusable, and graphs that use any are closed.
   */
  close(): void {
    this.#parts.close();
  }

  /** Closes the pool. */
  [Symbol.dispose](): void {
    this.close();
  }
}

/**
 * The same pool over page-locked host memory. A new buffer is ready for the host at once: a freed block is reused only
 * after every stream that used it has finished. A buffer's stream is only the default for its copies.
 */
export class PinnedPool extends MemoryPool {
  /** Makes an empty pool, or one that holds `initialSize`. Sizes cannot be percentages here. */
  constructor(device: Device, options: PoolOptions = {}) {
    super(device, options);
  }

  /** Allocates a buffer that the host may use at once. */
  override allocate(bytes: number, stream?: Stream): PinnedBuffer {
    return super.allocate(bytes, stream) as PinnedBuffer;
  }

  /** A buffer, or `null` if there is no room now. */
  override tryAllocate(bytes: number, stream?: Stream): PinnedBuffer | null {
    return super.tryAllocate(bytes, stream) as PinnedBuffer | null;
  }

  /** Opens a cap on the live bytes of one tenant. */
  override budget(options: BudgetOptions): Budget<PinnedBuffer> {
    return super.budget(options) as Budget<PinnedBuffer>;
  }

  /** Allocates a buffer, waiting in turn until other tasks have freed enough. */
  override allocateAsync(bytes: number, options?: AllocateAsyncOptions): Promise<PinnedBuffer> {
    return super.allocateAsync(bytes, options) as Promise<PinnedBuffer>;
  }

  /** Opens a scope, whose buffers are freed together when it closes. */
  override scope(stream?: Stream): Scope<PinnedBuffer> {
    return super.scope(stream) as Scope<PinnedBuffer>;
  }
}

markEndOfOwnCode();
