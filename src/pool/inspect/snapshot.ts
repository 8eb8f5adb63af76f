// Takes a snapshot: every region of a pool, and the state of each block in it.
import type { GpuDevice } from "../../device/device.ts";
import { type Block, bytesOf, requestedBytesOf } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import {
  type Snapshot,
  SNAPSHOT_VERSION,
  type SnapshotBlock,
  type SnapshotSegment,
} from "../../observe/snapshot_format.ts";
import type { Graphs } from "../allocator/graphs.ts";
import type { Cache } from "../cache/cache.ts";
import { type PoolRegion, poolRegionOf } from "../cache/shelf.ts";
import { Survey } from "../cache/survey.ts";
import type { Growth } from "../growth/growth.ts";
import type { Arena, Arenas } from "../growth/pages/arena.ts";
import type { History } from "../observe/history.ts";
import type { Observers } from "../observe/observers.ts";

export interface SnapshotParts {
  readonly device: GpuDevice;
  readonly settings: { readonly backend: string };
  readonly cache: Cache;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly graphs: Graphs;
  readonly observers: Observers;
  readonly history: History | undefined;
}

function sum(blocks: readonly SnapshotBlock[], key: "size" | "requested_size" = "size"): number {
  return blocks.reduce((bytes, block) => bytes + block[key], 0);
}

function inactive(address: number, size: number): SnapshotBlock {
  return { address, size, requested_size: 0, state: "inactive", frames: [] };
}

function slabIn(block: Block): PoolRegion | undefined {
  return poolRegionOf(block).children.get(block);
}

export function takeSnapshot(parts: SnapshotParts): Snapshot {
  const { device, settings: { backend }, cache, growth, arenas, graphs, observers, history } = parts;
  const ordinal = device.simulated ? 0 : device.ordinal;
  const finished = cache.pending.finishedBlocks();
  const survey = new Survey(finished.concat(cache.unmergedBlocks()));
  const pending = new Set([...cache.pending.blocks(), ...graphs.temporaries(), ...observers.withheld()]);
  const temporaries = new Set([...graphs.temporaries(), ...graphs.scratch()]);

  function describe(block: Block): SnapshotBlock {
    const place = { address: addressOf(block), size: bytesOf(block) };
    const record = observers.records.get(block);
    if (survey.isFree(block)) return inactive(place.address, place.size);
    return {
      ...place,
      requested_size: record?.bytes ?? requestedBytesOf(block),
      state: pending.has(block) ? "active_pending_free" : "active_allocated",
      frames: record?.frames.map((frame) => ({ ...frame })) ?? [],
      ...record?.label && { user_metadata: record.label },
      ...(record?.heldByGraph || temporaries.has(block)) && { held_by_graph: true },
    };
  }

  /** Adjacent blocks, with slabs opened up. Free neighbours that the pool has yet to merge are shown as one. */
  function describeAll(blocks: readonly Block[]): SnapshotBlock[] {
    const described: SnapshotBlock[] = [];
    blocks.forEach((block, i) => {
      const slab = slabIn(block);
      if (slab !== undefined) described.push(...describeAll(slab.blocks()));
      else if (i > 0 && survey.isFree(block) && survey.isFree(blocks[i - 1])) described.at(-1)!.size += bytesOf(block);
      else described.push(describe(block));
    });
    return described;
  }

  function ofStretch(stretch: Block[]): SnapshotSegment {
    const small = stretch.every((block) => slabIn(block));
    return { ...segmentOf(describeAll(stretch)), ...small && { segment_type: "small" } };
  }

  /** All that lies between an arena's buffers is shown as free. Lent memory is where its buffer is, and not at home. */
  function ofArena({ base, bytes, graphsId, blocksInUse, loans }: Arena): SnapshotSegment[] {
    const away = [...loans?.all ?? []];
    const lent = new Set(away.flatMap(({ parents }) => parents));
    const stretches: SnapshotBlock[][] = [[]];
    let at = base;
    const freeUpTo = (address: number) => address > at && stretches.at(-1)!.push(inactive(at, address - at));
    for (const block of blocksInUse().filter((block) => bytesOf(block) > 0 && !survey.isFree(block))) {
      freeUpTo(addressOf(block));
      if (lent.has(block)) stretches.push([]);
      else stretches.at(-1)!.push(describe(block));
      at = addressOf(block) + bytesOf(block);
    }
    freeUpTo(base + bytes);
    return [...stretches, ...away.map(({ first }) => [describe(first)])].filter(({ length }) => length > 0)
      .map((blocks) => ({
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

  const segments = [
    ...growth.layout().map(ofStretch),
    ...[...arenas.all].flatMap(ofArena),
  ];
  const justCompleted = finished.flatMap((block) => observers.records.get(block) ?? []);
  return {
    format_version: SNAPSHOT_VERSION,
    gpupool: { device_name: device.name, simulated: device.simulated, backend },
    segments: segments.sort((a, b) => a.address - b.address),
    device_traces: [...Array.from({ length: ordinal }, () => []), history?.events(justCompleted) ?? []],
  };
}
