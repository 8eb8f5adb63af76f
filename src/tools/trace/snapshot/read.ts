// Reads gpupool's and PyTorch's snapshots.
import { show } from "../../../util/check.ts";
import {
  Action,
  type RecordedEvent,
  type RecordedFailure,
  type Recording,
  RecordingError,
} from "../../analysis/recording.ts";
import { SNAPSHOT_VERSION } from "../../../observe/snapshot_format.ts";
import { roundUp } from "../../../util/size.ts";
import { RecordingBuilder } from "../builder.ts";
import { chooseGpu, type GpuActivity } from "../choose_gpu.ts";
import { field, list, text, whole } from "../fields.ts";
import { ReverseReplay, type TakenBlock } from "./reverse_replay.ts";
import { Stacks } from "./stacks.ts";

const IGNORED = new Set<unknown>(["snapshot", "annotate"]);
/** Each allocator rounds a request up to this at least. Events do not say by how much. */
const ALIGNMENT = { gpupool: 256, pytorch: 512 };
const TURN_ON_HISTORY = {
  gpupool: "give the pool history: { stacks: true }",
  pytorch: "call torch.cuda.memory._record_memory_history() at the start",
};
const AT_START = { stream: 0, site: 0, time: NaN, position: 0 };

class SnapshotReader {
  readonly #builder: RecordingBuilder;
  readonly #reverseReplay: ReverseReplay;
  readonly #stacks: Stacks;
  readonly #alignment: number;

  constructor(builder: RecordingBuilder, reverseReplay: ReverseReplay, alignment: number) {
    this.#builder = builder;
    this.#reverseReplay = reverseReplay;
    this.#stacks = new Stacks(builder.sites);
    this.#alignment = alignment;
  }

  readStart(): void {
    const builder = this.#builder;
    const { reserve, graphMemory, paged, alwaysLive, heldAtStart } = this.#reverseReplay;
    for (const [address, end] of reserve.list) {
      const segment = { ...AT_START, address, bytes: end - address };
      builder.addExisting({ ...segment, action: paged ? Action.map : Action.reserve });
      if (graphMemory.covers(address)) builder.addExisting({ ...segment, action: Action.dedicate });
    }
    for (const { address, size, record: block, segment } of alwaysLive.values()) {
      const where = "a block";
      const bytes = whole(list(block, "history")[0], "real_size", where, size);
      const requested = whole(block, "requested_size", where, bytes);
      builder.addExisting({
        ...AT_START,
        action: Action.allocate,
        address,
        bytes: requested,
        rounding: Math.max(0, size - requested),
        site: this.#stacks.siteOf(block),
        stream: this.#stream(segment, "a segment"),
      });
    }
    for (const held of heldAtStart) {
      const site = held.segment === undefined ? this.#stacks.labelOf(held.record) : this.#stacks.siteOf(held.record);
      builder.addExisting(
        this.#hold(held, { ...AT_START, site, stream: this.#stream(held.segment ?? held.record, "a segment") }),
      );
    }
  }

  readEvents(trace: readonly unknown[]): void {
    const unknown = new Set<string>();
    trace.forEach((raw, index) => {
      const action = this.#reverseReplay.actionAt(index);
      const name = field(raw, "action");
      if (action !== undefined) this.#readEvent(raw, index, action);
      else if (!IGNORED.has(name) && unknown.size < 5) unknown.add(show(name));
    });
    if (unknown.size > 0) {
      this.#builder.notes.push(`Events with unknown actions, left out: ${[...unknown].join(", ")}.`);
    }
  }

