// Where a pool's memory comes from. A backend that has none to give throws CUDA's out-of-memory error.
import type { DriverReserve, Handle } from "../device/driver.ts";

export interface Supplier {
  /** The most that it could give now. Asking takes about 10 µs, where a refusal can take seconds. */
  availableBytes(): number;
}

/** Memory in separate allocations, each of which goes back whole or not at all. */
export interface SegmentBackend extends Supplier {
  /** The step in which the driver takes memory from the system. */
  readonly granularity: number;
  /** Whether it can give memory back during a graph capture. */
  readonly releasesInCapture: boolean;
  /**
   * Whether `acquire` and `release` can take a stream, and then happen cheaply in its order. Without a stream, acquired
   * memory is ready at once, and released memory must be idle.
   */
  readonly streamOrdered: boolean;
  /** Released bytes that the driver still holds, and can give again without asking the system. */
  readonly cachedBytes: number;
  acquire(bytes: number, stream?: Handle): number;
  release(address: number, bytes: number, stream?: Handle): void;
  /** Hands released memory on to the system. */
  trim?(): void;
  /** What the driver holds for this backend, where that is more than was acquired and the driver can tell. */
  driverReserve?(): DriverReserve | undefined;
  resetPeak?(): void;
  /** Everything has been released by now. */
  close?(): void;
}

/** Addresses and physical pages, apart from each other. Nothing here waits for queued work. */
export interface PageBackend extends Supplier {
  /** Sizes and addresses are multiples of this. */
  readonly granularity: number;
  reserveRange(bytes: number): number;
  freeRange(address: number, bytes: number): void;
  createPage(bytes: number): Handle;
  destroyPage(page: Handle): void;
  /** A page may be mapped at several addresses. None is usable before `grantAccess`. */
  map(address: number, bytes: number, page: Handle): void;
  grantAccess(address: number, bytes: number, readOnly?: boolean): void;
  unmap(address: number, bytes: number): void;
}
