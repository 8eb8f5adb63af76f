import type { Context } from "../device/context.ts";
import { KiB, USUAL_PAGE_BYTES } from "../util/size.ts";
import { MempoolUpstream } from "./mempool.ts";
import type { Upstream } from "./resource.ts";

export const DEVICE_BACKENDS = ["mempool", "expandable", "malloc"] as const;

export type BackendName = typeof DEVICE_BACKENDS[number] | "pinned";

/** The first of them that the GPU has. */
export function defaultBackend(context: Context): typeof DEVICE_BACKENDS[number] {
  return context.supports("pools") ? "mempool" : context.supports("pages") ? "expandable" : "malloc";
}

/** `cudaMalloc`. Its `cudaFree` waits for the whole GPU. */
function mallocUpstream(context: Context): Upstream {
  return {
    streamOrdered: false,
    granularity: USUAL_PAGE_BYTES,
    cachedBytes: 0,
    availableBytes: () => context.freeBytes(),
    acquire: (bytes) => context.call((driver) => driver.malloc(bytes)),
    release: (address) => context.call((driver) => driver.free(address)),
  };
}

/** Page-locked host memory. */
function pinnedUpstream(context: Context): Upstream {
  return {
    streamOrdered: false,
    granularity: 4 * KiB,
    cachedBytes: 0,
    availableBytes: () => Infinity,
    acquire: (bytes) => context.call((driver) => driver.hostAlloc(bytes)),
    release: (address) => context.call((driver) => driver.hostFree(address)),
  };
}

export function openUpstream(name: Exclude<BackendName, "expandable">, context: Context, limit: number): Upstream {
  if (name === "mempool") return new MempoolUpstream(context, limit);
  return name === "malloc" ? mallocUpstream(context) : pinnedUpstream(context);
}
