import type { DriverReserve } from "../../device/driver.ts";
import type { Fence } from "../../device/timeline.ts";
import type { Block } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import type { Shelf } from "../cache/shelf.ts";
import type { FreeRun } from "../cache/survey.ts";

/** What statistics and errors say about one kind of growth. */
export interface GrowthFacts {
  /** What the driver holds underneath, where that can be more than the pool's reserve. */
  readonly driver?: DriverReserve;
  /** The least step in which pages come, if it works in pages. */
  readonly pageBytes?: number;
  readonly releasesInCapture: boolean;
}

/** Turns a backend's memory into large blocks and back. A method that finds no block returns `NONE`, and never waits. */
export interface Growth {
  /** How often a page has been mapped at a second address, if it works in pages. */
  readonly pageMoves?: number;
  /** Puts `initialSize` on the idle shelf, if there is room. */
  preallocate(units: number): boolean;
  /** A block of scattered free pages, mapped side by side. */
  lendPages?(lane: Lane, units: number): Block;
  /** A block with new memory in it, if the limit and the GPU have room. */
  grow(lane: Lane, units: number): Block;
  /** Like `grow`, but first gives the driver back what it can. Some drivers wait for the GPU to take it, if they may. */
  reclaim(lane: Lane, units: number, mayBlock: boolean): Block;
  /** Its own work in flight, whose end may make room. */
  fences(): Fence[];
  /** The free blocks on these shelves that could be lent or released. */
  spareBlocks(shelves: readonly Shelf[]): Block[];
  /** How much of a run of free memory could be lent or released. */
  spareBytes(run: FreeRun): number;
  /** Gives the system what it can of the idle shelf, until the reserve is down to `keep`. */
  releaseIdle(keep: number): void;
  /** Hears that the limit has changed. */
  limitChanged?(): void;
  /** The reserve, as stretches of adjacent blocks. Each byte is in one of them. */
  layout(): Block[][];
  facts(): GrowthFacts;
  resetPeak(): void;
  /** Gives back everything but the memory at `abandoned`. No work may be using it. */
  close(abandoned: readonly number[]): void;
}
