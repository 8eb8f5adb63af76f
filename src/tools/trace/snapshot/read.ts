// Reads gpupool's and PyTorch's snapshots.
import { show } from "../../../util/check.ts";
import { Action, type RecordedEvent, type Recording, RecordingError } from "../../analysis/recording.ts";
import { SNAPSHOT_VERSION } from "../../../observe/snapshot_format.ts";
import { formatSize, roundUp } from "../../../util/size.ts";
import { RecordingBuilder } from "../builder.ts";
import { chooseGpu, type GpuActivity } from "../choose_gpu.ts";
import { field, list, text, whole } from "../fields.ts";
import { ReverseReplay, type TakenBlock } from "./reverse_replay.ts";
import { Stacks } from "./stacks.ts";

const IGNORED = new Set<unknown>(["snapshot", "annotate"]);
/** The least that each allocator rounds a request up to. It stands in for a block's size, which events lack. */
const ALIGNMENT = { gpupool: 256, pytorch: 512 };
const TURN_ON_HISTORY = {
  gpupool: "give the pool history: { stacks: true }",
  pytorch: "call torch.cuda.memory._record_memory_history() at the start",
};

function streamOf(builder: RecordingBuilder, record: unknown, where: string): number {
  return builder.stream(`0x${whole(record, "stream", where, 0).toString(16)}`);
}

/** The event that begins a hold on a freed block. */
function holdOf({ address, size, record }: TakenBlock, alignment: number) {
  const action = field(record, "held_by_graph") === true ? Action.holdForGraph : Action.holdForStream;
  return { action, address, bytes: roundUp(size, alignment), rounding: 0 };
}

function addStart(builder: RecordingBuilder, replay: ReverseReplay, stacks: Stacks, alignment: number): void {
  for (const { start: address, end } of replay.reserve.list) {
    const segment = { address, bytes: end - address, stream: 0, site: 0 };
    builder.addExisting({ ...segment, action: replay.paged ? Action.map : Action.reserve });
    if (replay.graphMemory.covers(address)) builder.addExisting({ ...segment, action: Action.dedicate });
  }
  for (const { address, size, record, segment } of replay.alwaysLive.values()) {
    const realSize = whole(list(record, "history")[0], "real_size", "a block", size);
    const bytes = whole(record, "requested_size", "a block", realSize);
    const site = stacks.siteOf(record);
    const stream = streamOf(builder, segment, "a segment");
    builder.addExisting({ action: Action.allocate, address, bytes, rounding: Math.max(0, size - bytes), site, stream });
  }
  for (const held of replay.heldAtStart) {
    const site = held.segment === undefined ? stacks.labelOf(held.record) : stacks.siteOf(held.record);
    const stream = streamOf(builder, held.segment ?? held.record, "a segment");
    builder.addExisting({ ...holdOf(held, alignment), site, stream });
  }
}

function addEvents(builder: RecordingBuilder, replay: ReverseReplay, stacks: Stacks, alignment: number): void {
  const unknown = new Set<string>();
  replay.trace.forEach((raw, index) => {
    const action = replay.actionAt(index);
    const name = field(raw, "action");
    if (action === undefined && !IGNORED.has(name) && unknown.size < 5) unknown.add(show(name));
    if (action === undefined || (action === Action.reuse && !replay.reuses.has(index))) return;
    const where = `event ${index + 1}`;
    const microseconds = field(raw, "time_us");
    const failed = action === Action.outOfMemory;
    const event: RecordedEvent = {
      action,
      address: failed ? NaN : whole(raw, "addr", where),
      bytes: whole(raw, "size", where),
      rounding: 0,
      stream: 0,
      site: failed || action === Action.allocate ? stacks.siteOf(raw) : 0,
      time: typeof microseconds === "number" ? microseconds / 1e6 : NaN,
      position: index + 1,
    };
    if (action === Action.allocate || action === Action.free) {
      event.stream = streamOf(builder, raw, where);
      event.rounding = Math.max(0, (replay.blockSizes.get(index) ?? roundUp(event.bytes, alignment)) - event.bytes);
    }
    if (action === Action.free) event.site = builder.siteAt(event.address) ?? stacks.labelOf(raw);
    builder.add(event, failed ? failureOf(raw, where) : undefined);
    if (replay.dedications.has(index)) builder.add({ ...event, action: Action.dedicate });
    for (const held of replay.holds.get(index) ?? []) builder.add({ ...event, ...holdOf(held, alignment) });
  });
  if (unknown.size > 0) builder.notes.push(`Events with unknown actions, left out: ${[...unknown].join(", ")}.`);
}

