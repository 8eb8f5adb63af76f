import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import type { DriverReserve, Handle } from "../device/driver.ts";
import { Rollbacks } from "../device/rollbacks.ts";
import { MiB } from "../size.ts";
import type { Backend } from "./backend.ts";

/** A `cudaMemPool` of its own. The driver keeps released segments, and can piece them together for larger ones. */
export class MempoolBackend implements Backend {
  readonly streamOrdered = true;
  readonly granularity = 32 * MiB;
  readonly releasesInCapture = true;
  readonly #context: Context;
  readonly #pool: Handle;
  readonly #rollbacks: Rollbacks;
  /** For calls that come with no stream. It never has other work, so waiting for it is brief. */
  #ownStream: Handle | undefined;

  constructor(context: Context) {
    if (!context.call((driver) => driver.supports(context.ordinal, "pools"))) {
      const message = `GPU ${context.ordinal} or its driver has no CUDA memory pools; use backend: "malloc"`;
      throw new CudaError(C.cudaErrorNotSupported, message);
    }
    this.#context = context;
    this.#rollbacks = new Rollbacks(context);
    this.#pool = context.call((driver) => driver.createPool(context.ordinal));
  }

  acquire(bytes: number, stream?: Handle): number {
    return this.#context.call((driver) => {
      if (stream !== undefined) return driver.mallocAsync(this.#pool, bytes, stream);
      const own = this.#ownStream ??= driver.createStream(), address = driver.mallocAsync(this.#pool, bytes, own);
      this.#rollbacks.attempt(() => driver.syncStream(own), () => driver.freeAsync(address, own));
      return address;
    });
  }

  release(address: number, _bytes: number, stream?: Handle): void {
    this.#context.call((driver) => driver.freeAsync(address, stream ?? (this.#ownStream ??= driver.createStream())));
  }

  trim(): void {
    this.#rollbacks.settle();
    this.#context.call((driver) => {
      // A free that the host has not seen finish counts as live.
      if (this.#ownStream !== undefined) driver.syncStream(this.#ownStream);
      driver.trimPool(this.#pool);
    });
  }

  reserve(): DriverReserve | undefined {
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
