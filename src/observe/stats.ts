// Reads a pool's figures.
import type { Cache } from "../allocator/cache.ts";
import { FreeRuns } from "../allocator/free_runs.ts";
import type { PoolMemory } from "../allocator/memory.ts";
import { SLAB_BYTES } from "../allocator/slabs.ts";
import { finishedTest } from "../device/release_queue.ts";
import { type Block, bytesOf, totalBytes, UNIT } from "../heap/block.ts";
import type { Tally } from "../heap/usage.ts";
import { MOST_COMPARED } from "../resources/free_lists.ts";
import { finishedBlocks, type Inspected } from "./inspected.ts";
import type { PoolStats, SizeClassStats } from "./stats_format.ts";
import { formatSummary } from "./summary.ts";

function classStats({ requestedBytes, units, buffers }: Tally, reservedBytes: number): SizeClassStats {
  return { requestedBytes, allocatedBytes: units * UNIT, reservedBytes, liveBuffers: buffers };
}

function subtract(all: Tally, part: Tally): Tally {
  return {
    buffers: all.buffers - part.buffers,
    units: all.units - part.units,
    requestedBytes: all.requestedBytes - part.requestedBytes,
  };
}

function largestFreeBytes(cache: Cache, finished: readonly Block[]): number {
  const largest = cache.allLists().flatMap((lists) => lists.blocks(MOST_COMPARED));
  const smallCouldWin = largest.every((block) => bytesOf(block) < SLAB_BYTES);
  const unlisted = smallCouldWin ? finished.concat(cache.binnedBlocks()) : finished;
  const runs = new FreeRuns(unlisted).around(largest.concat(unlisted));
  return runs.reduce((most, run) => Math.max(most, run.units), 0) * UNIT;
}

function driverReserve({ context, resource, pager }: PoolMemory): PoolStats["driver"] {
  let held: PoolStats["driver"];
  context.ignoringFault(() => held = resource.driverReserve?.());
  return held && {
    reservedBytes: held.reservedBytes + (pager?.bytes ?? 0),
    peakReservedBytes: held.peakReservedBytes + (pager?.peakBytes ?? 0),
  };
}

/** The bytes of the pages that are on their way back, and whose work has finished. */
function retiredBytes({ pager }: PoolMemory): number {
  const finished = finishedTest();
  return [...pager?.retiring ?? []].reduce((sum, [{ page }, release]) => sum + (finished(release) ? page.bytes : 0), 0);
}

/** The figures of the memory that is not live, of which a sleeping pool has none. */
function unusedBytes(pool: Inspected): Pick<PoolStats, "pendingBytes" | "graphBytes" | "largestFreeBlock"> {
  if (pool.closed || pool.asleep) return { pendingBytes: 0, graphBytes: 0, largestFreeBlock: 0 };
  const { captures, memory, memory: { cache, pager } } = pool.allocator;
  const finished = finishedBlocks(pool);
  const inUse = cache.pendingBytes - totalBytes(finished) + (pager?.retiringBytes ?? 0) - retiredBytes(memory);
  return {
    pendingBytes: inUse + captures.heldBytes + (pool.debug?.quarantinedBytes ?? 0),
    graphBytes: captures.heldBytes,
    largestFreeBlock: largestFreeBytes(cache, finished),
  };
}

export function readStats(pool: Inspected): PoolStats {
  const { memory, memory: { cache: { usage }, slabs, reserve, resource: { pageMoves } } } = pool.allocator;
  const { total, small } = usage;
  const driver = pool.closed ? undefined : driverReserve(memory);
  const { spilled = [], evictedBytes = 0, restoredBytes = 0, pinnedBytes = 0 } = pool.spilling?.figures ?? {};
  const slabBytes = Math.min(slabs.bytes, reserve.bytes);
  return {
    requestedBytes: total.requestedBytes,
    peakRequestedBytes: usage.peakRequestedBytes,
    allocatedBytes: usage.units * UNIT,
    peakAllocatedBytes: usage.peakUnits * UNIT,
    reservedBytes: reserve.bytes,
    peakReservedBytes: reserve.peakBytes,
    ...unusedBytes(pool),
    stagingBytes: pool.stagingBytes + pinnedBytes,
    spilledBytes: spilled.reduce((sum, { bytes }) => sum + bytes, 0),
    evictedBytes,
    restoredBytes,
    liveBuffers: total.buffers,
    allocations: usage.allocations,
    failedAllocations: pool.handlers.failures,
    waitingAllocations: pool.waiters.count,
    backendCalls: reserve.backendCalls,
    ...pageMoves !== undefined && { pageMoves },
    small: classStats(small, slabBytes),
    large: classStats(subtract(total, small), reserve.bytes - slabBytes),
    ...driver && { driver },
  };
}

/** Live bytes as asked for. Those with no label are what the others leave of the total. */
export function bytesByLabel({ allocator, recorder }: Inspected): Record<string, number> {
  const totals = new Map(recorder.labelledBytes);
  const all = allocator.memory.cache.usage.total.requestedBytes;
  const unlabelled = totals.values().reduce((rest, bytes) => rest - bytes, all);
  if (unlabelled > 0) totals.set("", unlabelled);
  return Object.fromEntries(totals);
}

/** `settings` are already worded. */
export function summarize(pool: Inspected, settings: readonly string[]): string {
  const { device, closed, asleep, allocator: { memory } } = pool;
  return formatSummary({
    deviceName: device.name,
    settings: [...settings, ...closed ? ["closed"] : asleep ? ["asleep"] : []],
    stats: readStats(pool),
    idleBytes: closed || asleep ? 0 : memory.releasableBytes(finishedBlocks(pool)) + retiredBytes(memory),
  });
}
