// Reads the Chrome trace that PyTorch's profiler writes.
import { show } from "../../util/check.ts";
import {
  Action,
  type RecordedEvent,
  type Recording,
  RecordingError,
  REMAINDER_ADDRESS,
  UNKNOWN_STREAM,
} from "../analysis/recording.ts";
import { formatSize } from "../../util/size.ts";
import { RecordingBuilder } from "./builder.ts";
import { chooseGpu } from "./choose_gpu.ts";
import { ProfilerStacks } from "./profiler_stacks.ts";
import { RECORD_A_TRACE } from "./related_files.ts";
import { field, list, whole } from "./fields.ts";

/** PyTorch's `DeviceType`. */
const CPU = 0;
const CUDA = 1;

interface MemoryEvent {
  readonly raw: unknown;
  readonly position: number;
  readonly gpu: number;
  readonly microseconds: number;
  readonly action: RecordedEvent["action"];
  readonly bytes: number;
  /** Traces of 2021 have no address, which is then NaN, and no totals. The totals are those after the event. */
  address: number;
  readonly totalAllocated: number | undefined;
  readonly totalReserved: number | undefined;
}

export function isProfilerTrace(data: unknown): boolean {
  if (!Array.isArray(data)) return field(data, "traceEvents") !== undefined;
  return data.some((event) => field(event, "ph") !== undefined || field(event, "name") === "[memory]");
}

function readMemoryEvent(raw: unknown, position: number): MemoryEvent {
  const where = `event ${position}`;
  const args = field(raw, "args");
  const microseconds = field(raw, "ts");
  if (typeof microseconds !== "number" || !Number.isFinite(microseconds)) {
    throw new RecordingError(`In ${where}, "ts" is ${show(microseconds)}, not a time`);
  }
  const optional = (key: string) => field(args, key) === undefined ? undefined : whole(args, key, where);
  const change = field(args, "Bytes");
  const frees = Number.isSafeInteger(change) && (change as number) < 0;
  const failed = field(raw, "name") === "[OutOfMemory]";
  return {
    raw,
    position,
    gpu: whole(args, "Device Id", where, 0),
    microseconds,
    action: failed ? Action.outOfMemory : frees ? Action.free : Action.allocate,
    bytes: frees ? -(change as number) : whole(args, "Bytes", where),
    address: failed ? NaN : optional("Addr") ?? NaN,
    totalAllocated: optional("Total Allocated"),
    totalReserved: optional("Total Reserved"),
  };
}

/** The memory events of every GPU, in the file's order. */
function readMemoryEvents(trace: readonly unknown[]): MemoryEvent[] {
  const events: MemoryEvent[] = [];
  const otherDevices = new Set<number>();
  trace.forEach((raw, index) => {
    const name = field(raw, "name");
    if (name !== "[memory]" && name !== "[OutOfMemory]") return;
    const device = whole(field(raw, "args"), "Device Type", `event ${index + 1}`);
    if (device === CUDA) events.push(readMemoryEvent(raw, index + 1));
    else otherDevices.add(device);
  });
  if (events.length > 0) return events;
  if (otherDevices.size === 0) {
    throw new RecordingError(`It is a profiler trace with no memory events. ${RECORD_A_TRACE}`);
  }
  const whose = otherDevices.size === 1 && otherDevices.has(CPU) ? "all the CPU's" : "none of them a CUDA device's";
  throw new RecordingError(
    `It is a profiler trace whose memory events are ${whose}. ${RECORD_A_TRACE}, while the program allocates on a GPU`,
  );
}

