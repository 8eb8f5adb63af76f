// Puts a request's failure into an `OutOfMemoryError`: the figures, the cause and the advice.
import { bytesOf, UNIT } from "../heap/block.ts";
import { largestBlocks } from "../heap/free_list.ts";
import { MOST_COMPARED } from "../resources/free_lists.ts";
import { formatSize, GiB, MiB, roundUp, USUAL_PAGE_BYTES } from "../util/size.ts";
import type { Allocator } from "./allocator.ts";
import {
  ADVICE,
  ALREADY_PAGED,
  type Cause,
  type Failure,
  findCause,
  reasonFor,
  SEPARATE_LIFETIMES,
  SPILL,
  wholePagesIn,
} from "./diagnosis.ts";
import type { PoolMemory } from "./memory.ts";
import { OutOfMemoryError } from "./out_of_memory.ts";
import type { Request } from "./request.ts";

/** Real CUDA grows a pool in steps, and refuses the last few free MiB. */
const DRIVER_SLACK = 64 * MiB;
/** CUDA's context takes up to this much, which is no sign of another process. */
const CONTEXT_BYTES = GiB;

/** Bounds the search for whole pages, so that a failure stays quick. */
const MOST_HOLES = 1024;

const HOLD_LESS = "Spillable buffers stay on the GPU while they are held, or used by one kernel or graph.";

type Failed = Pick<Request, "bytes" | "units" | "size" | "placement">;

interface Facts extends Failure, Omit<OutOfMemoryError, keyof Error | "reason"> {
  readonly roundedBytes: number;
  /** The request, live buffers and what graphs hold. */
  readonly neededBytes: number;
  readonly deviceTotalBytes: number;
  /** What the GPU has lost to others. */
  readonly othersBytes: number;
}

/** Holes in slabs are of no use to a large request, and nor is the part of a block that its guards would take. */
function largestUsableBytes({ memory: { cache } }: Allocator, { size, bytes, units }: Failed): number {
  const guardBytes = (units - Math.ceil(bytes / UNIT)) * UNIT;
  return cache.allLists()
    .flatMap((lists) => size === "small" ? lists.blocks(MOST_COMPARED) : largestBlocks(lists.large, MOST_COMPARED))
    .reduce((most: number, block) => Math.max(most, bytesOf(block) - guardBytes), 0);
}

/** A sleeping pool has nothing on the GPU, and all its memory is the request. */
function gather(allocator: Allocator, request: Failed, asleep: boolean): Facts {
  const { memory, captures } = allocator;
  const { context, reserve, cache, resource, pager } = memory;
  const total = memory.totalBytes;
  const free = context.freeBytes();
  const real = !context.driver.simulated;
  const roundedBytes = memory.addedBytes(request);
  const liveBytes = asleep ? 0 : cache.usage.units * UNIT;
  const graphs = asleep ? 0 : captures.heldBytes;
  const neededBytes = roundedBytes + liveBytes + graphs - (asleep ? 0 : allocator.evictable?.evictableBytes ?? 0);
  const buffers = asleep ? [] : [...memory.dedicated].filter(({ graphsId }) => graphsId === 0);
  const rounding = buffers.reduce((sum, { range, usedBytes }) => sum + range.committedBytes - usedBytes, 0);
  const footprint = Math.max(reserve.bytes, (resource.driverReserve?.()?.reservedBytes ?? 0) + (pager?.bytes ?? 0));
  const gpuRoom = cache.onHost ? (reserve.refusal ? 0 : Infinity) : Math.max(0, free - (real ? DRIVER_SLACK : 0));
  const overLimit = neededBytes > reserve.limit && reserve.limit < total;
  const capped = roundedBytes <= total && (overLimit || reserve.room <= gpuRoom);
  // Under a limit that has room, CUDA's pool refuses because its own waste has reached its cap.
  const held = capped && roundedBytes > reserve.room ? reserve.bytes : footprint;
  const room = capped ? reserve.limit - held : gpuRoom;
  const contextBytes = real ? CONTEXT_BYTES : 0;
  const othersBytes = total - free - footprint;
  return {
    requestedBytes: request.bytes,
    roundedBytes,
    neededBytes,
    liveBytes,
    pendingBytes: graphs,
    reservedBytes: reserve.bytes,
    largestFreeBlock: request.placement === undefined ? largestUsableBytes(allocator, request) : 0,
    deviceFreeBytes: free,
    deviceTotalBytes: total,
    othersBytes,
    limit: reserve.limit,
    missingBytes: roundedBytes - room,
    waste: {
      fragmentation: asleep ? 0 : Math.max(0, held - liveBytes - graphs - rounding),
      pending: 0,
      rounding,
      graphs,
    },
    capped,
    crowded: !cache.onHost && othersBytes > contextBytes && neededBytes <= total - contextBytes,
  };
}

/** The words that follow "The cause is", if the driver has refused what there was room for. */
function driverRefusal({ memory: { reserve, resource, cache } }: Allocator, facts: Facts): string | undefined {
  const { refusal } = reserve;
  if (refusal === undefined || cache.onHost || facts.neededBytes > Math.min(facts.limit, facts.deviceTotalBytes)) {
    return;
  }
  if (refusal.what === "addresses") {
    return `the process's address space: the driver refused to reserve ${formatSize(refusal.bytes)} of addresses. ` +
      'Raise that limit (see "ulimit -v"), or give the pool a lower `limit`, so that it asks for less.';
  }
  if (facts.missingBytes > 0) return;
  const cap = resource.driverReserve && !resource.releaseBlocks
    ? 'CUDA\'s memory pools may be capped below the GPU\'s size, as on Jetson: try backend: "expandable" or "malloc". Or the'
    : "The";
  return `the driver, which refused ${formatSize(refusal.bytes)} although the GPU has room. ${cap} process's address ` +
    'space may be limited (see "ulimit -v").';
}

