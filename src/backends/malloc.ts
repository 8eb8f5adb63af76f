import type { Context } from "../device/context.ts";
import { MiB } from "../size.ts";
import type { Backend } from "./backend.ts";

/** `cudaMalloc`. Its `cudaFree` waits for the whole GPU. */
export function mallocBackend(context: Context): Backend {
  return {
    streamOrdered: false,
    granularity: 2 * MiB,
    releasesInCapture: false,
    acquire: (bytes) => context.call((driver) => driver.malloc(bytes)),
    release: (address) => context.call((driver) => driver.free(address)),
  };
}
