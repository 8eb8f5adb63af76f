// Takes a snapshot: every region of a pool, and the state of each block in it.
import { FreeRuns } from "../allocator/free_runs.ts";
import type { Dedicated } from "../allocator/memory.ts";
import { finishedTest } from "../device/release_queue.ts";
import { type Block, bytesOf, requestedBytesOf } from "../heap/block.ts";
import { addressOf } from "../heap/region.ts";
import { type PoolRegion, poolRegionOf } from "../resources/free_lists.ts";
import { finishedBlocks, type Inspected } from "./inspected.ts";
import type { BufferRecord } from "./record.ts";
import { type Snapshot, SNAPSHOT_VERSION, type SnapshotBlock, type SnapshotSegment } from "./snapshot_format.ts";

function sum(blocks: readonly SnapshotBlock[], key: "size" | "requested_size" = "size"): number {
  return blocks.reduce((bytes, block) => bytes + block[key], 0);
}

function inactive(address: number, size: number): SnapshotBlock {
  return { address, size, requested_size: 0, state: "inactive", frames: [] };
}

function active(address: number, size: number, record: BufferRecord | undefined): SnapshotBlock {
  return {
    address,
    size,
    requested_size: record?.bytes ?? size,
    state: record?.freed ? "active_pending_free" : "active_allocated",
    frames: record?.frames.map((frame) => ({ ...frame })) ?? [],
    ...record?.label && { user_metadata: record.label },
    ...record?.heldByGraph && { held_by_graph: true },
  };
}

function slabIn(block: Block): PoolRegion | undefined {
  return poolRegionOf(block).children.get(block);
}

export function takeSnapshot(pool: Inspected, backend: string): Snapshot {
  const { device, recorder: { records, history }, allocator: { captures, memory, memory: { cache } } } = pool;
  const ordinal = device.simulated ? 0 : device.ordinal;
  const finished = finishedBlocks(pool);
  const free = new FreeRuns(finished.concat(cache.binnedBlocks()));
  const temporaries = new Set([...captures.temporaries(), ...captures.scratch]);
  const completed = finished.flatMap((block) => records.get(addressOf(block)) ?? []);
  const isFinished = finishedTest();

  function describe(block: Block): SnapshotBlock {
    const address = addressOf(block);
    if (free.isFree(block)) return inactive(address, bytesOf(block));
    const record = records.get(address);
    return {
      ...active(address, bytesOf(block), record),
      requested_size: record?.bytes ?? requestedBytesOf(block),
      ...(cache.pending.has(block) || temporaries.has(block)) && { state: "active_pending_free" },
      ...temporaries.has(block) && { held_by_graph: true },
    };
  }

  /** Adjacent blocks, with slabs opened up. Free neighbours that the pool has yet to merge are shown as one. */
  function describeAll(blocks: readonly Block[]): SnapshotBlock[] {
    const described: SnapshotBlock[] = [];
    blocks.forEach((block, i) => {
      const slab = slabIn(block);
      if (slab !== undefined) described.push(...describeAll(slab.blocks()));
      else if (i > 0 && free.isFree(block) && free.isFree(blocks[i - 1])) described.at(-1)!.size += bytesOf(block);
      else described.push(describe(block));
    });
    return described;
  }

  function ofStretch(stretch: Block[]): SnapshotSegment {
    const small = stretch.every((block) => slabIn(block));
    return { ...segmentOf(describeAll(stretch)), ...small && { segment_type: "small" } };
  }

  /** A buffer at the range's start, or the layout of the capture under way. The rest of its pages are shown as free. */
  function ofContiguous({ range, graphsId, usedBytes, heap, closing }: Dedicated): SnapshotBlock[][] {
    const stretches = heap?.layout().map(describeAll) ?? [];
    const record = records.get(range.base);
    const over = closing !== undefined && isFinished(closing);
    if (over && record !== undefined) completed.push(record);
    if (graphsId === 0 && usedBytes > 0 && !over) stretches.push([active(range.base, usedBytes, record)]);
    const used = sum(stretches.flat());
    if (used < range.committedBytes) {
      const rest = inactive(range.base + used, range.committedBytes - used);
      const before = stretches.find((blocks) => blocks[0].address + sum(blocks) === rest.address);
      if (before === undefined) stretches.push([rest]);
      else before.push(rest);
    }
    return stretches;
  }

  /** Each page is a block. */
  function ofPiecewise({ range }: Dedicated): SnapshotBlock[][] {
    return range.committedSpans().map((span) =>
      range.slots(span.address, span.address + span.bytes).map(({ address, page: { bytes } }) =>
        records.has(address) ? active(address, bytes, records.get(address)) : inactive(address, bytes)
      )
    );
  }

  function ofDedicated(dedicated: Dedicated): SnapshotSegment[] {
    const { piecewise, graphsId } = dedicated;
    return (piecewise ? ofPiecewise : ofContiguous)(dedicated).map((blocks) => ({
      ...segmentOf(blocks),
      segment_pool_id: [0, graphsId],
      is_expandable: true,
      ...graphsId === 0 && { is_dedicated: true },
    }));
  }

  function segmentOf(blocks: SnapshotBlock[]): SnapshotSegment {
    const live = blocks.filter(({ state }) => state === "active_allocated");
    return {
      device: ordinal,
      address: blocks[0].address,
      total_size: sum(blocks),
      allocated_size: sum(live),
      active_size: sum(blocks.filter(({ state }) => state !== "inactive")),
      requested_size: sum(live, "requested_size"),
      stream: 0,
      segment_type: "large",
      segment_pool_id: [0, 0],
      is_expandable: backend === "expandable",
      blocks,
    };
  }

  const segments = [...memory.resource.layout().map(ofStretch), ...[...memory.dedicated].flatMap(ofDedicated)];
  const spilled = pool.spilling?.figures.spilled.map(({ record, bytes }) => {
    const { frames, user_metadata } = active(record.address, bytes, record);
    return { size: record.bytes, spilled_size: bytes, frames, ...user_metadata && { user_metadata } };
  });
  return {
    format_version: SNAPSHOT_VERSION,
    gpupool: { device_name: device.name, simulated: device.simulated, backend, ...spilled && { spilled } },
    segments: segments.sort((a, b) => a.address - b.address),
    device_traces: [...Array.from({ length: ordinal }, () => []), history?.events(completed) ?? []],
  };
}