function failureOf(event: unknown, where: string): Recording["failures"][number] {
  return {
    availableBytes: field(event, "device_free") === undefined ? undefined : whole(event, "device_free", where),
    reason: text(field(event, "reason")) || undefined,
    budget: field(event, "budget") === undefined ? undefined : text(field(event, "budget")),
    graphBytes: whole(event, "graph_bytes", where, 0),
  };
}

function activityOf(segments: ReadonlyMap<number, unknown[]>, traces: readonly unknown[][]): GpuActivity[] {
  return [...new Set([...segments.keys(), ...traces.keys()])].map((gpu) => {
    const trace = traces[gpu] ?? [];
    // A pickle can share one long list among all its GPUs, so only the end of each is searched.
    const failed = trace.slice(-10_000).some((event) => field(event, "action") === "oom");
    return { gpu, events: (segments.get(gpu)?.length ?? 0) + trace.length, failed };
  }).filter(({ events }) => events > 0);
}

/** The chart and the map are of the GPU, so what was on the host is told in words. */
function describeSpilled(buffers: readonly unknown[]): string[] {
  const bytesOf = (some: readonly unknown[]) =>
    some.reduce((sum: number, buffer) => sum + whole(buffer, "spilled_size", "a spilled buffer"), 0);
  if (buffers.length === 0) return [];
  const largest = [...Map.groupBy(buffers, (buffer) => text(field(buffer, "user_metadata")))]
    .filter(([label]) => label !== "").map(([label, some]) => ({ label, bytes: bytesOf(some) }))
    .sort((a, b) => b.bytes - a.bytes).slice(0, 3).map(({ label, bytes }) => `${formatSize(bytes)} of ${show(label)}`);
  const including = largest.length === 0 ? "" : `, including ${largest.join(", ")}`;
  return [
    `When it was taken, ${formatSize(bytesOf(buffers))} more was spilled to the host${including}. ` +
    "A spillable buffer is shown as the pages that it has on the GPU.",
  ];
}

export function readSnapshot(data: unknown, wanted?: number): Recording {
  const root = Array.isArray(data) ? { segments: data } : data;
  if (field(root, "segments") === undefined) {
    throw new RecordingError('It is not a memory snapshot: it has no "segments"');
  }
  const version = whole(root, "format_version", "the snapshot", 0);
  if (version > SNAPSHOT_VERSION) throw new RecordingError(`It is in format ${version}, which needs a newer gpupool`);
  const segments = Map.groupBy(list(root, "segments"), (segment) => whole(segment, "device", "a segment", 0));
  const traces = list(root, "device_traces").slice(0, 1024).map((trace) => list({ trace }, "trace"));
  const pool = field(root, "gpupool");
  const origin = pool === undefined ? "pytorch" : "gpupool";
  const builder = new RecordingBuilder(origin);
  const gpu = chooseGpu(activityOf(segments, traces), wanted, builder.notes);
  if (field(pool, "simulated") === true) builder.notes.push("It was recorded on a simulated device.");
  builder.notes.push(...describeSpilled(list(pool, "spilled")));

  const replay = new ReverseReplay(segments.get(gpu) ?? [], traces[gpu] ?? []);
  const stacks = new Stacks(builder.sites);
  // On any backend, gpupool's resizable buffers and graph memory are pages.
  builder.expandable = origin === "gpupool" ? field(pool, "backend") === "expandable" : replay.paged;
  addStart(builder, replay, stacks, ALIGNMENT[origin]);
  addEvents(builder, replay, stacks, ALIGNMENT[origin]);
  if (builder.events === 0) builder.notes.push(`It has no history. To record one, ${TURN_ON_HISTORY[origin]}.`);
  return builder.finish();
}
