// Reads a pool's figures. Like everything in this folder, it changes nothing.
import type { Context } from "../../device/context.ts";
import { type Block, totalBytes, UNIT, unitsOf } from "../../heap/block.ts";
import type { PoolStats, SizeClassStats } from "../../insight/stats.ts";
import { formatSummary } from "../../insight/summary.ts";
import type { Cache } from "../cache/cache.ts";
import { SLAB_BYTES, type Slabs } from "../cache/slabs.ts";
import { Survey } from "../cache/survey.ts";
import type { Tally, Usage } from "../cache/usage.ts";
import type { Growth, GrowthFacts } from "../growth/growth.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import { describeSettings, type Settings } from "../options.ts";

export interface StatsParts {
  readonly context: Context;
  readonly usage: Usage;
  readonly cache: Cache;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly observers: Observers;
}

/** The sizes in one bin differ by 3% at most, and this many of a list's largest blocks stand for all. */
const MOST_COMPARED = 16;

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

/** `finished` are pending blocks that the next miss would take back. */
function largestFreeBytes(cache: Cache, finished: readonly Block[]): number {
  const largest = cache.shelves().flatMap((shelf) => shelf.blocks(MOST_COMPARED));
  const smallCouldWin = largest.every((block) => unitsOf(block) * UNIT < SLAB_BYTES);
  const unshelved = smallCouldWin ? finished.concat(cache.unmergedBlocks()) : finished;
  return new Survey(unshelved).runs(largest.concat(unshelved)).reduce((most, run) => Math.max(most, run.units), 0) *
    UNIT;
}

export function readStats(parts: StatsParts, closed: boolean): PoolStats {
  const { context, usage, cache, slabs, reserve, growth, observers } = parts;
  const finished = closed ? [] : cache.pending.finishedBlocks(), { pageMoves } = growth, { total, small } = usage;
  let driver: GrowthFacts["driver"];
  if (!closed) context.ignoringFault(() => driver = growth.facts().driver);
  return {
    requestedBytes: total.requestedBytes,
    peakRequestedBytes: usage.peakRequestedBytes,
    allocatedBytes: usage.units * UNIT,
    peakAllocatedBytes: usage.peakUnits * UNIT,
    reservedBytes: reserve.bytes,
    peakReservedBytes: reserve.peakBytes,
    pendingBytes: cache.pending.bytes - totalBytes(finished) + totalBytes(observers.withheld()),
    largestFreeBlock: closed ? 0 : largestFreeBytes(cache, finished),
    liveBuffers: total.buffers,
    allocations: usage.allocations,
    backendCalls: reserve.backendCalls,
    ...pageMoves !== undefined && { pageMoves },
    small: classStats(small, slabs.bytes),
    large: classStats(subtract(total, small), reserve.bytes - slabs.bytes),
    ...driver && { driver },
  };
}

/** What `emptyCache()` would give back. */
function releasableBytes({ cache, growth }: StatsParts): number {
  const unshelved = cache.pending.finishedBlocks().concat(cache.unmergedBlocks());
  const free = cache.shelves().flatMap((shelf) => shelf.blocks()).concat(unshelved);
  return new Survey(unshelved).runsAfterDissolving(free).reduce((bytes, run) => bytes + growth.spareBytes(run), 0);
}

export function summarize(parts: StatsParts, closed: boolean, deviceName: string, settings: Settings): string {
  return formatSummary({
    deviceName,
    settings: [...describeSettings(settings), ...closed ? ["closed"] : []],
    stats: readStats(parts, closed),
    idleBytes: closed ? 0 : releasableBytes(parts),
  });
}
