// Device memory and pinned memory. Which of them a pool holds is decided here, once.
import type { GpuDevice } from "../device/device.ts";
import { Assembly, type PoolKind } from "./assembly.ts";
import { PinnedPoolBuffer, PoolBuffer } from "./buffer/buffer.ts";
import { Lifetime, type OwningPool } from "./buffer/lifetime.ts";
import { DeviceMover, PINNED_MOVER, type Staging } from "./buffer/movers.ts";
import { HostViews, PinnedLifetime } from "./buffer/pinned_lifetime.ts";
import { readStats } from "./inspect/stats.ts";
import { pinnedSettings } from "./options.ts";

export function deviceMemory(device: GpuDevice, pool: OwningPool): PoolKind {
  const staging = new StagingPool(device);
  return {
    ordered: true,
    totalBytes: device.memoryInfo().total,
    Buffer: PoolBuffer,
    mover: new DeviceMover(staging),
    newLifetime: (lane, block, bytes) => new Lifetime(pool, lane, block, bytes),
    staging: { allocate: (bytes) => staging.allocateBuffer(bytes), stats: () => readStats(staging.pool) },
    stagingBytes: () => staging.bytes,
    emptyCache: () => staging.emptyCache(),
    close: () => (staging.close(), []),
  };
}

export function pinnedMemory(pool: OwningPool): PoolKind {
  const views = new HostViews();
  return {
    ordered: false,
    totalBytes: Infinity,
    Buffer: PinnedPoolBuffer,
    mover: PINNED_MOVER,
    newLifetime: (lane, block, bytes) => new PinnedLifetime(pool, lane, block, bytes, views),
    stagingBytes: () => 0,
    emptyCache(): void {},
    close: () => (views.dropAll(), views.abandoned),
  };
}

/** A pinned pool that is made when it is first needed. */
class StagingPool implements Staging {
  readonly #device: GpuDevice;
  #pool: Assembly | undefined;

  constructor(device: GpuDevice) {
    this.#device = device;
  }

  get pool(): Assembly {
    return this.#pool ??= new Assembly(this.#device, pinnedSettings({}), pinnedMemory);
  }

  get bytes(): number {
    return this.#pool?.reserve.bytes ?? 0;
  }

  allocateBuffer(bytes: number): PoolBuffer {
    return this.pool.allocate(this.pool.laneFor(this.#device.defaultStream), bytes);
  }

  allocate(bytes: number): PinnedLifetime {
    return PoolBuffer.lifetimeOf(this.allocateBuffer(bytes)) as PinnedLifetime;
  }

  queuedExceeds(bytes: number): boolean {
    const pending = this.#pool?.cache.pending;
    if (pending === undefined || pending.bytes - pending.graphBytes <= bytes) return false;
    pending.poll();
    return pending.bytes - pending.graphBytes > bytes;
  }

  get closed(): boolean {
    return this.#pool?.closed ?? false;
  }

  emptyCache(): void {
    this.#pool?.emptyCache();
  }

  close(): void {
    this.#pool?.close();
  }
}