/** Makes up the addresses that are missing. A free is then taken to be of the latest live buffer of its size. */
function fillAddresses(events: readonly MemoryEvent[], notes: string[]): void {
  const lacking = events.filter(({ action, address }) => action !== Action.outOfMemory && Number.isNaN(address));
  if (lacking.length > 0) notes.push("It gives no addresses, so frees are matched with allocations by size.");
  let lastMadeUp = REMAINDER_ADDRESS;
  for (const ofOneSize of Map.groupBy(lacking, ({ bytes }) => bytes).values()) {
    const live: number[] = [];
    for (const event of ofOneSize) {
      if (event.action === Action.free) event.address = live.pop() ?? --lastMadeUp;
      else live.push(event.address = --lastMadeUp);
    }
  }
}

function changeOf({ action, bytes }: MemoryEvent): number {
  return action === Action.allocate ? bytes : action === Action.free ? -bytes : 0;
}

/**
 * Returns the bytes that were live beforehand and are never freed, going by PyTorch's totals. Those count every thread,
 * while the profiler may miss some, so a mismatch gets a note.
 */
function reconcileTotals(events: readonly MemoryEvent[], notes: string[]): number {
  const [first] = events;
  if (first.totalAllocated === undefined) return 0;
  const seen = new Set<number>();
  let sum = first.totalAllocated - changeOf(first);
  let remainder = sum;
  let peakOfSum = sum;
  let peakOfTotals = sum;
  for (const event of events) {
    // The builder counts an earlier buffer by itself, once it is freed.
    if (event.action === Action.free && !seen.has(event.address)) remainder -= event.bytes;
    seen.add(event.address);
    peakOfSum = Math.max(peakOfSum, sum += changeOf(event));
    peakOfTotals = Math.max(peakOfTotals, event.totalAllocated ?? 0);
  }
  if (peakOfSum !== peakOfTotals) {
    const mismatch = `Its events do not add up to PyTorch's own total, which peaked at ${formatSize(peakOfTotals)}.`;
    notes.push(`${mismatch} The profiler may have missed some threads.`);
  }
  return remainder;
}

function addEvents(builder: RecordingBuilder, events: readonly MemoryEvent[], stacks: ProfilerStacks): void {
  // A trace does not say which stream a buffer was for.
  const stream = builder.stream(UNKNOWN_STREAM);
  const remainder = reconcileTotals(events, builder.notes);
  if (remainder > 0) {
    builder.addExisting({ action: Action.allocate, address: REMAINDER_ADDRESS, bytes: remainder, stream, site: 0 });
  }
  // The reserve before the first event is not given, and is taken to be that after it.
  let reserved = events[0].totalReserved;
  if (reserved !== undefined) {
    builder.addExisting({ action: Action.reserveTotal, address: NaN, bytes: reserved, stream, site: 0 });
  }
  for (const { raw, action, address, bytes, microseconds, position, totalReserved } of events) {
    const time = microseconds / 1e6;
    if (totalReserved !== undefined && totalReserved !== reserved) {
      reserved = totalReserved;
      builder.add({ action: Action.reserveTotal, address: NaN, bytes: reserved, stream, site: 0, time, position });
    }
    // A free's stack is not the buffer's call site.
    const site = action === Action.free ? 0 : stacks.siteOf(raw, microseconds);
    builder.add({ action, address, bytes, stream, site, time, position });
  }
}

/** `data` is an object with `traceEvents`, or the bare list. */
export function readProfilerTrace(data: unknown, wanted?: number): Recording {
  const trace = Array.isArray(data) ? data : list(data, "traceEvents");
  const builder = new RecordingBuilder("profiler");
  const byGpu = Map.groupBy(readMemoryEvents(trace), (event) => event.gpu);
  const activity = [...byGpu].map(([gpu, own]) => {
    return { gpu, events: own.length, failed: own.some(({ action }) => action === Action.outOfMemory) };
  });
  const events = byGpu.get(chooseGpu(activity, wanted, builder.notes))!;
  // The file goes thread by thread. The sort is stable, so events of one instant keep their order.
  events.sort((a, b) => a.microseconds - b.microseconds);
  fillAddresses(events, builder.notes);
  addEvents(builder, events, new ProfilerStacks(trace, builder.sites));
  return builder.finish();
}
