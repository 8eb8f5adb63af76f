// Reads the Chrome trace that PyTorch's profiler writes.
import { show } from "../../util/check.ts";
import { Action, type RecordedEvent, type Recording, RecordingError } from "../analysis/recording.ts";
import { formatSize } from "../../util/size.ts";
import { RecordingBuilder } from "./builder.ts";
import { chooseGpu, type GpuActivity } from "./choose_gpu.ts";
import { ProfilerStacks } from "./profiler_stacks.ts";
import { RECORD_A_TRACE } from "./related_files.ts";
import { field, list, whole } from "./fields.ts";

/** PyTorch's `DeviceType`. */
const CPU = 0;
const CUDA = 1;
/** Stands for all that was live beforehand and is never freed. Other made-up addresses count down from it. */
const REMAINDER_ADDRESS = -1;

interface MemoryEvent {
  readonly raw: unknown;
  readonly position: number;
  readonly gpu: number;
  readonly microseconds: number;
  readonly action: RecordedEvent["action"];
  readonly bytes: number;
  /** Traces of 2021 have none of these three. The totals are those after the event. */
  readonly address: number | undefined;
  readonly totalAllocated: number | undefined;
  readonly totalReserved: number | undefined;
}

type AddressedEvent = MemoryEvent & { readonly address: number };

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
  return {
    raw,
    position,
    gpu: whole(args, "Device Id", where, 0),
    microseconds,
    action: field(raw, "name") === "[OutOfMemory]" ? Action.outOfMemory : frees ? Action.free : Action.allocate,
    bytes: frees ? -(change as number) : whole(args, "Bytes", where),
    address: optional("Addr"),
    totalAllocated: optional("Total Allocated"),
    totalReserved: optional("Total Reserved"),
  };
}

/** Those of every GPU, in the file's order. */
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

function activityOf(events: readonly MemoryEvent[]): Map<number, GpuActivity> {
  const gpus = new Map<number, GpuActivity>();
  for (const [gpu, own] of Map.groupBy(events, (event) => event.gpu)) {
    gpus.set(gpu, { events: own.length, failed: own.some(({ action }) => action === Action.outOfMemory) });
  }
  return gpus;
}

/** Makes up the addresses that are missing. A free is then taken to be of the latest live buffer of its size. */
function withAddresses(events: readonly MemoryEvent[]): AddressedEvent[] {
  const liveBySize = new Map<number, number[]>();
  let lastMadeUp = REMAINDER_ADDRESS;
  return events.map((event) => {
    if (event.action === Action.outOfMemory) return { ...event, address: NaN };
    if (event.address !== undefined) return event as AddressedEvent;
    const live = liveBySize.get(event.bytes) ?? [];
    liveBySize.set(event.bytes, live);
    if (event.action === Action.free) return { ...event, address: live.pop() ?? --lastMadeUp };
    live.push(--lastMadeUp);
    return { ...event, address: lastMadeUp };
  });
}

function changeOf({ action, bytes }: MemoryEvent): number {
  return action === Action.allocate ? bytes : action === Action.free ? -bytes : 0;
}

/** What was live beforehand, less the buffers that the trace frees, which the builder counts by itself. */
function remainderOf(events: readonly AddressedEvent[]): number {
  const [first] = events;
  const seen = new Set<number>();
  if (first.totalAllocated === undefined) return 0;
  let bytes = first.totalAllocated - changeOf(first);
  for (const event of events) {
    if (event.action === Action.free && !seen.has(event.address)) bytes -= event.bytes;
    seen.add(event.address);
  }
  return Math.max(0, bytes);
}

/** The profiler hears only of the threads that it follows, but PyTorch's totals count them all. */
function noteGaps(events: readonly MemoryEvent[], notes: string[]): void {
  const [first] = events;
  if (first.totalAllocated === undefined) return;
  let sum = first.totalAllocated - changeOf(first);
  let peakOfSum = sum;
  let peakOfTotals = sum;
  for (const event of events) {
    peakOfSum = Math.max(peakOfSum, sum += changeOf(event));
    peakOfTotals = Math.max(peakOfTotals, event.totalAllocated ?? 0);
  }
  if (peakOfSum === peakOfTotals) return;
  notes.push(
    `Its events do not add up to PyTorch's own total, which peaked at ${formatSize(peakOfTotals)}. ` +
      "The profiler may have missed some threads.",
  );
}

function addEvents(builder: RecordingBuilder, events: readonly AddressedEvent[], stacks: ProfilerStacks): void {
  // A trace does not say which stream a buffer was for.
  const stream = builder.stream("0x0");
  const atStart = { stream, site: 0, time: NaN, position: 0 };
  const remainder = remainderOf(events);
  if (remainder > 0) {
    builder.addExisting({ ...atStart, action: Action.allocate, address: REMAINDER_ADDRESS, bytes: remainder });
  }
  // The reserve before the first event is not given, and is taken to be that after it.
  let reserved = events[0].totalReserved;
  if (reserved !== undefined) {
    builder.addExisting({ ...atStart, action: Action.reserveTotal, address: NaN, bytes: reserved });
  }
  for (const { raw, action, address, bytes, microseconds, position, totalReserved } of events) {
    const time = microseconds / 1e6;
    if (totalReserved !== undefined && totalReserved !== reserved) {
      reserved = totalReserved;
      builder.add({ action: Action.reserveTotal, address: NaN, bytes: reserved, stream, site: 0, time, position });
    }
    // Who frees a buffer says nothing of who made it.
    const site = action === Action.free ? 0 : stacks.siteOf(raw, microseconds);
    builder.add({ action, address, bytes, stream, site, time, position });
  }
}

/** `data` is an object with `traceEvents`, or the bare list. */
export function readProfilerTrace(data: unknown, wanted?: number): Recording {
  const trace = Array.isArray(data) ? data : list(data, "traceEvents");
  const builder = new RecordingBuilder("profiler");
  const all = readMemoryEvents(trace);
  const gpu = chooseGpu(activityOf(all), wanted, builder.notes);
  // The file goes thread by thread. The sort is stable, so events of one instant keep their order.
  const events = all.filter((event) => event.gpu === gpu).sort((a, b) => a.microseconds - b.microseconds);
  if (events.some(({ action, address }) => action !== Action.outOfMemory && address === undefined)) {
    builder.notes.push("It gives no addresses, so frees are matched with allocations by size.");
  }
  noteGaps(events, builder.notes);
  addEvents(builder, withAddresses(events), new ProfilerStacks(trace, builder.sites));
  return builder.finish();
}
