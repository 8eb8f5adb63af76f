import { C } from "../../ffi/constants.ts";
import { hasCode } from "../../ffi/errors.ts";
import type { Block, Region } from "../heap/block.ts";
import type { FreeList } from "../heap/free_list.ts";
import type { Lane } from "./lane.ts";

/** Turns a backend's memory into large blocks and back. */
export interface Supply {
  /** Addresses with no memory behind them, if it has such. */
  readonly vacant?: FreeList;
  readonly pageMoves?: number;
  /** Puts `initialSize` on the idle shelf, if there is room. */
  preallocate(units: number): boolean;
  /** A new block, or null if the limit or the GPU has no room. */
  grow(lane: Lane, units: number): Block | null;
  /** Like `grow`, but gives up whatever free memory it can without waiting. */
  squeeze(lane: Lane, units: number): Block | null;
  /** Gives the system all that it can of the idle shelf. */
  releaseIdle(keepInitial: boolean): void;
  /** How much of a run of free memory could be given back. */
  releasableBytes(region: Region, address: number, bytes: number): number;
  /** Gives back everything. No work may be using it. */
  close(): void;
}

/** Counts the bytes that a pool holds, against its limit. */
export class Reserve {
  readonly limit: number;
  bytes = 0;
  peakBytes = 0;
  backendCalls = 0;

  constructor(limit: number) {
    this.limit = limit;
  }

  get room(): number {
    return this.limit - this.bytes;
  }

  /** Runs a backend call that adds `bytes`. Returns undefined if there is no room for them. */
  acquire<T>(bytes: number, call: () => T): T | undefined {
    if (bytes > this.room) return undefined;
    this.backendCalls++;
    try {
      const result = call();
      this.peakBytes = Math.max(this.peakBytes, this.bytes += bytes);
      return result;
    } catch (error) {
      if (hasCode(error, C.cudaErrorMemoryAllocation)) return undefined;
      throw error;
    }
  }

  release(bytes: number, call: () => void): void {
    this.backendCalls++;
    call();
    this.bytes -= bytes;
  }
}
