import { C } from "../../ffi/constants.ts";
import { CudaError, hasCode } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import type { Driver, DriverReserve, Handle } from "../device/driver.ts";
import { Rollbacks } from "../device/rollbacks.ts";
import { MiB, roundDown } from "../util/size.ts";
import type { SegmentBackend } from "./backend.ts";

/** A `cudaMemPool` of its own. The driver keeps released segments, and can piece them together for larger ones. */
export class MempoolBackend implements SegmentBackend {
  readonly streamOrdered = true;
  readonly granularity = 32 * MiB;
  readonly releasesInCapture = true;
  cachedBytes = 0;
  #acquiredBytes = 0;
  readonly #context: Context;
  readonly #pool: Handle;
  readonly #rollbacks: Rollbacks;
  /** For calls that come with no stream. It never has other work, so waiting for it is brief. */
  #ownStream: Handle | undefined;

  constructor(context: Context) {
    if (!context.supports("pools")) {
      const message = `GPU ${context.ordinal} or its driver has no CUDA memory pools; use backend: "malloc"`;
      throw new CudaError(C.cudaErrorNotSupported, message);
    }
    this.#context = context;
    this.#rollbacks = new Rollbacks(context);
    this.#pool = context.call((driver) => driver.createPool(context.ordinal));
  }

  availableBytes(): number {
    const held = this.driverReserve()?.reservedBytes;
    const { free } = this.#context.call((driver) => driver.memoryInfo());
    // Only real CUDA tells what it holds, and only it grows in steps.
    return held === undefined
      ? free + this.cachedBytes
      : roundDown(free, this.granularity) + held - this.#acquiredBytes;
  }

  acquire(bytes: number, stream?: Handle): number {
    let address: number;
    try {
      address = this.#context.call((driver) => this.#allocate(driver, bytes, stream));
    } catch (error) {
      // CUDA's pool keeps all that it gathered for a request that then failed, which can be the whole GPU.
      if (hasCode(error, C.cudaErrorMemoryAllocation)) this.trim();
      throw error;
    }
    this.#acquiredBytes += bytes;
    this.cachedBytes = Math.max(0, this.cachedBytes - bytes);
    return address;
  }

  #allocate(driver: Driver, bytes: number, stream: Handle | undefined): number {
    if (stream !== undefined) return driver.mallocAsync(this.#pool, bytes, stream);
    const own = this.#ownStream ??= driver.createStream();
    const address = driver.mallocAsync(this.#pool, bytes, own);
    this.#rollbacks.attempt(() => driver.syncStream(own), () => driver.freeAsync(address, own));
    return address;
  }

  release(address: number, bytes: number, stream?: Handle): void {
    this.#context.call((driver) => driver.freeAsync(address, stream ?? (this.#ownStream ??= driver.createStream())));
    this.#acquiredBytes -= bytes;
    this.cachedBytes += bytes;
  }

  trim(): void {
    this.#rollbacks.settle();
    this.#context.call((driver) => {
      // A free that the host has not seen finish counts as live.
      if (this.#ownStream !== undefined) driver.syncStream(this.#ownStream);
      driver.trimPool(this.#pool);
      this.cachedBytes = 0;
    });
  }

  driverReserve(): DriverReserve | undefined {
    return this.#context.call((driver) => driver.poolReserve(this.#pool));
  }

  resetPeak(): void {
    this.#context.call((driver) => driver.resetPoolPeak(this.#pool));
  }

  close(): void {
    const stream = this.#ownStream;
    this.#context.ignoringFault(() => this.trim());
    if (stream !== undefined) this.#context.release((driver) => driver.destroyStream(stream));
    this.#ownStream = undefined;
    this.#context.release((driver) => driver.destroyPool(this.#pool));
  }
}
