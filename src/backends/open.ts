import type { Context } from "../device/context.ts";
import type { Feature } from "../device/driver.ts";
import type { SegmentBackend } from "./backend.ts";
import { mallocBackend } from "./malloc.ts";
import { MempoolBackend } from "./mempool.ts";
import { pinnedBackend } from "./pinned.ts";

export const DEVICE_BACKENDS = ["mempool", "expandable", "malloc"] as const;

export type BackendName = typeof DEVICE_BACKENDS[number] | "pinned";

/** The first of them that the GPU has. */
export function defaultBackend(context: Context): typeof DEVICE_BACKENDS[number] {
  const has = (feature: Feature) => context.call((driver) => driver.supports(context.ordinal, feature));
  return has("pools") ? "mempool" : has("pages") ? "expandable" : "malloc";
}

export function openSegmentBackend(name: Exclude<BackendName, "expandable">, context: Context): SegmentBackend {
  switch (name) {
    case "mempool":
      return new MempoolBackend(context);
    case "malloc":
      return mallocBackend(context);
    case "pinned":
      return pinnedBackend(context);
  }
}
