// Reads a pool's state out as plain data.
import { type Block, UNIT } from "../heap/block.ts";
import { fromHere } from "../heap/bulk.ts";
import type { PoolStats } from "../insight/stats.ts";
import { formatSummary } from "../insight/summary.ts";
import type { PoolCore } from "./core.ts";
import { describeSettings } from "./settings.ts";

export function readStats(core: PoolCore): PoolStats {
  const { usage, reserve, cache, closed } = core;
  let driver: PoolStats["driver"];
  if (!closed) {
    cache.pending.poll();
    core.context.ignoringFault(() => driver = core.backend.reserve?.());
  }
  return {
    requestedBytes: usage.requested,
    peakRequestedBytes: usage.peakRequested,
    allocatedBytes: usage.units * UNIT,
    peakAllocatedBytes: usage.peakUnits * UNIT,
    reservedBytes: reserve.bytes,
    peakReservedBytes: reserve.peakBytes,
    pendingBytes: cache.pending.bytes + (core.guards?.quarantinedBytes ?? 0),
    largestFreeBlock: closed ? 0 : cache.largestFreeBytes(),
    liveBuffers: usage.liveBuffers,
    allocations: usage.allocations,
    backendCalls: reserve.backendCalls,
    ...core.supply.pageMoves !== undefined && { pageMoves: core.supply.pageMoves },
    ...usage.bySize(reserve.bytes, core.slabs.bytes),
    ...driver && { driver },
  };
}

export function resetPeaks(core: PoolCore): void {
  core.checkOpen();
  core.backend.resetPeak?.();
  core.usage.resetPeaks();
  core.reserve.peakBytes = core.reserve.bytes;
}

/** What `emptyCache()` would give back. */
function releasableBytes({ heap, supply }: PoolCore): number {
  const regions = [...heap.regions], isFree = (block: Block) => block.list !== null && block.list !== supply.vacant;
  const emptySlabs = new Set(regions.filter(({ first }) => [...fromHere(first)].every(isFree)).map((r) => r.parent));
  let bytes = 0;
  for (const region of regions.filter(({ parent }) => parent === null)) {
    let run = 0;
    for (const block of fromHere(region.first)) {
      const free = isFree(block) || emptySlabs.has(block);
      if (free) run += block.bytes;
      if (run === 0 || (free && block.right !== null)) continue;
      bytes += supply.releasableBytes(region, block.address + (free ? block.bytes : 0) - run, run);
      run = 0;
    }
  }
  return bytes;
}

export function summarize(core: PoolCore): string {
  return formatSummary({
    deviceName: core.device.name,
    settings: [...describeSettings(core.settings), ...core.closed ? ["closed"] : []],
    stats: readStats(core),
    idleBytes: core.closed ? 0 : releasableBytes(core),
  });
}
