import type { Context } from "../device/context.ts";
import type { Backend } from "./backend.ts";
import { expandableBackend } from "./expandable.ts";
import { mallocBackend } from "./malloc.ts";
import { MempoolBackend } from "./mempool.ts";
import { pinnedBackend } from "./pinned.ts";

export const DEVICE_BACKENDS = ["mempool", "expandable", "malloc"] as const;

export type BackendName = typeof DEVICE_BACKENDS[number] | "pinned";

export function openBackend(name: BackendName, context: Context, limit: number): Backend {
  switch (name) {
    case "mempool":
      return new MempoolBackend(context);
    case "expandable":
      return expandableBackend(context, limit);
    case "malloc":
      return mallocBackend(context);
    case "pinned":
      return pinnedBackend(context);
  }
}
