import type { Block } from "../../heap/block.ts";
import { fromHere } from "../../heap/bulk.ts";
import { type Snapshot, SNAPSHOT_VERSION, type SnapshotBlock, type SnapshotSegment } from "../../insight/snapshot.ts";
import type { PoolCore } from "../core.ts";

export function takeSnapshot(core: PoolCore): Snapshot {
  core.checkOpen();
  const { heap, cache, supply, recorder, device } = core, ordinal = device.simulated ? 0 : device.ordinal;
  cache.pending.poll();
  const shelved = new Set(cache.shelves().flatMap(({ small, large }) => [small, large]));
  const pending = new Set([...cache.pending.blocks(), ...core.graphs.blocks(), ...core.guards?.quarantine ?? []]);
  const slabs = new Map([...heap.regions].map((region) => [region.parent, region]));

  function describe(block: Block): SnapshotBlock {
    const tenant = recorder.tenants.get(block), free = shelved.has(block.list!);
    const state = free ? "inactive" : pending.has(block) ? "active_pending_free" : "active_allocated";
    return {
      address: block.address,
      size: block.bytes,
      requested_size: free ? 0 : tenant?.bytes ?? block.bytes - block.padding,
      state,
      frames: tenant?.frames.map((frame) => ({ ...frame })) ?? [],
      ...tenant?.label && { user_metadata: tenant.label },
    };
  }

  function segmentOf(run: Block[]): SnapshotSegment {
    const blocks = run.flatMap((block) => slabs.has(block) ? [...fromHere(slabs.get(block)!.first)] : block).map(
      describe,
    );
    const live = blocks.filter(({ state }) => state === "active_allocated");
    const sum = (some: SnapshotBlock[], key: "size" | "requested_size" = "size") =>
      some.reduce((n, b) => n + b[key], 0);
    return {
      device: ordinal,
      address: run[0].address,
      total_size: sum(blocks),
      allocated_size: sum(live),
      active_size: sum(blocks.filter(({ state }) => state !== "inactive")),
      requested_size: sum(live, "requested_size"),
      stream: 0,
      segment_type: run.every((block) => slabs.has(block)) ? "small" : "large",
      segment_pool_id: [0, 0],
      is_expandable: supply.vacant !== undefined,
      blocks,
    };
  }

  const runs: Block[][] = [];
  for (const region of [...heap.regions].filter(({ parent }) => parent === null).sort((a, b) => a.base - b.base)) {
    for (const block of fromHere(region.first)) {
      if (block.list === supply.vacant) continue;
      if (block.left === null || block.left.list === supply.vacant) runs.push([]);
      runs.at(-1)!.push(block);
    }
  }
  return {
    format_version: SNAPSHOT_VERSION,
    gpupool: { device_name: device.name, simulated: device.simulated, backend: core.settings.backend },
    segments: runs.map(segmentOf),
    device_traces: [...Array.from({ length: ordinal }, () => []), recorder.history?.events() ?? []],
  };
}
