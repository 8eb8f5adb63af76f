import type { Context } from "../device/context.ts";
import type { Backend } from "./backend.ts";
import { mallocBackend } from "./malloc.ts";
import { MempoolBackend } from "./mempool.ts";
import { pinnedBackend } from "./pinned.ts";

export const DEVICE_BACKENDS = ["mempool", "malloc"] as const;

export type BackendName = typeof DEVICE_BACKENDS[number] | "pinned";

export function openBackend(name: BackendName, context: Context): Backend {
  switch (name) {
    case "mempool":
      return new MempoolBackend(context);
    case "malloc":
      return mallocBackend(context);
    case "pinned":
      return pinnedBackend(context);
  }
}
