import { checkOptions, show } from "../util/check.ts";
import type { QueuedTenant } from "./allocator/waiters.ts";
import type { Assembly } from "./assembly.ts";
import type { PoolBuffer } from "./buffer/buffer.ts";
import { sizeClassOf } from "./cache/shelf.ts";
import type { AllocateAsyncOptions } from "./types.ts";

/** Whoever `allocateAsync` is called for: the pool itself, or one of its budgets. */
export interface Tenant extends QueuedTenant {
  /** Takes over a new buffer. It may free the buffer and throw. */
  accept(buffer: PoolBuffer): PoolBuffer;
}

export async function allocateInTurn(
  parts: Pick<Assembly, "laneFor" | "possibleRequest" | "tryAllocate" | "waiters">,
  tenant: Tenant,
  bytes: number,
  options: AllocateAsyncOptions,
): Promise<PoolBuffer> {
  checkOptions("allocateAsync()", options, ["stream", "signal"]);
  const { stream, signal } = options;
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw new TypeError(`signal must be an AbortSignal, not ${show(signal)}`);
  }
  signal?.throwIfAborted();
  const lane = parts.laneFor(stream);
  let request = parts.possibleRequest(lane, bytes);
  const attempt = (): PoolBuffer | undefined => {
    const buffer = parts.tryAllocate(lane, request);
    if (buffer === undefined) return undefined;
    // A debug report's callback may have just aborted it.
    if (signal?.aborted) buffer.free();
    signal?.throwIfAborted();
    return tenant.accept(buffer);
  };
  const first = parts.waiters.countFor(tenant) === 0 && tenant.admits(bytes) ? attempt() : undefined;
  if (first !== undefined) return first;
  // No capture lasts until its turn.
  request = { ...request, size: sizeClassOf(bytes), placement: undefined };
  return await parts.waiters.join({ request, tenant, attempt, signal });
}
