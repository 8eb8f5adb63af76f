import type { Context } from "../device/context.ts";
import type { SegmentBackend } from "./backend.ts";
import { mallocBackend } from "./malloc.ts";
import { MempoolBackend } from "./mempool.ts";
import { pinnedBackend } from "./pinned.ts";

export const DEVICE_BACKENDS = ["mempool", "expandable", "malloc"] as const;

export type BackendName = typeof DEVICE_BACKENDS[number] | "pinned";

/** The first of them that the GPU has. */
export function defaultBackend(context: Context): typeof DEVICE_BACKENDS[number] {
  return context.supports("pools") ? "mempool" : context.supports("pages") ? "expandable" : "malloc";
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
