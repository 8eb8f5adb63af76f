import type { Context } from "../device/context.ts";
import { KiB } from "../util/size.ts";
import type { SegmentBackend } from "./backend.ts";

/** Page-locked host memory from `cudaHostAlloc`. */
export function pinnedBackend(context: Context): SegmentBackend {
  return {
    streamOrdered: false,
    granularity: 4 * KiB,
    releasesInCapture: false,
    cachedBytes: 0,
    availableBytes: () => Infinity,
    acquire: (bytes) => context.call((driver) => driver.hostAlloc(bytes)),
    release: (address) => context.call((driver) => driver.hostFree(address)),
  };
}
