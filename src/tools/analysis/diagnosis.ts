// Says why a recorded request failed. The running pool has its own diagnosis, since it can ask the GPU.
import { show } from "../../util/check.ts";
import { formatSize, MiB } from "../../util/size.ts";
import { adviceFor, type Cause } from "./advice.ts";
import type { Layout } from "./layout.ts";
import { type AllocationTable, type FailedRequest, wasSurvived } from "./allocation_table.ts";

export interface Diagnosis {
  readonly cause: Cause;
  /** The same in the terms of `OutOfMemoryError`, which scripts know. */
  readonly reason: "limit" | "other-process" | "fragmentation" | "live-data" | "unknown";
  readonly requestedBytes: number;
  /** Whether the program got past it. */
  readonly recovered: boolean;
  /** What happened, and why. */
  readonly text: string;
  readonly advice: readonly string[];
}

/** PyTorch asks for up to 20 MiB more than a request, and CUDA refuses its last few free MiB. */
const DRIVER_SLACK = 64 * MiB;

type Waste = "fragmentation" | "pending" | "graphs" | "rounding";

interface Facts {
  readonly table: AllocationTable;
  readonly failure: FailedRequest;
  readonly layout: Layout;
  /** The reserve's bytes that are not live. */
  readonly waste: Readonly<Record<Waste, number>>;
  /** Whether the allocator gave its own reason, as gpupool does and PyTorch does not. */
  readonly explained: boolean;
  /** Whether a limit, and not the GPU, kept the reserve from growing. */
  readonly capped: boolean;
  /** How much of the request the reserve could not grow by. */
  readonly missingBytes: number;
}

function gather(table: AllocationTable, failure: FailedRequest, layout: Layout): Facts {
  const { bytes: request, availableBytes = 0, reason, graphBytes = 0 } = failure;
  const { bytes } = layout;
  // gpupool's error has the figure even for a graph that was closed before the snapshot.
  const unmarked = Math.max(0, graphBytes - bytes.graphs);
  const ofPending = Math.min(unmarked, bytes.pending);
  const waste = {
    fragmentation: Math.max(0, bytes.hole - (unmarked - ofPending)),
    pending: bytes.pending - ofPending,
    graphs: bytes.graphs + unmarked,
    rounding: bytes.rounding,
  };
  const explained = reason !== undefined;
  const capped = explained ? reason === "limit" : availableBytes >= request + DRIVER_SLACK;
  // What was refused although it seemed to be there was not there.
  const missingBytes = availableBytes < request ? request - availableBytes : request;
  return { table, failure, layout, waste, explained, capped, missingBytes };
}

function total(waste: Facts["waste"]): number {
  return Object.values(waste).reduce((sum, bytes) => sum + bytes);
}

function largest(waste: Facts["waste"], kinds: Waste[]): Waste {
  return kinds.reduce((a, b) => waste[b] > waste[a] ? b : a);
}

function findCause({ table, failure, layout, waste, explained, capped, missingBytes }: Facts): Cause {
  const { reason, availableBytes } = failure;
  if (failure.budget !== undefined) return "budget";
  if (reason === "fragmentation" && waste.rounding > waste.fragmentation) return "rounding";
  if (reason === "fragmentation" || reason === "other-process") return reason;
  if (table.reserve === "estimate") return "unknown";
  if (total(waste) >= missingBytes) {
    if (!explained) return largest(waste, ["fragmentation", "pending", "graphs", "rounding"]);
    // gpupool has already ruled out its holes, and would have waited for its streams.
    if (waste.fragmentation + waste.pending < missingBytes) return largest(waste, ["graphs", "rounding"]);
  }
  if (capped) return "limit";
  if (explained) return "live-data";
  if (availableBytes === undefined) return table.origin === "profiler" ? "unknown" : "live-data";
  return failure.peakReservedBytes >= layout.reservedBytes + failure.bytes ? "other-process" : "live-data";
}

function explainHoles({ table, failure, layout, waste }: Facts): string {
  const free = `${formatSize(waste.fragmentation)} of the reserve was free`;
  const hole = formatSize(layout.largestHole);
  if (table.reserve !== "segments") return `${free}, but not in one piece that the request could use.`;
  return layout.largestHole < failure.bytes
    ? `${free}, but its largest hole was ${hole}.`
    : `${free}, but its largest hole, of ${hole}, was kept for another stream or for other sizes.`;
}

