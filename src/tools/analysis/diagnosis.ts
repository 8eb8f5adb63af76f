// Gathers from a recording the facts that the allocator's diagnosis asks for, and puts its answer into words.
import { type Failure, findCause, reasonFor, totalWaste, wholePagesIn } from "../../allocator/diagnosis.ts";
import { show } from "../../util/check.ts";
import { formatSize, MiB } from "../../util/size.ts";
import { adviceFor, type RecordedCause } from "./advice.ts";
import type { Layout } from "./layout.ts";
import { type AllocationTable, type FailedRequest, wasSurvived } from "./allocation_table.ts";

export interface Diagnosis {
  readonly cause: RecordedCause;
  /** The same in the terms of `OutOfMemoryError`, which scripts know. */
  readonly reason: string;
  readonly requestedBytes: number;
  /** Whether the program got past it. */
  readonly recovered: boolean;
  /** What happened, and why. */
  readonly text: string;
  readonly advice: readonly string[];
}

/** PyTorch asks for up to 20 MiB more than a request, and CUDA refuses its last few free MiB. */
const DRIVER_SLACK = 64 * MiB;

interface Facts extends Failure {
  readonly table: AllocationTable;
  readonly failure: FailedRequest;
  readonly layout: Layout;
  /** Whether the allocator gave its own reason, as gpupool does and PyTorch does not. */
  readonly explained: boolean;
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
  const hadMore = failure.availableBytes !== undefined && failure.peakReservedBytes >= layout.reservedBytes + request;
  const crowded = explained ? reason === "other-process" : hadMore;
  return { table, failure, layout, waste, explained, capped, missingBytes, crowded };
}

function causeOf(facts: Facts): RecordedCause {
  const { table, failure: { reason, budget, availableBytes }, waste, explained, capped } = facts;
  if (budget !== undefined) return "budget";
  // A pool that gave its reason had asked the GPU, ruled out its holes and waited for its streams.
  if (reason === "fragmentation") return waste.rounding > waste.fragmentation ? "rounding" : reason;
  if (reason === "other-process") return reason;
  if (table.reserve === "estimate") return "unknown";
  const cause = findCause(facts);
  if (explained) return cause === "graphs" || cause === "rounding" ? cause : capped ? "limit" : "live-data";
  return cause === "live-data" && availableBytes === undefined && table.origin === "profiler" ? "unknown" : cause;
}

function explainHoles({ table, failure, layout, waste }: Facts): string {
  const free = `${formatSize(waste.fragmentation)} of the reserve was free`;
  const hole = formatSize(layout.largestHole);
  if (table.reserve !== "segments") return `${free}, but not in one piece that the request could use.`;
  return layout.largestHole < failure.bytes
    ? `${free}, but its largest hole was ${hole}.`
    : `${free}, but its largest hole, of ${hole}, was kept for another stream or for other sizes.`;
}

function explainLimit(facts: Facts): string {
  const { failure, layout, explained, missingBytes } = facts;
  if (!explained) {
    const refused = layout.reservedBytes + failure.bytes;
    const allowed = failure.peakReservedBytes < refused ? failure.peakReservedBytes : layout.reservedBytes;
    const [low, high] = [allowed, refused].map(formatSize);
    return `The cause was a cap on the process, between ${low} and about ${high}: the GPU itself had room.`;
  }
  return totalWaste(facts) < missingBytes && failure.availableBytes! < failure.bytes
    ? "The cause was too much live data for the pool's limit."
    : "The cause was a limit other than the pool's own: the driver's, or that on the process's address space.";
}

function explainUnknown({ table, failure, layout }: Facts): string {
  const file = table.origin === "log" ? "A log" : "This recording";
  const unknown = `${file} does not say how much was free, so the cause is unknown.`;
  if (failure.peakLiveBytes < layout.bytes.live + failure.bytes) return unknown;
  return `${unknown} It was not live data alone, since ${formatSize(failure.peakLiveBytes)} had been live before.`;
}

function explain(cause: RecordedCause, facts: Facts): string {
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
      const short = failure.bytes - (failure.availableBytes ?? 0) - totalWaste(facts);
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

function holesHavePages({ table, layout, missingBytes }: Facts): boolean {
  let joinable = 0;
  layout.visit((fill, _address, bytes) => joinable += fill === "hole" ? wholePagesIn(bytes) : 0);
  return table.reserve !== "segments" || joinable >= missingBytes;
}

/** `layout` is that of the failure's moment. `pagesHelp` is whether `expandable` gets past it, if a replay has shown. */
export function diagnose(
  table: AllocationTable,
  failure: FailedRequest,
  layout: Layout,
  pagesHelp?: boolean,
): Diagnosis {
  const facts = gather(table, failure, layout);
  const cause = causeOf(facts);
  const alsoCapped = facts.capped && !facts.explained && cause !== "limit";
  const cap = alsoCapped ? " A cap on the process kept the reserve from growing." : "";
  return {
    cause,
    reason: failure.reason ?? (cause === "unknown" ? cause : reasonFor(cause, facts.capped)),
    requestedBytes: failure.bytes,
    recovered: wasSurvived(failure),
    text: `${describe(facts)} ${explain(cause, facts)}${cap}`,
    advice: adviceFor(cause, { capped: facts.capped, pagesHelp: pagesHelp ?? holesHavePages(facts) }, table),
  };
}
