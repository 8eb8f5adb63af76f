// Reads gpupool's and PyTorch's snapshots, which hold the final state and the events that led to it.
import { show } from "../check.ts";
import { Action, MAX_EVENTS, type RecordedEvent, type Recording, RecordingError } from "../insight/recording.ts";
import { SNAPSHOT_VERSION } from "../insight/snapshot.ts";
import { Spans } from "../insight/spans.ts";
import { RecordingBuilder } from "./builder.ts";

const MOST_FRAMES = 24;
const MOST_TEXT = 300;

const ACTIONS = new Map<unknown, RecordedEvent["action"]>([
  ["alloc", Action.allocate],
  ["free_requested", Action.free],
  ["free", Action.free],
  ["segment_alloc", Action.reserve],
  ["segment_map", Action.map],
  ["segment_free", Action.release],
  ["segment_unmap", Action.release],
  ["oom", Action.outOfMemory],
]);
const IGNORED = new Set<unknown>(["free_completed", "snapshot", "annotate"]);

function field(record: unknown, key: string): unknown {
  return record instanceof Map ? record.get(key) : (record as Record<string, unknown> | null | undefined)?.[key];
}

function list(record: unknown, key: string): unknown[] {
  const value = field(record, key) ?? [];
  if (Array.isArray(value)) return value;
  throw new RecordingError(`"${key}" is ${show(value)}, not a list`);
}

function whole(record: unknown, key: string, where: string, fallback?: number): number {
  const value = field(record, key) ?? fallback;
  if (Number.isSafeInteger(value) && (value as number) >= 0) return value as number;
  throw new RecordingError(`In ${where}, "${key}" is ${show(value)}, not a whole number`);
}

function text(value: unknown): string {
  return typeof value === "string" || typeof value === "number" ? String(value).slice(0, MOST_TEXT) : "";
}

class SnapshotReader {
  readonly builder = new RecordingBuilder("event");
  // A pickle shares objects by reference, so each is worked out once, and all visits are counted.
  readonly #frameTexts = new Map<unknown, string>();
  readonly #stacks = new Map<unknown, string[]>();
  #visits = 0;

  #visit(): void {
    if (++this.#visits > 4 * MAX_EVENTS) {
      throw new RecordingError("It repeats its lists too often to be a real snapshot");
    }
  }

  #frame(frame: unknown): string {
    let line = this.#frameTexts.get(frame);
    if (line !== undefined) return line;
    const file = text(field(frame, "filename")), name = text(field(frame, "name"));
    // Of PyTorch's dozens of C++ frames, only autograd's says who wanted the memory.
    const native = /^(\?\?)?$|\.(cpp|cc|c|h|cu|so)$/.test(file);
    line = native
      ? /autograd::\w+::\w+Backward\d*/.exec(name)?.[0] ?? ""
      : `${name} (${file}:${text(field(frame, "line"))})`;
    if (frame instanceof Map) this.#frameTexts.set(frame, line);
    return line;
  }

  #site(record: unknown, label: unknown, graphBytes = 0): number {
    const raw = list(list(record, "history")[0] ?? record, "frames");
    if (raw.length === 0 && label === undefined) return 0;
    let frames = this.#stacks.get(raw);
    if (frames === undefined) {
      frames = raw.slice(0, 500).map((frame) => this.#frame(frame)).filter(Boolean).slice(0, MOST_FRAMES);
      if (record instanceof Map) this.#stacks.set(raw, frames);
    }
    return this.builder.site({ label: text(label), frames, ...graphBytes > 0 && { graphBytes } });
  }

  #stream(record: unknown, where: string): number {
    return this.builder.stream(`0x${whole(record, "stream", where, 0).toString(16)}`);
  }

  /** Adds the events, and returns those that change the reserve. */
  events(trace: unknown[]): RecordedEvent[] {
    const changes: RecordedEvent[] = [], unknown = new Set<string>();
    const onlyCompletions = !trace.some((raw) => ACTIONS.get(field(raw, "action")) === Action.free);
    trace.forEach((raw, index) => {
      const name = field(raw, "action"), where = `event ${index + 1}`;
      const action = onlyCompletions && name === "free_completed" ? Action.free : ACTIONS.get(name);
      this.#visit();
      if (action === undefined) return IGNORED.has(name) || unknown.size >= 5 || unknown.add(show(name));
      const failed = action === Action.outOfMemory, time = field(raw, "time_us");
      const event = {
        action,
        address: !failed
          ? whole(raw, "addr", where)
          : field(raw, "device_free") === undefined
          ? NaN
          : whole(raw, "device_free", where),
        bytes: whole(raw, "size", where),
        stream: action === Action.allocate || action === Action.free ? this.#stream(raw, where) : 0,
        site: failed
          ? this.#site(raw, field(raw, "reason"), whole(raw, "graph_bytes", where, 0))
          : action === Action.allocate
          ? this.#site(raw, field(raw, "user_metadata"))
          : 0,
        time: typeof time === "number" ? time / 1e6 : NaN,
        position: index + 1,
      };
      // A free's stack is not the allocation's, but its label is.
      if (action === Action.free && !this.builder.hasSeen(event.address)) {
        event.site = this.#site({}, field(raw, "user_metadata"));
      }
      this.builder.add(event);
      if (action === Action.reserve || action === Action.map || action === Action.release) changes.push(event);
    });
    if (unknown.size > 0) this.builder.notes.push(`Events with unknown actions, left out: ${[...unknown].join(", ")}.`);
    return changes;
  }

  /** Works back from the final state to what was there before the first event. */
  beginning(segments: unknown[], changes: RecordedEvent[]): void {
    const spans = new Spans(), base = { stream: 0, site: 0, time: NaN, position: 0 };
    segments.forEach((segment, index) => {
      const where = `segment ${index + 1}`;
      let address = whole(segment, "address", where);
      spans.add(address, whole(segment, "total_size", where), field(segment, "is_expandable") === true);
      for (const block of list(segment, "blocks")) {
        const size = whole(block, "size", `a block of ${where}`);
        this.#visit();
        if (field(block, "state") === "active_allocated" && !this.builder.hasSeen(address)) {
          const bytes = whole(
            block,
            "requested_size",
            where,
            whole(list(block, "history")[0], "real_size", where, size),
          );
          const site = this.#site(block, field(block, "user_metadata"));
          this.builder.addExisting({
            ...base,
            action: Action.allocate,
            address,
            bytes,
            site,
            stream: this.#stream(segment, where),
          });
        }
        address += size;
      }
    });
    const paged = segments.some((segment) => field(segment, "is_expandable") === true) ||
      changes.some((e) => e.action === Action.map);
    for (const { action, address, bytes } of changes.reverse()) {
      if (action === Action.release) spans.add(address, bytes, paged);
      else spans.remove(address, bytes);
    }
    for (const [address, end] of spans.list) {
      this.builder.addExisting({ ...base, action: paged ? Action.map : Action.reserve, address, bytes: end - address });
    }
  }
}

