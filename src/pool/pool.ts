import { checkNoMore, checkOptions, show } from "../check.ts";
import type { Device, Stream } from "../device/api.ts";
import { GpuDevice } from "../device/device.ts";
import type { Block } from "../heap/block.ts";
import type { Snapshot } from "../insight/snapshot.ts";
import type { PoolStats } from "../insight/stats.ts";
import type { AllocateAsyncOptions, DeviceBuffer, MemoryPoolOptions, PinnedBuffer, PoolOptions, Scope } from "./api.ts";
import { FULL } from "./buffer.ts";
import { PoolCore } from "./core.ts";
import { GpuBuffer } from "./device_buffer.ts";
import { BufferHandle } from "./handle.ts";
import { readStats, resetPeaks, summarize } from "./inspect.ts";
import type { Lane } from "./lane.ts";
import { HostBuffer } from "./pinned_buffer.ts";
import { checkRequest, take, tryTake } from "./request.ts";
import { BufferScope } from "./scope.ts";
import { deviceSettings, pinnedSettings } from "./settings.ts";
import { emptyStaging } from "./staging.ts";
import { takeSnapshot } from "./watch/snapshot.ts";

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
  readonly #core: PoolCore;
  readonly #home: Lane;
  readonly #onHost: boolean;
  #lastLane: Lane;

  /** Makes an empty pool, or one that holds `initialSize`. */
  constructor(device: Device, options: MemoryPoolOptions = {}) {
    const gpu = GpuDevice.from(device);
    this.#onHost = this instanceof PinnedPool;
    const settings = this.#onHost ? pinnedSettings(options) : deviceSettings(gpu, options);
    const handler = options.onOutOfMemory;
    this.#core = new PoolCore(gpu, settings, handler && ((error) => handler(error, this)));
    this.#home = this.#lastLane = this.#core.home;
  }

  /**
   * Allocates a buffer for work on `stream`, by default the device's default stream.
   *
   * @throws {OutOfMemoryError} If there is no room even after recovery. The pool works afterwards.
   */
  allocate(bytes: number, stream?: Stream): DeviceBuffer {
    let lane = stream === undefined ? this.#home : this.#lastLane;
    if (stream !== undefined && stream !== lane.stream) lane = this.#lastLane = this.#core.laneFor(stream);
    // From 2 GiB up, sizes are no small integers, and take the general path.
    if (lane.plain && typeof bytes === "number" && (bytes | 0) === bytes && bytes > 0) {
      const block = lane.take(bytes);
      if (block !== null) {
        return this.#onHost ? this.#deliver(lane, block, bytes) : new BufferHandle(lane, block, bytes);
      }
    }
    return this.#deliver(lane, take(lane, bytes), bytes);
  }

  #deliver(lane: Lane, block: Block | null, bytes: number): DeviceBuffer {
    const buffer = this.#onHost
      ? new HostBuffer(lane, block, bytes)
      : block === null
      ? new GpuBuffer(lane, block, bytes)
      : new BufferHandle(lane, block, bytes);
    if (lane.stream.graph !== undefined) buffer[FULL]().adopt(lane.stream.graph);
    try {
      if (block !== null) this.#core.guards?.arm(buffer, block, lane.stream);
    } catch (error) {
      buffer.free();
      throw error;
    }
    return buffer;
  }

  /**
   * Allocates a buffer, waiting in turn until other tasks have freed enough. Rejects at once with `OutOfMemoryError` if
   * the request is larger than the limit or the GPU, and later if the pool is empty and it still does not fit. Only
   * then is `onOutOfMemory` called.
   */
  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<DeviceBuffer> {
    checkOptions("allocateAsync()", options, ["stream", "signal"]);
    const core = this.#core, { stream, signal } = options;
    if (signal !== undefined && !(signal instanceof AbortSignal)) {
      throw new TypeError(`signal must be an AbortSignal, not ${show(signal)}`);
    }
    signal?.throwIfAborted();
    const lane = stream === undefined ? this.#home : core.laneFor(stream);
    checkRequest(lane, bytes);
    const attempt = (): DeviceBuffer | undefined => {
      lane.stream.checkOpen();
      const block = tryTake(lane, bytes);
      if (block === undefined) return undefined;
      const buffer = this.#deliver(lane, block, bytes);
      // A debug report's callback may have just aborted it.
      if (signal?.aborted) buffer.free();
      signal?.throwIfAborted();
      return buffer;
    };
    return (core.waiters.any ? undefined : attempt()) ?? await core.waiters.join(lane, bytes, attempt, signal);
  }

  /** Opens a scope, whose buffers are freed together when it closes. `stream` is the default for its allocations. */
  scope(stream?: Stream): Scope {
    this.#core.checkOpen();
    if (stream !== undefined) this.#core.device.streams.check(stream);
    return new BufferScope(this, stream);
  }

  /** Waits for the pool's streams, then gives back all the memory that it can without moving live buffers. */
  emptyCache(): void {
    this.#core.emptyCache();
    emptyStaging(this.#core);
  }

  /** The pool's figures. Also works once it is closed. */
  stats(): PoolStats {
    return readStats(this.#core);
  }

  /** Sets every peak to its current value. */
  resetPeakStats(): void {
    resetPeaks(this.#core);
  }

  /** A table of allocated, reserved and fragmented memory, for people to read. */
  summary(): string {
    return summarize(this.#core);
  }

  /** The segments and blocks, and the history if it is on, in the layout of PyTorch's memory snapshots. */
  snapshot(): Snapshot;
  snapshot(...extra: unknown[]): Snapshot {
    checkNoMore("snapshot() takes no path (save it with JSON.stringify)", extra);
    return takeSnapshot(this.#core);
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
