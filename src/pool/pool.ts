import { checkNoMore, checkOptions, show } from "../check.ts";
import type { Device, Stream } from "../device/api.ts";
import { GpuDevice } from "../device/device.ts";
import * as blocks from "../heap/block.ts";
import type { Snapshot } from "../insight/snapshot.ts";
import type { PoolStats } from "../insight/stats.ts";
import { Assembly, type PoolKind } from "./assembly.ts";
import * as buffers from "./buffer/buffer.ts";
import type { Lane } from "./cache/lane.ts";
import { takeSnapshot } from "./inspect/snapshot.ts";
import { readStats, type StatsParts, summarize } from "./inspect/stats.ts";
import { deviceMemory, pinnedMemory } from "./kinds.ts";
import { deviceSettings, pinnedSettings } from "./options.ts";
import type { OutOfMemoryError } from "./out_of_memory.ts";
import { BufferScope } from "./scope.ts";
import type { AllocateAsyncOptions, DebugReport, DeviceBuffer, PinnedBuffer, Scope } from "./types.ts";

const { NONE } = blocks;
const { PoolBuffer } = buffers;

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
   * Called before `OutOfMemoryError` is thrown, to save a snapshot or to free caches. If it returns true and has freed
   * something, the request is tried again.
   */
  onOutOfMemory?: (error: OutOfMemoryError, pool: MemoryPool) => boolean | void;
}

/** Options for a `MemoryPool`. */
export interface MemoryPoolOptions extends PoolOptions {
  /** Where memory comes from. Default "mempool"; "expandable" maps free pages anew rather than fragmenting. */
  backend?: "mempool" | "expandable" | "malloc";
  /**
   * Guards buffers against overruns, poisons freed ones and reports leaks; slow. Without `onReport`, corruption throws
   * from the call that finds it, and leaks are printed. Default false.
   */
  debug?: boolean | { onReport?: (report: DebugReport) => void };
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
    const gpu = GpuDevice.from(device), pinned = this instanceof PinnedPool;
    const settings = pinned ? pinnedSettings(options) : deviceSettings(gpu, options), handler = options.onOutOfMemory;
    this.#parts = new Assembly(
      gpu,
      settings,
      pinned ? pinnedMemory : (lender) => deviceMemory(gpu, lender),
      handler && ((error) => handler(error, this)),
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
    const lane = this.#lane, size = typeof bytes === "number" ? bytes | 0 : 0;
    // From 2 GiB up, sizes are no small integers, and take the general path.
    if (size > 0 && size === bytes && lane.plain) {
      const block = lane.take(size);
      if (block !== NONE) return new PoolBuffer(lane, block, size);
    }
    return allocateCarefully(this.#parts, lane, bytes);
  }

  /**
   * Allocates a buffer, waiting in turn until other tasks have freed enough. Rejects at once with `OutOfMemoryError` if
   * the request is larger than the limit or the GPU, and later if the pool is empty and it still does not fit. Only
   * then is `onOutOfMemory` called.
   */
  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<DeviceBuffer> {
    checkOptions("allocateAsync()", options, ["stream", "signal"]);
    const parts = this.#parts, { stream, signal } = options;
    if (signal !== undefined && !(signal instanceof AbortSignal)) {
      throw new TypeError(`signal must be an AbortSignal, not ${show(signal)}`);
    }
    signal?.throwIfAborted();
    const lane = parts.laneFor(stream), request = parts.request(lane, bytes);
    const attempt = (): DeviceBuffer | undefined => {
      const block = parts.allocator.tryAllocate(request);
      if (block === undefined) return undefined;
      const buffer = parts.deliver(lane, block, bytes);
      // A debug report's callback may have just aborted it.
      if (signal?.aborted) buffer.free();
      signal?.throwIfAborted();
      return buffer;
    };
    return (parts.waiters.any ? undefined : attempt()) ?? await parts.waiters.join(request, attempt, signal);
  }

  /** Opens a scope, whose buffers are freed together when it closes. `stream` is the default for its allocations. */
  scope(stream?: Stream): Scope {
    this.#parts.checkOpen();
    if (stream !== undefined) this.#parts.device.streams.check(stream);
    return new BufferScope(this, stream);
  }

  /** Waits for the pool's streams, then gives back all the memory that it can without moving live buffers. */
  emptyCache(): void {
    this.#parts.emptyCache();
  }

  /** The pool's figures. Also works once it is closed. */
  stats(): PoolStats {
    return readStats(statsParts(this.#parts), this.#parts.closed);
  }

  /** Sets every peak to its current value. */
  resetPeakStats(): void {
    const { usage, reserve, growth } = this.#parts;
    this.#parts.checkOpen();
    growth.resetPeak();
    usage.resetPeaks();
    reserve.peakBytes = reserve.bytes;
  }

  /** A table of allocated, reserved and fragmented memory, for people to read. */
  summary(): string {
    const { closed, device, settings } = this.#parts;
    return summarize(statsParts(this.#parts), closed, device.name, settings);
  }

  /** The segments and blocks, and the history if it is on, in the layout of PyTorch's memory snapshots. */
  snapshot(): Snapshot;
  snapshot(...extra: unknown[]): Snapshot {
    checkNoMore("snapshot() takes no path (save it with JSON.stringify)", extra);
    this.#parts.checkOpen();
    const { device, settings: { backend }, cache, growth, graphs, observers, history } = this.#parts;
    return takeSnapshot({ device, backend, cache, growth, graphs, observers, history });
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

function allocateCarefully(parts: Assembly, lane: Lane<PoolKind>, bytes: number): DeviceBuffer {
  return parts.deliver(lane, parts.allocator.allocate(parts.request(lane, bytes)), bytes);
}

function statsParts({ device: { context }, usage, cache, slabs, reserve, growth, observers }: Assembly): StatsParts {
  return { context, usage, cache, slabs, reserve, growth, observers };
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

  /** Allocates a buffer, waiting in turn until other tasks have freed enough. */
  override allocateAsync(bytes: number, options?: AllocateAsyncOptions): Promise<PinnedBuffer> {
    return super.allocateAsync(bytes, options) as Promise<PinnedBuffer>;
  }

  /** Opens a scope, whose buffers are freed together when it closes. */
  override scope(stream?: Stream): Scope<PinnedBuffer> {
    return super.scope(stream) as Scope<PinnedBuffer>;
  }
}
