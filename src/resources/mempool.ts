import { C } from "../../ffi/constants.ts";
import { CudaError, hasCode } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import type { Driver, DriverReserve, Handle } from "../device/driver.ts";
import { ReleaseQueue } from "../device/release_queue.ts";
import type { GpuStream } from "../device/stream.ts";
import { type Fence, unpassed } from "../device/timeline.ts";
import { POOL_STEP_BYTES, roundDown, roundUp } from "../util/size.ts";
import type { Upstream } from "./resource.ts";

/** A `cudaMemPool` of its own. The driver keeps released segments, and can piece them together for larger ones. */
export class MempoolUpstream implements Upstream {
  readonly streamOrdered = true;
  readonly granularity: number = POOL_STEP_BYTES;
  cachedBytes = 0;
  capped = false;
  #acquiredBytes = 0;
  readonly #context: Context;
  readonly #rollbacks: ReleaseQueue;
  /** New segments come from the first. A `cudaMemPool`'s cap is fixed, so each change of the limit adds one. */
  #pools: Handle[] = [];
  /** One of them that has no cap. */
  #overflow: Handle | undefined;
  /** The driver knows only each one's own peak. Their sum is noted before they are trimmed. */
  #peakTogether = 0;
  readonly #poolOf = new Map<number, Handle>();
  /** Once these have passed, CUDA's pool has all the segments that were released in stream order. */
  #fences: Fence[] = [];
  /** For calls that come with no stream. It never has other work, so waiting for it is brief. */
  #ownStream: Handle | undefined;

  constructor(context: Context, limit: number) {
    if (!context.supports("pools")) {
      const message = `GPU ${context.ordinal} or its driver has no CUDA memory pools; use backend: "malloc"`;
      throw new CudaError(C.cudaErrorNotSupported, message);
    }
    this.#context = context;
    this.#rollbacks = new ReleaseQueue(context);
    this.setLimit(limit);
  }

  /** Caps what the driver takes from the GPU, its own waste included, at the last step within one of the limit. */
  setLimit(bytes: number): void {
    const cap = roundUp(bytes + 1, this.granularity);
    if (this.#pools.length > 0) this.trim();
    this.#pools.unshift(this.#context.call((driver) => driver.createPool(this.#context.ordinal, cap)));
    this.capped = bytes < Infinity;
  }

  availableBytes(): number {
    const held = this.driverReserve()?.reservedBytes;
    const free = this.#context.freeBytes();
    // Only real CUDA tells what it holds, and only it grows in steps.
    if (held === undefined) return free + this.cachedBytes;
    return roundDown(free, this.granularity) + held - this.#acquiredBytes;
  }

  #overflowPool(): Handle {
    if (this.#overflow === undefined) {
      this.#pools.push(this.#overflow = this.#context.call((driver) => driver.createPool(this.#context.ordinal)));
    }
    return this.#overflow;
  }

  acquire(bytes: number, stream?: GpuStream, pastCap = false): number {
    const pool = pastCap ? this.#overflowPool() : this.#pools[0];
    let address: number;
    try {
      address = this.#context.call((driver) => this.#allocate(driver, pool, bytes, stream));
    } catch (error) {
      // CUDA's pool keeps all that it gathered for a request that then failed, which can be the whole GPU.
      if (hasCode(error, C.cudaErrorMemoryAllocation)) this.trim();
      throw error;
    }
    this.#poolOf.set(address, pool);
    this.#acquiredBytes += bytes;
    this.cachedBytes = Math.max(0, this.cachedBytes - bytes);
    return address;
  }

  #allocate(driver: Driver, pool: Handle, bytes: number, stream: GpuStream | undefined): number {
    if (stream !== undefined) return driver.mallocAsync(pool, bytes, stream.handle);
    const own = this.#ownStream ??= driver.createStream();
    const address = driver.mallocAsync(pool, bytes, own);
    this.#rollbacks.attempt(() => driver.syncStream(own), () => this.#free(address));
    return address;
  }

  #free(address: number, stream?: Handle): void {
    this.#context.call((driver) => driver.freeAsync(address, stream ?? (this.#ownStream ??= driver.createStream())));
  }

  release(address: number, bytes: number, stream?: GpuStream): void {
    this.#free(address, stream?.handle);
    if (stream !== undefined) this.#fences = unpassed(this.#fences, [stream.timeline.now()]);
    this.#poolOf.delete(address);
    this.#acquiredBytes -= bytes;
    this.cachedBytes += bytes;
  }

  fences(): Fence[] {
    return this.#fences = this.#fences.filter(({ timeline, value }) => !timeline.over(value));
  }

  /** A free that the host has not seen finish counts as live, and stays cached. */
  trim(): void {
    this.#rollbacks.settle();
    if (this.#pools.length > 1) this.driverReserve();
    this.#context.call((driver) => {
      if (this.#ownStream !== undefined) driver.syncStream(this.#ownStream);
      for (const pool of this.#pools) driver.trimPool(pool);
    });
    if (unpassed(this.#fences).length > 0) return;
    this.cachedBytes = 0;
    if (this.#pools.length > 1) this.#destroyPoolsBut(new Set([this.#pools[0], ...this.#poolOf.values()]));
  }

  #destroyPoolsBut(kept: ReadonlySet<Handle>): void {
    for (const pool of this.#pools.filter((each) => !kept.has(each))) {
      this.#context.release((driver) => driver.destroyPool(pool));
      this.#pools = this.#pools.filter((each) => each !== pool);
      if (pool === this.#overflow) this.#overflow = undefined;
    }
  }

  driverReserve(): DriverReserve | undefined {
    const held = this.#context.call((driver) => driver.poolReserve(this.#pools));
    if (held === undefined) return undefined;
    this.#peakTogether = Math.max(this.#peakTogether, held.peakReservedBytes);
    return { ...held, peakReservedBytes: this.#peakTogether };
  }

  resetPeak(): void {
    this.#peakTogether = 0;
    this.#context.call((driver) => this.#pools.forEach((pool) => driver.resetPoolPeak(pool)));
  }

  close(): void {
    const stream = this.#ownStream;
    this.#context.ignoringFault(() => this.trim());
    if (stream !== undefined) this.#context.release((driver) => driver.destroyStream(stream));
    this.#ownStream = undefined;
    this.#destroyPoolsBut(new Set());
  }
}
