// Reads a pool's figures. Like everything in this folder, it changes nothing.
import type { GpuDevice } from "../../device/device.ts";
import { type Block, totalBytes, UNIT, unitsOf } from "../../heap/block.ts";
import type { PoolStats, SizeClassStats } from "../../observe/stats_format.ts";
import { formatSummary } from "../../observe/summary.ts";
import type { Graphs } from "../allocator/graphs.ts";
import type { Prospects } from "../allocator/prospects.ts";
import type { Shortage } from "../allocator/shortage.ts";
import type { Waiters } from "../allocator/waiters.ts";
import type { Cache } from "../cache/cache.ts";
import { MOST_COMPARED, poolRegionOf } from "../cache/shelf.ts";
import { SLAB_BYTES, type Slabs } from "../cache/slabs.ts";
import { Survey } from "../cache/survey.ts";
import type { Tally, Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import { describeSettings, type Settings } from "../options.ts";

export interface StatsParts {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly closed: boolean;
  readonly asleep: boolean;
  readonly kind: { stagingBytes(): number };
  readonly usage: Usage;
  readonly cache: Cache;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly observers: Observers;
  readonly graphs: Graphs;
  readonly prospects: Prospects;
  readonly shortage: Shortage;
  readonly waiters: Waiters;
}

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

function driverReserve({ device, growth, arenas }: StatsParts): PoolStats["driver"] {
  let held: PoolStats["driver"];
  device.context.ignoringFault(() => held = growth.facts().driver);
  return held && {
    reservedBytes: held.reservedBytes + arenas.bytes,
    peakReservedBytes: held.peakReservedBytes + arenas.peakBytes,
  };
}

/** The figures of the memory that is not live, of which a sleeping pool has none. */
function unusedBytes(parts: StatsParts): Pick<PoolStats, "pendingBytes" | "graphBytes" | "largestFreeBlock"> {
  const { cache, cache: { pending }, arenas, graphs, observers } = parts;
  if (parts.closed || parts.asleep) return { pendingBytes: 0, graphBytes: 0, largestFreeBlock: 0 };
  const finished = pending.finishedBlocks();
  const graphBytes = graphs.heldBytes;
  const awaitingStreams = pending.bytes - pending.graphBytes - totalBytes(finished) +
    arenas.spareBytes((arena) => !arena.finished);
  return {
    pendingBytes: awaitingStreams + graphBytes + totalBytes(observers.withheld()),
    graphBytes,
    largestFreeBlock: largestFreeBytes(cache, finished.filter((block) => poolRegionOf(block).reusable)),
  };
}

export function readStats(parts: StatsParts): PoolStats {
  const { usage, slabs, reserve, growth, kind, shortage, waiters } = parts;
  const { pageMoves } = growth;
  const { total, small } = usage;
  const driver = parts.closed ? undefined : driverReserve(parts);
  const slabBytes = Math.min(slabs.bytes, reserve.bytes);
  return {
    requestedBytes: total.requestedBytes,
    peakRequestedBytes: usage.peakRequestedBytes,
    allocatedBytes: usage.units * UNIT,
    peakAllocatedBytes: usage.peakUnits * UNIT,
    reservedBytes: reserve.bytes,
    peakReservedBytes: reserve.peakBytes,
    ...unusedBytes(parts),
    stagingBytes: kind.stagingBytes(),
    liveBuffers: total.buffers,
    allocations: usage.allocations,
    failedAllocations: shortage.failures,
    waitingAllocations: waiters.count,
    backendCalls: reserve.backendCalls,
    ...pageMoves !== undefined && { pageMoves },
    small: classStats(small, slabBytes),
    large: classStats(subtract(total, small), reserve.bytes - slabBytes),
    ...driver && { driver },
  };
}

/** Live bytes as asked for. Only labelled buffers are looked at: the rest is what they leave of the total. */
export function bytesByLabel({ usage, observers }: StatsParts): Record<string, number> {
  const totals = new Map<string, number>();
  let unlabelled = usage.total.requestedBytes;
  for (const { label, bytes, freed } of observers.records.values()) {
    if (freed || label === "") continue;
    totals.set(label, (totals.get(label) ?? 0) + bytes);
    unlabelled -= bytes;
  }
  if (unlabelled > 0) totals.set("", unlabelled);
  return Object.fromEntries(totals);
}

export function summarize(parts: StatsParts): string {
  const { device, settings, closed, asleep, cache, arenas, prospects } = parts;
  return formatSummary({
    deviceName: device.name,
    settings: [...describeSettings(settings), ...closed ? ["closed"] : asleep ? ["asleep"] : []],
    stats: readStats(parts),
    idleBytes: closed || asleep
      ? 0
      : prospects.releasableBytes(cache.pending.finishedBlocks()) + arenas.spareBytes((arena) => arena.finished),
  });
}
