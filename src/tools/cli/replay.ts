import { defaultBackend, DEVICE_BACKENDS } from "../../resources/backends.ts";
import { analyze } from "../analysis/analysis.ts";
import { counted, formatCount, formatTable } from "../../util/table.ts";
import { confFromEnvironment } from "../../pool/conf.ts";
import { MemoryPool } from "../../pool/pool.ts";
import { formatSize, KiB, MiB, parseSize } from "../../util/size.ts";
import { formatTime } from "../../util/timing.ts";
import { leastLimit, limitUnit, measure, type Measurement } from "../trace/measure.ts";
import { Action, type Recording } from "../analysis/recording.ts";
import { Replay } from "../trace/replay.ts";
import { chooseDevice, type ChosenDevice, describeDevice, DEVICE_CHOICES } from "./choose_device.ts";
import { type Command, Failure, Flags } from "./flags.ts";
import { FILE_HELP, openRecording } from "./open_recording.ts";
import { linesOf, print } from "./output.ts";

const HELP = `Usage: replay FILE [FLAGS]

Runs a recording's allocations and frees through a pool: once cold, then again until warm. No kernels run. If it runs
out of memory, this says at which operation and why, and exits with 1.

${FILE_HELP}

  --backend NAME    ${DEVICE_BACKENDS.join(", ")} (default mempool)
  --limit SIZE      the pool's limit, such as 8GiB or 80%
  --device DEVICE   auto (default), cuda or simulated
  --memory SIZE     the simulated device's capacity (default 1TiB)
  --gpu N           which GPU of a snapshot or a trace that has several
  --fit             also search, to within 0.1%, for the least limit under which every pass completes
  --json            print one JSON object`;

interface Result extends Measurement {
  readonly file: string;
  readonly chosen: ChosenDevice;
  readonly backend: string;
  readonly recording: Recording;
  readonly replay: Replay;
  /** null if the log does not fit the device at all. */
  readonly fit?: number | null;
  /** The same with the requests that failed in the recording, if any did. */
  readonly fitWithFailed?: number | null;
}

async function run(args: string[]): Promise<void> {
  const flags = new Flags(args, {
    values: ["backend", "limit", "device", "memory", "gpu"],
    switches: ["fit", "json"],
    positionals: ["FILE"],
  });
  const [file] = flags.positionals;
  const named = flags.choice("backend", DEVICE_BACKENDS) ?? confFromEnvironment().backend;
  const chosen = chooseDevice(flags.choice("device", DEVICE_CHOICES), {
    memory: flags.get("memory", parseSize) ?? "1TiB",
  });
  using device = chosen.device;
  const backend = named ?? defaultBackend(device.context);
  const limit = flags.get("limit", (what, text) => parseSize(what, text, device.memoryInfo().total));
  const recording = await openRecording(file, flags.integer("gpu", 0, 1023));
  using replay = new Replay(device, recording);
  if (replay.operations === 0) throw new Failure([`${file} holds no allocations.`, ...recording.notes].join(" "));
  using pool = new MemoryPool(device, { backend, limit });
  const measurement = measure(device, pool, replay);
  pool.close();
  const fit = flags.on("fit") ? leastLimit(device, { backend }, replay) ?? null : undefined;
  const failed = flags.on("fit") && recording.failures.length > 0;
  using whole = failed ? new Replay(device, recording, failedEvents(recording)) : undefined;
  const fitWithFailed = whole && (leastLimit(device, { backend }, whole) ?? null);
  const result = { ...measurement, file, chosen, backend, recording, replay, fit, fitWithFailed };
  print(flags.on("json") ? [toJson(result)] : toLines(result));
  if (result.shortfall !== undefined) throw new Failure(...describeShortfall(result));
}

function failedEvents({ action }: Recording): Set<number> {
  return new Set(action.keys().filter((event) => action[event] === Action.outOfMemory));
}

