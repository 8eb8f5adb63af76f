// Says in words why a request failed, and what would help.
import { formatSize, GiB, MiB, roundUp, USUAL_PAGE_BYTES } from "../../util/size.ts";
import type { Refusal } from "../growth/reserve.ts";
import type { Settings } from "../options.ts";
import { OutOfMemoryError } from "../out_of_memory.ts";

export interface Figures extends Omit<OutOfMemoryError, keyof Error | "reason"> {
  /** The request, rounded as the pool would. */
  roundedBytes: number;
  deviceTotalBytes: number;
  /** What the GPU has lost to this pool, the driver's own slack included. */
  footprintBytes: number;
  refusal: Refusal | undefined;
  settings: Settings;
  /** For a backend that works in pages, their least size. */
  pageBytes: number | undefined;
  simulated: boolean;
  /** Whether a capture kept the backend from releasing memory. */
  capturing: boolean;
  /** What resizable buffers leave unused of their last pages. */
  slackBytes: number;
  /** The part of `pendingBytes` that is in a `graphMemory()`. */
  graphMemoryBytes: number;
  /** Whether the request needs pages of its own, and cannot use the cache's blocks. */
  inArena: boolean;
  /** Whether the request is to wake the pool. */
  asleep: boolean;
}

/** A reason, and the words that follow "The cause is". */
type Cause = [OutOfMemoryError["reason"], string];

/** Real CUDA grows a pool in steps, and refuses the last few free MiB. */
const DRIVER_SLACK = 64 * MiB;
/** CUDA's context takes up to this much, which is no sign of another process. */
const CONTEXT_BYTES = GiB;

const USE_LESS = "Free buffers sooner, or use smaller batches, gradient accumulation, a 16-bit type or checkpointing.";
const FREE_PINNED = "Free pinned buffers sooner.";
const CLOSE_GRAPHS =
  "Close the graphs and graph memory that are no longer needed, or let graphs share one graphMemory().";

function neededBytes(f: Figures): number {
  return f.liveBytes + f.pendingBytes + f.roundedBytes;
}

/** What the GPU would still give. */
function reachableBytes(f: Figures): number {
  return Math.max(0, f.deviceFreeBytes - (f.simulated ? 0 : DRIVER_SLACK));
}

/** Graphs are to blame if the request would fit in `room` without them. */
function blameGraphs(f: Figures, room: number, where: string): string | undefined {
  if (f.pendingBytes === 0 || f.liveBytes + f.roundedBytes > room) return undefined;
  const holders = f.graphMemoryBytes > 0 ? "open graphs and graph memory" : "open graphs";
  return `${holders}, which hold ${formatSize(f.pendingBytes)} of freed memory and leave too little of ${where}.`;
}

function overCapacity(f: Figures): Cause | undefined {
  const total = f.deviceTotalBytes;
  const alone = f.roundedBytes > total;
  if (neededBytes(f) <= total || (f.limit < total && !alone)) return undefined;
  const graphs = blameGraphs(f, total, "the GPU");
  if (graphs !== undefined) return ["live-data", `${graphs} ${CLOSE_GRAPHS}`];
  const what = alone ? "the request alone is" : "live data and the request together are";
  return ["live-data", `live data: ${what} more than the GPU has. ${USE_LESS}`];
}

function overLimit(f: Figures, useLess: string, capacity: number): Cause | undefined {
  if (neededBytes(f) <= f.limit) return undefined;
  const least = roundUp(neededBytes(f), f.pageBytes ?? 1);
  const graphs = blameGraphs(f, f.limit, "the limit");
  const [cause, less] = graphs === undefined
    ? ["the limit, which live data and the request exceed.", useLess]
    : [graphs, CLOSE_GRAPHS];
  if (neededBytes(f) > capacity) return ["limit", `${cause} ${less}`];
  const raise = `Raise it to at least ${formatSize(least)} (${least} bytes), or use less`;
  return ["limit", `${cause} ${raise}: ${less[0].toLowerCase()}${less.slice(1)}`];
}

function refusedByDriver(f: Figures): Cause | undefined {
  const { refusal } = f;
  if (refusal?.what === "addresses") {
    const advice = 'Raise that limit (see "ulimit -v"), or give the pool a lower `limit`, so that it asks for less.';
    const refused = `the driver refused to reserve ${formatSize(refusal.bytes)} of addresses`;
    return ["limit", `the process's address space: ${refused}. ${advice}`];
  }
  if (refusal === undefined || refusal.bytes > reachableBytes(f)) return undefined;
  const refused = `the driver, which refused ${formatSize(refusal.bytes)} although the GPU has room.`;
  const cap = f.settings.backend === "mempool"
    ? 'CUDA\'s memory pools may be capped below the GPU\'s size, as on Jetson: try backend: "expandable" or "malloc". Or the'
    : "The";
  return ["limit", `${refused} ${cap} process's address space may be limited (see "ulimit -v").`];
}

