import { formatSize } from "../util/size.ts";
import type { PoolStats } from "./stats_format.ts";
import { formatCount, formatTable } from "../util/table.ts";

export interface SummaryInput {
  deviceName: string;
  /** The settings in force, already worded. */
  settings: readonly string[];
  stats: PoolStats;
  /** Free bytes that can be given back. Live buffers sit beside the rest. */
  idleBytes: number;
}

export function formatSummary({ deviceName, settings, stats, idleBytes }: SummaryInput): string {
  const { small, large, driver } = stats;
  const row = (name: string, ...sizes: number[]) => [name, ...sizes.map(formatSize)];
  // A sleeping pool has buffers, but no reserve.
  const free = Math.max(0, stats.reservedBytes - stats.allocatedBytes - stats.pendingBytes);
  const table = formatTable([
    ["", "Now", "Peak", "Small", "Large"],
    row("Requested", stats.requestedBytes, stats.peakRequestedBytes, small.requestedBytes, large.requestedBytes),
    row("Allocated", stats.allocatedBytes, stats.peakAllocatedBytes, small.allocatedBytes, large.allocatedBytes),
    row("Reserved", stats.reservedBytes, stats.peakReservedBytes, small.reservedBytes, large.reservedBytes),
    row("  pending (freed, still in use)", stats.pendingBytes),
    ...stats.graphBytes > 0 ? [row("    of which graphs hold", stats.graphBytes)] : [],
    row("  fragmented (free, beside live data)", free - idleBytes),
    row("  idle (free, can be released)", idleBytes),
    ...driver ? [row("Held by the driver", driver.reservedBytes, driver.peakReservedBytes)] : [],
    ...stats.stagingBytes > 0 ? [row("Pinned on the host, for copies", stats.stagingBytes)] : [],
    ...stats.spilledBytes + stats.evictedBytes === 0 ? [] : [
      row("Spilled to the host", stats.spilledBytes),
      row("  evicted so far", stats.evictedBytes),
      row("  restored so far", stats.restoredBytes),
    ],
    row("Largest free block", stats.largestFreeBlock),
    [
      "Live buffers",
      formatCount(stats.liveBuffers),
      "",
      formatCount(small.liveBuffers),
      formatCount(large.liveBuffers),
    ],
  ]);
  const counts = `Allocations: ${formatCount(stats.allocations)}. Backend calls: ${formatCount(stats.backendCalls)}.`;
  return `gpupool on ${deviceName} (${settings.join(", ")})\n${table}\n${counts}`;
}
