import type { Block } from "../heap/block.ts";
import type { SizeClass } from "../resources/free_lists.ts";
import type { StreamCache } from "./stream_cache.ts";

/** A place that needs pages of its own, so that the cache's memory is of use only once it has gone back to the driver. */
export interface Placement {
  /** For a request that only adds to a buffer, the size that this will then have. */
  readonly wholeUnits?: number;
  /** How many bytes of new pages it takes, as things stand now. */
  missingBytes(): number;
  /** Undefined if there is no room, and `NONE` for a success that has no block. */
  take(): Block | undefined;
}

/** What is asked of the allocator. */
export interface Request {
  readonly cache: StreamCache;
  readonly bytes: number;
  /** The size of its block, guards included. */
  readonly units: number;
  readonly size: SizeClass;
  readonly placement?: Placement;
  /** Who waits for queued work: the host, the caller's promise, or no one. The last also rules out every handler. */
  readonly waits: "host" | "promise" | "never";
  /** Whether it is for the pages of a sleeping pool. */
  readonly waking?: boolean;
  /** Whether its promise has waited so often that the program should be asked to make room first. */
  overdue?: boolean;
  /** Whether a slab of just its own size will do, since there is no room for a whole one. */
  exact?: boolean;
  /** Set once it has to be served past the cap of CUDA's pool. */
  pastCap?: boolean;
  /** Whether the block that it was given had been a temporary of the present capture. */
  recycled?: boolean;
}