function chooseGpu(
  segments: unknown[],
  traces: unknown[][],
  wanted: number | undefined,
): { gpu: number; all: number[] } {
  const weights = new Map<number, number>();
  const weigh = (gpu: number, weight: number) => weights.set(gpu, (weights.get(gpu) ?? 0) + weight);
  for (const segment of segments) weigh(whole(segment, "device", "a segment", 0), 1);
  traces.forEach((trace, gpu) => {
    if (trace.length > 0) {
      weigh(
        gpu,
        trace.slice(-10_000).some((e) => field(e, "action") === "oom") ? 1e12 : trace.length,
      );
    }
  });
  const all = [...weights.keys()].sort((a, b) => a - b);
  if (wanted !== undefined && !weights.has(wanted)) {
    throw new RecordingError(`It has no GPU ${wanted}, only [${all.slice(0, 64)}]`);
  }
  return { gpu: wanted ?? all.toSorted((a, b) => weights.get(b)! - weights.get(a)!)[0] ?? 0, all };
}

export function readSnapshot(data: unknown, wanted?: number): Recording {
  const root = Array.isArray(data) ? { segments: data } : data;
  if (field(root, "segments") === undefined) {
    throw new RecordingError('It is not a memory snapshot: it has no "segments"');
  }
  const version = whole(root, "format_version", "the snapshot", 0);
  if (version > SNAPSHOT_VERSION) throw new RecordingError(`It is in format ${version}, which needs a newer gpupool`);
  const segments = list(root, "segments"),
    traces = list(root, "device_traces").slice(0, 1024).map((trace) => list({ trace }, "trace"));
  const { gpu, all } = chooseGpu(segments, traces, wanted), reader = new SnapshotReader();
  if (all.length > 1) {
    reader.builder.notes.push(`This is GPU ${gpu} of [${all.slice(0, 64)}]; choose another with --gpu.`);
  }
  if (field(field(root, "gpupool"), "simulated") === true) {
    reader.builder.notes.push("It was recorded on a simulated device.");
  }
  reader.beginning(
    segments.filter((segment) => (field(segment, "device") ?? 0) === gpu),
    reader.events(traces[gpu] ?? []),
  );
  return reader.builder.finish();
}
