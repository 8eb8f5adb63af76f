import type { Context } from "../device/context.ts";
import { USUAL_PAGE_BYTES } from "../util/size.ts";
import type { SegmentBackend } from "./backend.ts";

/** `cudaMalloc`. Its `cudaFree` waits for the whole GPU. */
export function mallocBackend(context: Context): SegmentBackend {
  return {
    streamOrdered: false,
    granularity: USUAL_PAGE_BYTES,
    releasesInCapture: false,
    cachedBytes: 0,
    availableBytes: () => context.call((driver) => driver.memoryInfo().free),
    acquire: (bytes) => context.call((driver) => driver.malloc(bytes)),
    release: (address) => context.call((driver) => driver.free(address)),
  };
}