/** `room` is what the system would still give. */
function fragmentation(f: Figures, room: number, advice: string): Cause | undefined {
  const free = f.reservedBytes - f.liveBytes - f.pendingBytes;
  const trapped = free + f.footprintBytes - f.reservedBytes;
  const limitBinds = f.reservedBytes + f.roundedBytes > f.limit && free > 0 && f.limit - f.reservedBytes <= room;
  if (!limitBinds && (trapped === 0 || trapped + room < f.roundedBytes)) return undefined;
  if (2 * f.slackBytes > trapped) {
    const slack = `each resizable or shared buffer takes whole pages, and ${
      formatSize(f.slackBytes)
    } of those is unused.`;
    return ["fragmentation", `fragmentation: ${slack} Use fewer and larger ones, or allocate() for small ones.`];
  }
  return [
    "fragmentation",
    `fragmentation: ${formatSize(trapped)} is free, but in pieces between live buffers. ${advice}`,
  ];
}

function againstFragmentation(f: Figures): string {
  if (f.pageBytes !== undefined) return "Too few of those are whole pages, so only more room or less live data helps.";
  // `expandable` counts a limit in whole pages.
  if (roundUp(neededBytes(f), USUAL_PAGE_BYTES) > f.limit) {
    return "So close to the limit, only a higher one or less live data helps.";
  }
  return 'Use backend: "expandable", which maps free pages where they are needed.';
}

function fullGpu(f: Figures): Cause {
  const total = f.deviceTotalBytes;
  const others = total - f.deviceFreeBytes - f.footprintBytes;
  const context = f.simulated ? 0 : CONTEXT_BYTES;
  // The program can close its graphs, where it may have no say over another process.
  const graphs = blameGraphs(f, total - others, "the GPU");
  if (graphs !== undefined) return ["live-data", `${graphs} ${CLOSE_GRAPHS}`];
  if (others > context && neededBytes(f) <= total - context) {
    const advice = "Find it with nvidia-smi and stop it, or empty the caches of this program's other pools.";
    return ["other-process", `another process, pool or library, which holds ${formatSize(others)}. ${advice}`];
  }
  return ["live-data", `live data, which fills the GPU. ${USE_LESS}`];
}

function causeOnGpu(f: Figures): Cause {
  return overCapacity(f) ?? overLimit(f, USE_LESS, f.deviceTotalBytes) ?? refusedByDriver(f) ??
    fragmentation(f, reachableBytes(f), againstFragmentation(f)) ?? fullGpu(f);
}

function causeOnHost(f: Figures): Cause {
  const advice = "Allocate long-lived buffers first, or give them a pool of their own.";
  return overLimit(f, FREE_PINNED, Infinity) ?? fragmentation(f, f.refusal === undefined ? Infinity : 0, advice) ??
    ["live-data", `live data: the system would not lock more host memory. ${FREE_PINNED}`];
}

export function diagnose(f: Figures): OutOfMemoryError {
  const { backend, limit: givenLimit, fromEnvironment = [] } = f.settings;
  const host = backend === "pinned";
  const [reason, cause] = host ? causeOnHost(f) : causeOnGpu(f);
  const request = `${formatSize(f.requestedBytes)} (${f.requestedBytes} bytes)`;
  const limit = f.limit === Infinity ? "" : ` of a ${formatSize(f.limit)} limit`;
  const gpu = ` The ${f.simulated ? "simulated " : ""}GPU has ${formatSize(f.deviceFreeBytes)} free of ` +
    `${formatSize(f.deviceTotalBytes)}.`;
  const ownPages = "resizable buffers, shared buffers and graph memory have pages of their own";
  const fit = f.inArena
    ? `the request takes ${formatSize(f.roundedBytes)} more, since ${ownPages}`
    : `its largest free block is ${formatSize(f.largestFreeBlock)}`;
  const lines = [
    `Out of ${host ? "pinned host " : ""}memory: cannot allocate ${request}.`,
    `The pool has ${formatSize(f.liveBytes)} live and ${formatSize(f.reservedBytes)} reserved${limit}; ${fit}.` +
    (host ? "" : gpu),
    `The cause is ${cause}`,
  ];
  if (givenLimit !== f.limit) {
    lines.push(`The limit of ${givenLimit} bytes is rounded down to whole pages of ${formatSize(f.pageBytes!)}.`);
  }
  const inherited = fromEnvironment.filter((key) => key !== "history");
  if (inherited.length > 0) lines.push(`GPUPOOL_CONF set this pool's ${inherited.join(" and ")}.`);
  if (f.pendingBytes > 0 && !cause.startsWith("open graphs")) {
    lines.push(`Open graphs hold ${formatSize(f.pendingBytes)} more, until they are closed.`);
  }
  if (f.asleep) {
    lines.splice(0, 2, `Out of memory: waking the pool takes ${request}.${gpu}`);
    lines.push("The pool is still asleep, and wake() can be tried again.");
  }
  if (f.capturing) lines.push("During a capture this backend cannot release memory: call emptyCache() before it.");
  return new OutOfMemoryError(lines.join("\n"), { ...f, reason });
}