function explainLimit({ failure, layout, waste, explained, missingBytes }: Facts): string {
  if (!explained) {
    const refused = layout.reservedBytes + failure.bytes;
    const allowed = failure.peakReservedBytes < refused ? failure.peakReservedBytes : layout.reservedBytes;
    const [low, high] = [allowed, refused].map(formatSize);
    return `The cause was a cap on the process, between ${low} and about ${high}: the GPU itself had room.`;
  }
  return total(waste) < missingBytes && failure.availableBytes! < failure.bytes
    ? "The cause was too much live data for the pool's limit."
    : "The cause was a limit other than the pool's own: the driver's, or that on the process's address space.";
}

function explainUnknown({ table, failure, layout }: Facts): string {
  const file = table.origin === "log" ? "A log" : "This recording";
  const unknown = `${file} does not say how much was free, so the cause is unknown.`;
  if (failure.peakLiveBytes < layout.bytes.live + failure.bytes) return unknown;
  return `${unknown} It was not live data alone, since ${formatSize(failure.peakLiveBytes)} had been live before.`;
}

function explain(cause: Cause, facts: Facts): string {
  const { failure, layout, waste, explained } = facts;
  switch (cause) {
    case "fragmentation":
      return `The cause was fragmentation: ${explainHoles(facts)}`;
    case "pending":
      return `The cause was pending frees: ${formatSize(waste.pending)} was freed, but still in use on other streams.`;
    case "graphs": {
      const gone = waste.graphs > layout.bytes.graphs
        ? " The map shows that as free, since the snapshot is later than those graphs."
        : "";
      return `The cause was open graphs, which held ${formatSize(waste.graphs)} of freed memory.${gone}`;
    }
    case "budget":
      return `The cause was ${failure.budget === "" ? "a budget" : `the budget ${show(failure.budget)}`}.`;
    case "rounding":
      return `The cause was rounding: live buffers took ${formatSize(waste.rounding)} more than they asked for.`;
    case "limit":
      return explainLimit(facts);
    case "other-process": {
      const before = `: the program had been given ${formatSize(failure.peakReservedBytes)} before`;
      return `The cause was another process, pool or library on the GPU${explained ? "" : before}.`;
    }
    case "live-data": {
      const short = failure.bytes - (failure.availableBytes ?? 0) - total(waste);
      const even = short > 0 ? `: even with nothing wasted it would be ${formatSize(short)} short` : "";
      return `The cause was too much live data${even}.`;
    }
    case "unknown":
      return explainUnknown(facts);
  }
}

function describe({ table, failure, layout, explained }: Facts): string {
  const { bytes, availableBytes } = failure;
  const figures = [`${formatSize(layout.bytes.live)} live`];
  if (table.reserve !== "estimate") figures.push(`${formatSize(layout.reservedBytes)} reserved`);
  if (availableBytes !== undefined) {
    figures.push(`${formatSize(availableBytes)} ${explained ? "more available" : "free on the GPU"}`);
  }
  const list = new Intl.ListFormat("en-GB").format(figures);
  return wasSurvived(failure)
    ? `It failed when asking for ${formatSize(bytes)}, with ${list}, but it recovered and went on allocating.`
    : `It ran out of memory asking for ${formatSize(bytes)}, with ${list}.`;
}

function reasonFor(cause: Cause, { failure, capped }: Facts): Diagnosis["reason"] {
  if (cause === "budget") return "limit";
  if (failure.reason === "fragmentation") return "fragmentation";
  if (cause !== "pending" && cause !== "graphs" && cause !== "rounding") return cause;
  return capped ? "limit" : "live-data";
}

/** `layout` is that of the failure's moment. */
export function diagnose(table: AllocationTable, failure: FailedRequest, layout: Layout): Diagnosis {
  const facts = gather(table, failure, layout);
  const cause = findCause(facts);
  const alsoCapped = facts.capped && !facts.explained && cause !== "limit";
  const cap = alsoCapped ? " A cap on the process kept the reserve from growing." : "";
  return {
    cause,
    reason: reasonFor(cause, facts),
    requestedBytes: failure.bytes,
    recovered: wasSurvived(failure),
    text: `${describe(facts)} ${explain(cause, facts)}${cap}`,
    advice: adviceFor(cause, facts.capped, table),
  };
}
