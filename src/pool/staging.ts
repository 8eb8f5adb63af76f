import type { GpuStream } from "../device/stream.ts";
import { MiB } from "../size.ts";
import { PoolCore } from "./core.ts";
import { HostBuffer } from "./pinned_buffer.ts";
import { take } from "./request.ts";
import { pinnedSettings } from "./settings.ts";

/** A larger write blocks instead: locking that much memory would take longer than the copy. */
const MAX_STAGED_WRITE = 4 * MiB;
/** So does any write while this much is queued, which keeps a fast producer from locking all host memory. */
const MAX_QUEUED = 64 * MiB;

const stagings = new WeakMap<PoolCore, PoolCore>();

/** Pinned memory for a device pool's transfers: CUDA may block on JavaScript's own, or read it later. */
export function stage(owner: PoolCore, bytes: number): HostBuffer {
  let core = stagings.get(owner);
  if (core === undefined) {
    const made = core = new PoolCore(owner.device, pinnedSettings({}));
    stagings.set(owner, made);
    owner.onClose.add(() => made.close());
  }
  return new HostBuffer(core.home, take(core.home, bytes), bytes);
}

export function shouldStageWrite(owner: PoolCore, bytes: number, stream: GpuStream): boolean {
  if (stream.graph !== undefined) return true;
  const pending = stagings.get(owner)?.cache.pending;
  if (pending !== undefined && pending.bytes > MAX_QUEUED) pending.poll();
  // On an idle stream the direct copy has nothing to wait for.
  return bytes <= MAX_STAGED_WRITE && (pending?.bytes ?? 0) <= MAX_QUEUED && !stream.timeline.idle();
}

export function emptyStaging(owner: PoolCore): void {
  stagings.get(owner)?.emptyCache();
}
