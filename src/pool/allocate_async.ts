import type { Tenant } from "../allocator/waiters.ts";
import type { Entry } from "../observe/stack.ts";
import { sizeClassOf } from "../resources/free_lists.ts";
import type { PoolBuffer } from "../storage/buffer.ts";
import { checkOptions, checkSignal } from "../util/check.ts";
import type { AllocateAsyncOptions } from "./api.ts";
import type { PoolRequest } from "./buffers.ts";
import type { PoolCore } from "./core.ts";

/** Whoever `allocateAsync` is called for: the pool itself, or one of its budgets. */
export interface Caller extends Tenant {
  readonly entry: Entry;
  /** Takes over a new buffer. It may free the buffer and throw. */
  accept(buffer: PoolBuffer, request: PoolRequest): PoolBuffer;
}

export async function allocateInTurn(
  core: PoolCore,
  tenant: Caller,
  bytes: number,
  options: AllocateAsyncOptions,
): Promise<PoolBuffer> {
  checkOptions("allocateAsync()", options, ["stream", "signal"]);
  const { stream, signal } = options;
  checkSignal(signal);
  signal?.throwIfAborted();
  const now = core.request(bytes, stream, "never", tenant.entry);
  if (!core.allocator.possible(now)) core.giveUp(now);

  function accept(buffer: PoolBuffer): PoolBuffer {
    // A handler may have just aborted it.
    if (signal?.aborted) buffer.free();
    signal?.throwIfAborted();
    return tenant.accept(buffer, now);
  }

  const first = core.waiters.countFor(tenant) === 0 && tenant.admits(bytes) ? core.tryAllocate(now) : undefined;
  if (first !== undefined) return accept(first);
  signal?.throwIfAborted();
  // A capture is synchronous, so any that is under way will have ended when the queue is served.
  const request: PoolRequest = { ...now, size: sizeClassOf(bytes), placement: undefined, waits: "promise" };
  return await core.waiters.join({
    request,
    tenant,
    signal,
    deliver: (block) => accept(core.deliver(request, block)),
    fail: () => core.giveUp(request),
  });
}
