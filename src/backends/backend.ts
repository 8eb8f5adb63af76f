import type { DriverReserve, Handle } from "../device/driver.ts";

/** Where a pool's memory comes from. A backend that has none to give throws CUDA's out-of-memory error. */
export interface Backend {
  /** The step in which the driver takes memory from the system. */
  readonly granularity: number;
  /** Whether it can give memory back during a graph capture. */
  readonly releasesInCapture: boolean;
  /**
   * Whether `acquire` and `release` can take a stream, and then happen cheaply in its order. Without a stream, acquired
   * memory is ready at once, and released memory must be idle.
   */
  readonly streamOrdered: boolean;
  /** If present, `acquire` gives bare addresses, and this puts memory behind them. */
  readonly pager?: Pager;
  acquire(bytes: number, stream?: Handle): number;
  release(address: number, bytes: number, stream?: Handle): void;
  /** Hands released memory on to the system. */
  trim?(): void;
  /** What the driver holds for this backend, where that is more than was acquired and the driver can tell. */
  reserve?(): DriverReserve | undefined;
  resetPeak?(): void;
  /** Everything has been released by now. */
  close?(): void;
}

/** Physical pages of `granularity` bytes. Nothing here waits for queued work, and a call that fails changes nothing. */
export interface Pager {
  create(): Handle;
  destroy(page: Handle): void;
  map(address: number, page: Handle): void;
  unmap(address: number): void;
}