function notesOf(recording: Recording): readonly string[] {
  const failure = recording.failures.length > 0 ? analyze(recording).failure : undefined;
  if (failure === undefined) return recording.notes;
  return [...recording.notes, `${failure.text} The failed request is left out of the passes.`];
}

function positionName({ origin }: Recording): string {
  return origin === "log" ? "line" : "event";
}

function describeShortfall({ shortfall, replay, recording }: Result): string[] {
  const { operation, position, pass, error } = shortfall!;
  const where = position === 0 ? "live before the recording began" : `${positionName(recording)} ${position}`;
  const again = pass > 1 ? `, in pass ${pass} over the same pool` : "";
  return [`Stopped at operation ${operation} of ${replay.operations} (${where})${again}.`, ...linesOf(error.message)];
}

/** Prints a limit exactly, in a form that --limit reads. */
function formatLimit(bytes: number): string {
  const unit = limitUnit(bytes);
  return `${bytes / unit} ${unit === MiB ? "MiB" : unit === KiB ? "KiB" : "B"}`;
}

function toLines(result: Result): string[] {
  const { file, chosen, backend, recording, replay, cold, firstPassMs, warm, fit, fitWithFailed } = result;
  const overLive = (bytes: number, live = cold.peakRequestedBytes) => live ? `${(bytes / live).toFixed(3)} × live` : "";
  const held = cold.driver?.peakReservedBytes;
  const rows = [
    ["Peak live", formatSize(cold.peakRequestedBytes)],
    ["Peak reserved by the pool", formatSize(cold.peakReservedBytes), overLive(cold.peakReservedBytes)],
    held !== undefined && ["Peak held by the driver", formatSize(held), overLive(held)],
    ["First pass", formatTime(firstPassMs)],
    warm && ["Warm, per operation", formatTime(warm.nsPerOp / 1e6)],
    warm && ["Warm backend calls, per pass", formatCount(Math.round(warm.backendCallsPerPass))],
    fit === null && ["Least limit", "none fits"],
    typeof fit === "number" &&
    ["Least limit", formatLimit(fit), overLive(fit, replay.peakRequestedBytes || 1)],
    fitWithFailed !== undefined &&
    ["Least limit with the failed request", fitWithFailed === null ? "none fits" : formatLimit(fitWithFailed)],
  ].filter((row) => Array.isArray(row));
  const streams = counted(recording.streams.length, "stream");
  const title = `${file}: ${formatCount(replay.operations)} operations on ${streams}, backend ${backend}`;
  return [...linesOf(describeDevice(chosen)), title, ...notesOf(recording), "", ...linesOf(formatTable(rows))];
}

function toJson(result: Result): string {
  const { chosen, backend, recording, replay, cold, firstPassMs, warm, shortfall, fit, fitWithFailed } = result;
  return JSON.stringify({
    device: chosen.kind,
    deviceName: chosen.device.name,
    backend,
    operations: replay.operations,
    streams: recording.streams.length,
    completed: shortfall === undefined,
    peakRequestedBytes: cold.peakRequestedBytes,
    peakReservedBytes: cold.peakReservedBytes,
    driverPeakReservedBytes: cold.driver?.peakReservedBytes,
    firstPassMs,
    warmNsPerOp: warm?.nsPerOp,
    warmBackendCallsPerPass: warm?.backendCallsPerPass,
    leastLimitBytes: fit,
    leastLimitWithFailedBytes: fitWithFailed,
    outOfMemory: shortfall && {
      operation: shortfall.operation,
      [positionName(recording)]: shortfall.position,
      pass: shortfall.pass,
      reason: "reason" in shortfall.error ? shortfall.error.reason : "buffer-size",
      requestedBytes: shortfall.requestedBytes,
      message: shortfall.error.message,
    },
    notes: notesOf(recording),
  });
}

export const replay: Command = { summary: "run a recording of allocations through a pool", help: HELP, run };
