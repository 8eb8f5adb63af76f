import { asBytes } from "../../../util/bytes.ts";
import type { Stream } from "../../../device/api.ts";
import type { GpuDevice } from "../../../device/device.ts";
import type { Driver } from "../../../device/driver.ts";
import { type Operand, USE_ON } from "../../../device/arguments.ts";
import type { GpuStream } from "../../../device/stream.ts";
import type { MemoryPool } from "../../../pool/pool.ts";

export interface Tensor {
  readonly address: number;
  readonly byteLength: number;
  readonly stream: Stream;
  read(into: Float32Array): unknown;
  free(): void;
}

/** One of the ways of getting memory that churn compares. */
export interface Allocator extends Disposable {
  allocate(bytes: number): Tensor;
  /** If it treats those apart from the weights. */
  allocateActivation?(bytes: number): Tensor;
  /** The most GPU memory that the allocator held, where a real driver can tell. */
  peakDeviceBytes(): number | undefined;
}

/** Memory straight from CUDA, with no checks. */
class RawTensor implements Tensor, Operand {
  constructor(
    readonly stream: GpuStream,
    readonly address: number,
    readonly byteLength: number,
    readonly release: (driver: Driver, tensor: RawTensor) => void,
  ) {}

  [USE_ON](): number {
    return this.address;
  }

  read(into: Float32Array): void {
    this.stream.context.call((driver) => driver.download(asBytes(into), this.address, this.stream.handle));
  }

  free(): void {
    this.stream.context.call((driver) => this.release(driver, this));
  }
}

export function rawMalloc(device: GpuDevice, stream: GpuStream): Allocator {
  const freeAtStart = device.memoryInfo().free;
  let live = 0;
  let peakLive = 0;
  let leastFree = freeAtStart;
  function release(driver: Driver, tensor: RawTensor): void {
    driver.free(tensor.address);
    live -= tensor.byteLength;
  }
  return {
    allocate(bytes: number): Tensor {
      const address = device.context.call((driver) => driver.malloc(bytes));
      // The first step has the largest batch, so later steps are timed without `memoryInfo`.
      if ((live += bytes) > peakLive) [peakLive, leastFree] = [live, Math.min(leastFree, device.memoryInfo().free)];
      return new RawTensor(stream, address, bytes, release);
    },
    peakDeviceBytes: () => device.simulated ? undefined : freeAtStart - leastFree,
    [Symbol.dispose](): void {},
  };
}

/** CUDA's stream-ordered allocator at its best: from a pool that never gives memory back. */
export function rawMallocAsync({ context }: GpuDevice, stream: GpuStream): Allocator {
  const pool = context.call((driver) => driver.createPool(context.ordinal));
  const release = (driver: Driver, tensor: RawTensor) => driver.freeAsync(tensor.address, stream.handle);
  return {
    allocate: (bytes) =>
      new RawTensor(stream, context.call((driver) => driver.mallocAsync(pool, bytes, stream.handle)), bytes, release),
    peakDeviceBytes: () => context.call((driver) => driver.poolReserve([pool]))?.peakReservedBytes,
    [Symbol.dispose](): void {
      context.release((driver) => {
        driver.syncStream(stream.handle);
        driver.destroyPool(pool);
      });
    },
  };
}

/** Leaves the pool open. */
export function pooled(pool: MemoryPool, stream: GpuStream): Allocator {
  return {
    allocate: (bytes) => pool.allocate(bytes, stream),
    peakDeviceBytes(): number | undefined {
      const { driver, peakReservedBytes } = pool.stats();
      return stream.context.driver.simulated ? undefined : driver?.peakReservedBytes ?? peakReservedBytes;
    },
    [Symbol.dispose](): void {},
  };
}