function describeCause(cause: Cause, facts: Facts, { memory, captures }: Allocator): string {
  const { waste, neededBytes, deviceTotalBytes: total } = facts;
  const least = roundUp(neededBytes, memory.pageBytes ?? 1);
  const raise = facts.capped && neededBytes <= memory.totalBytes
    ? ` It takes a limit of at least ${formatSize(least)} (${least} bytes).`
    : "";
  switch (cause) {
    case "limit":
      return `the limit, which live data and the request exceed.${raise}`;
    case "graphs":
      return `open graphs${captures.graphMemoryBytes > 0 ? " and graph memory" : ""}, which hold ` +
        `${formatSize(waste.graphs)} of freed memory and leave too little of the ${
          facts.capped ? "limit" : "GPU"
        }.${raise}`;
    case "rounding":
      return "fragmentation: each resizable or shared buffer takes whole pages, and " +
        `${formatSize(waste.rounding)} of those is unused.`;
    case "other-process":
      return `another process, pool or library, which holds ${formatSize(facts.othersBytes)}.`;
    case "live-data":
      if (memory.cache.onHost) return "live data: the system would not lock more host memory.";
      if (neededBytes <= total) return "live data, which fills the GPU.";
      return `live data: ${
        facts.roundedBytes > total ? "the request alone is" : "live data and the request together are"
      } ` +
        "more than the GPU has.";
    default:
      return `fragmentation: ${formatSize(waste.fragmentation)} is free, but in pieces between live buffers.`;
  }
}

/** The whole pages in a pool's holes. With very many of those it stops looking, and takes them to be enough. */
function joinableBytes({ cache }: PoolMemory): number {
  const holes = cache.allLists().flatMap(({ large }) => largestBlocks(large, MOST_HOLES, USUAL_PAGE_BYTES / UNIT));
  return holes.length >= MOST_HOLES ? Infinity : holes.reduce((sum, hole) => sum + wholePagesIn(bytesOf(hole)), 0);
}

function advise(cause: Cause, facts: Facts, { memory, evictable }: Allocator): readonly string[] {
  if (memory.cache.onHost) {
    const holes = "Allocate long-lived buffers first, or give them a pool of their own.";
    return [cause === "fragmentation" ? holes : "Free pinned buffers sooner."];
  }
  // Spilling helps if something else is live, and the request would fit by itself.
  const couldSpill = facts.liveBytes > 0 && facts.roundedBytes < memory.capacity && memory.context.supports("pages");
  if ((cause === "limit" || cause === "live-data") && couldSpill) {
    return [...ADVICE[cause], evictable ? HOLD_LESS : SPILL];
  }
  if (cause !== "fragmentation") return ADVICE[cause];
  // `expandable` counts a limit in whole pages.
  if (roundUp(facts.neededBytes, USUAL_PAGE_BYTES) > facts.limit) {
    return ["So close to the limit, only a higher one or less live data helps."];
  }
  if (joinableBytes(memory) < facts.missingBytes) return [SEPARATE_LIFETIMES];
  return memory.pageBytes === undefined ? ADVICE[cause] : [ALREADY_PAGED];
}

/** `notes` are further lines, about the pool's settings. */
export function explain(allocator: Allocator, request: Failed, asleep: boolean, notes: string[]): OutOfMemoryError {
  const { context, cache: { onHost }, resource } = allocator.memory;
  const facts = gather(allocator, request, asleep);
  const refusal = driverRefusal(allocator, facts);
  const cause = refusal === undefined ? findCause(facts) : "limit";
  const size = `${formatSize(request.bytes)} (${request.bytes} bytes)`;
  const limit = facts.limit === Infinity ? "" : ` of a ${formatSize(facts.limit)} limit`;
  const gpu = onHost ? "" : ` The ${context.driver.simulated ? "simulated " : ""}GPU has ` +
    `${formatSize(facts.deviceFreeBytes)} free of ${formatSize(facts.deviceTotalBytes)}.`;
  const fit = request.placement === undefined
    ? `its largest free block is ${formatSize(facts.largestFreeBlock)}`
    : `the request takes ${formatSize(facts.roundedBytes)} more, since it needs pages of its own`;
  const lines = asleep ? [`Out of memory: waking the pool takes ${size}.${gpu}`] : [
    `Out of ${onHost ? "pinned host " : ""}memory: cannot allocate ${size}.`,
    `The pool has ${formatSize(facts.liveBytes)} live and ${
      formatSize(facts.reservedBytes)
    } reserved${limit}; ${fit}.${gpu}`,
  ];
  const why = refusal ?? [describeCause(cause, facts, allocator), ...advise(cause, facts, allocator)].join(" ");
  lines.push(`The cause is ${why}`, ...notes);
  if (facts.pendingBytes > 0 && cause !== "graphs") {
    lines.push(`Open graphs hold ${formatSize(facts.pendingBytes)} more, until they are closed.`);
  }
  if (asleep) lines.push("The pool is still asleep, and wake() can be tried again.");
  if (context.capture !== undefined && resource.releaseBlocks) {
    lines.push("During a capture this backend cannot release memory: call emptyCache() before it.");
  }
  return new OutOfMemoryError(lines.join("\n"), { ...facts, reason: reasonFor(cause, facts.capped) });
}