  #readEvent(raw: unknown, index: number, action: RecordedEvent["action"]): void {
    const builder = this.#builder;
    const { blockSizes, holds, reuses, dedications } = this.#reverseReplay;
    if (action === Action.reuse && !reuses.has(index)) return;
    const where = `event ${index + 1}`;
    const microseconds = field(raw, "time_us");
    const event: RecordedEvent = {
      action,
      address: action === Action.outOfMemory ? NaN : whole(raw, "addr", where),
      bytes: whole(raw, "size", where),
      rounding: 0,
      stream: action === Action.allocate || action === Action.free ? this.#stream(raw, where) : 0,
      site: action === Action.allocate || action === Action.outOfMemory ? this.#stacks.siteOf(raw) : 0,
      time: typeof microseconds === "number" ? microseconds / 1e6 : NaN,
      position: index + 1,
    };
    if (action === Action.allocate || action === Action.free) {
      event.rounding = Math.max(0, (blockSizes.get(index) ?? roundUp(event.bytes, this.#alignment)) - event.bytes);
    }
    if (action === Action.free) event.site = builder.siteAt(event.address) ?? this.#stacks.labelOf(raw);
    builder.add(event, action === Action.outOfMemory ? failureOf(raw, where) : undefined);
    if (dedications.has(index)) builder.add({ ...event, action: Action.dedicate });
    for (const held of holds.get(index) ?? []) builder.add(this.#hold(held, event));
  }

  #hold(
    { address, size, record }: TakenBlock,
    free: Omit<RecordedEvent, "action" | "address" | "bytes">,
  ): RecordedEvent {
    const action = field(record, "held_by_graph") === true ? Action.holdForGraph : Action.holdForStream;
    return { ...free, action, address, bytes: roundUp(size, this.#alignment), rounding: 0 };
  }

  #stream(record: unknown, where: string): number {
    return this.#builder.stream(`0x${whole(record, "stream", where, 0).toString(16)}`);
  }
}

function failureOf(event: unknown, where: string): RecordedFailure {
  return {
    availableBytes: field(event, "device_free") === undefined ? undefined : whole(event, "device_free", where),
    reason: text(field(event, "reason")) || undefined,
    budget: field(event, "budget") === undefined ? undefined : text(field(event, "budget")),
    graphBytes: whole(event, "graph_bytes", where, 0),
  };
}

function activityOf(segments: readonly unknown[], traces: readonly unknown[][]): Map<number, GpuActivity> {
  const gpus = new Map<number, GpuActivity>();
  for (const segment of segments) {
    const gpu = whole(segment, "device", "a segment", 0);
    gpus.set(gpu, { events: (gpus.get(gpu)?.events ?? 0) + 1, failed: false });
  }
  traces.forEach((trace, gpu) => {
    // A pickle can share one long list among all its GPUs, so only the end of each is searched.
    const failed = trace.slice(-10_000).some((event) => field(event, "action") === "oom");
    if (trace.length > 0) gpus.set(gpu, { events: (gpus.get(gpu)?.events ?? 0) + trace.length, failed });
  });
  return gpus;
}

export function readSnapshot(data: unknown, wanted?: number): Recording {
  const root = Array.isArray(data) ? { segments: data } : data;
  if (field(root, "segments") === undefined) {
    throw new RecordingError('It is not a memory snapshot: it has no "segments"');
  }
  const version = whole(root, "format_version", "the snapshot", 0);
  if (version > SNAPSHOT_VERSION) throw new RecordingError(`It is in format ${version}, which needs a newer gpupool`);
  const segments = list(root, "segments");
  const traces = list(root, "device_traces").slice(0, 1024).map((trace) => list({ trace }, "trace"));
  const origin = field(root, "gpupool") === undefined ? "pytorch" : "gpupool";
  const builder = new RecordingBuilder(origin);
  const gpu = chooseGpu(activityOf(segments, traces), wanted, builder.notes);
  const trace = traces[gpu] ?? [];
  if (field(field(root, "gpupool"), "simulated") === true) builder.notes.push("It was recorded on a simulated device.");

  const reverseReplay = new ReverseReplay(segments.filter((segment) => (field(segment, "device") ?? 0) === gpu), trace);
  const reader = new SnapshotReader(builder, reverseReplay, ALIGNMENT[origin]);
  // On any backend, gpupool's resizable buffers and graph memory are pages.
  builder.expandable = origin === "gpupool"
    ? field(field(root, "gpupool"), "backend") === "expandable"
    : reverseReplay.paged;
  reader.readStart();
  reader.readEvents(trace);
  if (builder.events === 0) builder.notes.push(`It has no history. To record one, ${TURN_ON_HISTORY[origin]}.`);
  return builder.finish();
}
