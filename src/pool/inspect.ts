// Reads a pool's state out as plain data.
import { type Block, NONE, UNIT } from "../heap/heap.ts";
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
    pendingBytes: cache.pending.bytes,
    largestFreeBlock: closed ? 0 : cache.largestFreeBytes(),
    liveBuffers: usage.liveBuffers,
    allocations: usage.allocations,
    backendCalls: reserve.backendCalls,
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
  const firsts = heap.firstBlocks(), emptySlabs = new Set<Block | undefined>();
  const isFree = (block: Block) => block !== NONE && (heap.isFree(block) || emptySlabs.has(block));
  const endOfRun = (block: Block): Block => {
    while (isFree(block)) block = heap.right(block);
    return block;
  };
  for (const first of firsts) if (endOfRun(first) === NONE) emptySlabs.add(heap.region(first).parent);

  let bytes = 0;
  for (const first of firsts) {
    const region = heap.region(first);
    for (let block = region.parent === undefined ? first : NONE; block !== NONE;) {
      const end = endOfRun(block), from = heap.address(block);
      const to = end === NONE ? region.base + region.units * UNIT : heap.address(end);
      if (to > from) bytes += supply.releasableBytes(region, from, to - from);
      block = end && heap.right(end);
    }
  }
  return bytes;
}

export function summarize(core: PoolCore): string {
  const stats = readStats(core);
  const free = stats.reservedBytes - stats.allocatedBytes - stats.pendingBytes;
  return formatSummary({
    deviceName: core.device.name,
    settings: [...describeSettings(core.settings), ...core.closed ? ["closed"] : []],
    stats,
    fragmentedBytes: core.closed ? 0 : free - releasableBytes(core),
  });
}
