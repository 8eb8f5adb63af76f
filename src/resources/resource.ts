import type { DriverReserve } from "../device/driver.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import type { Block } from "../heap/block.ts";
import type { FreeLists, PoolRegion } from "./free_lists.ts";

/** The stream that a request is for, and the free lists that it may take from. New memory goes into the first. */
export interface Customer {
  readonly stream: GpuStream;
  readonly lists: readonly FreeLists[];
}

/** Adjacent free blocks, in units. */
export interface FreeRun {
  readonly region: PoolRegion;
  readonly offset: number;
  readonly units: number;
}

/** Where a pool's large blocks come from, and go back to. A method that finds no block returns `NONE`, and never waits. */
export interface MemoryResource {
  /** Whether giving memory back waits for the whole GPU, which is never done during a capture. */
  readonly releaseBlocks: boolean;
  /** Bytes that were given back, but that the driver keeps for this resource until a `trim`. */
  readonly cachedBytes: number;
  /** Whether the driver has been told the limit, and counts its own waste against that. */
  readonly capped?: boolean;
  /** How often a page has been mapped at a second address, if it works in pages. */
  readonly pageMoves?: number;
  /** Puts `initialSize` into the idle lists, if there is room. */
  preallocate(units: number): boolean;
  /** A block that is made of free pages from several holes. */
  alias?(lists: readonly FreeLists[], units: number): Block;
  /** A block for a slab, if the best hole is no place for one. */
  setAside?(customer: Customer, units: number): Block;
  /** A block with new memory in it, if the limit and the GPU have room. */
  grow(customer: Customer, units: number): Block;
  /** Gives back what frees the way for a `grow` that has failed by `shortfall` bytes. Returns whether there was any. */
  makeWay(customer: Customer, shortfall: number): boolean;
  /** Gives the system what it can of the idle lists, until the reserve is down to `keep`. */
  trim(keep: number): void;
  /** The free blocks in these lists that could be aliased or given back. */
  spareBlocks(lists: readonly FreeLists[]): Block[];
  /** How much of a run of free memory could be. */
  spareBytes(run: FreeRun): number;
  /** What has to pass for the driver to have all that was given back. */
  fences?(): Fence[];
  /** The reserve, as stretches of adjacent blocks. Each byte is in one of them. */
  layout(): Block[][];
  /** What the driver holds underneath, where that can be more than the reserve and the driver can tell. */
  driverReserve?(): DriverReserve | undefined;
  resetPeak?(): void;
  setLimit?(bytes: number): void;
  /** Gives back everything but the memory at `abandoned`. No work may be using it. */
  close(abandoned: readonly number[]): void;
}

/** The driver's side of a resource of segments. If it has no memory, it throws CUDA's out-of-memory error. */
export interface Upstream {
  /** The step in which the driver takes memory from the system. */
  readonly granularity: number;
  /**
   * Whether `acquire` and `release` can take a stream, and then happen cheaply in its order. Without a stream, acquired
   * memory is ready at once, and released memory must be idle.
   */
  readonly streamOrdered: boolean;
  readonly cachedBytes: number;
  readonly capped?: boolean;
  availableBytes(): number;
  acquire(bytes: number, stream?: GpuStream, pastCap?: boolean): number;
  release(address: number, bytes: number, stream?: GpuStream): void;
  /** Hands released memory on to the system. */
  trim?(): void;
  fences?(): Fence[];
  setLimit?(bytes: number): void;
  driverReserve?(): DriverReserve | undefined;
  resetPeak?(): void;
  close?(): void;
}
