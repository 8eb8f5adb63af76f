import { formatSize, GiB, MiB, roundUp } from "../size.ts";
import type { Settings } from "./settings.ts";

/** A pool could not serve a request, even after waiting for pending frees and releasing idle memory. */
export class OutOfMemoryError extends Error {
  /** Always `"OutOfMemoryError"`. */
  override readonly name = "OutOfMemoryError";
  /** What stood in the way. `"other-process"` covers all GPU memory that is not this pool's. */
  readonly reason: "limit" | "fragmentation" | "live-data" | "other-process";
  /** The size of the failed request. */
  readonly requestedBytes: number;
  /** The pool's live bytes. */
  readonly liveBytes: number;
  /** Freed bytes that open graphs hold. */
  readonly pendingBytes: number;
  /** The bytes that the pool holds. */
  readonly reservedBytes: number;
  /** The pool's largest free block, in bytes. */
  readonly largestFreeBlock: number;
  /** The GPU's free memory. */
  readonly deviceFreeBytes: number;
  /** The pool's limit, or `Infinity`. */
  readonly limit: number;

  /** Makes an error from its figures. */
  constructor(message: string, figures: Omit<OutOfMemoryError, keyof Error>) {
    super(message);
    this.reason = figures.reason;
    this.requestedBytes = figures.requestedBytes;
    this.liveBytes = figures.liveBytes;
    this.pendingBytes = figures.pendingBytes;
    this.reservedBytes = figures.reservedBytes;
    this.largestFreeBlock = figures.largestFreeBlock;
    this.deviceFreeBytes = figures.deviceFreeBytes;
    this.limit = figures.limit;
  }
}

export interface Shortage extends Omit<OutOfMemoryError, keyof Error | "reason"> {
  /** The request, rounded as the pool would. */
  roundedBytes: number;
  deviceTotalBytes: number;
  /** What the GPU has lost to this pool, the driver's own slack included. */
  footprintBytes: number;
  settings: Settings;
  /** For a backend that works in pages, their size. */
  pageBytes: number | undefined;
  simulated: boolean;
  capturing: boolean;
}

/** Real CUDA grows a pool in steps, and refuses the last few free MiB. */
const DRIVER_SLACK = 64 * MiB;
/** CUDA's context takes up to this much, which is no sign of another process. */
const CONTEXT_BYTES = GiB;

/** `expandable` counts a limit in whole pages, of at least this size. */
const SMALLEST_PAGE = 2 * MiB;

const USE_LESS = "Free buffers sooner, or use smaller batches, gradient accumulation, a 16-bit type or checkpointing.";
const FREE_PINNED = "Free pinned buffers sooner.";

function diagnose(s: Shortage): [OutOfMemoryError["reason"], string] {
  const held = s.liveBytes + s.pendingBytes, need = held + s.roundedBytes, free = s.reservedBytes - held;
  const host = s.settings.backend === "pinned", total = host ? Infinity : s.deviceTotalBytes;
  if (need > total && (s.limit >= total || s.roundedBytes > total)) {
    const what = s.roundedBytes > total ? "the request alone is" : "live data and the request together are";
    return ["live-data", `live data: ${what} more than the GPU has. ${USE_LESS}`];
  }
  if (need > s.limit) {
    const least = roundUp(need, s.pageBytes ?? 1);
    const raise = need > total ? "" : `Raise it to at least ${formatSize(least)} (${least} bytes), or use less: `;
    const less = host ? FREE_PINNED : USE_LESS;
    return [
      "limit",
      `the limit, which live data and the request exceed. ${raise}${raise ? less.replace("F", "f") : less}`,
    ];
  }
  const reachable = host ? 0 : Math.max(0, s.deviceFreeBytes - (s.simulated ? 0 : DRIVER_SLACK));
  const trapped = free + s.footprintBytes - s.reservedBytes;
  if (s.reservedBytes + s.roundedBytes > s.limit && free > 0 || trapped > 0 && trapped + reachable >= s.roundedBytes) {
    const advice = s.pageBytes !== undefined
      ? `Every wholly free page of ${
        formatSize(s.pageBytes)
      } has been moved, so only more room or less live data helps.`
      : host
      ? "Allocate long-lived buffers first, or give them a pool of their own."
      : roundUp(need, SMALLEST_PAGE) > s.limit
      ? "So close to the limit, only a higher one or less live data helps."
      : 'Use backend: "expandable", which moves free pages to where they are needed.';
    return [
      "fragmentation",
      `fragmentation: ${formatSize(trapped)} is free, but in pieces between live buffers. ${advice}`,
    ];
  }
  if (host) return ["live-data", `live data: the system would not lock more host memory. ${FREE_PINNED}`];
  const others = total - s.deviceFreeBytes - s.footprintBytes, own = s.simulated ? 0 : CONTEXT_BYTES;
  if (others > own && need <= total - own) {
    const advice = "Find it with nvidia-smi and stop it, or empty the caches of this program's other pools.";
    return ["other-process", `another process, pool or library, which holds ${formatSize(others)}. ${advice}`];
  }
  return ["live-data", `live data, which fills the GPU. ${USE_LESS}`];
}

export function outOfMemory(s: Shortage): OutOfMemoryError {
  const [reason, explanation] = diagnose(s);
  const limit = s.limit === Infinity ? "" : ` of a ${formatSize(s.limit)} limit`;
  const { backend, limit: givenLimit, fromEnvironment = [] } = s.settings, host = backend === "pinned";
  const gpu = ` The ${s.simulated ? "simulated " : ""}GPU has ${formatSize(s.deviceFreeBytes)} free of ` +
    `${formatSize(s.deviceTotalBytes)}.`;
  const lines = [
    `Out of ${host ? "pinned host " : ""}memory: cannot allocate ${
      formatSize(s.requestedBytes)
    } (${s.requestedBytes} bytes).`,
    `The pool has ${formatSize(s.liveBytes)} live and ${formatSize(s.reservedBytes)} reserved${limit}; its largest ` +
    `free block is ${formatSize(s.largestFreeBlock)}.${host ? "" : gpu}`,
    `The cause is ${explanation}`,
  ];
  if (givenLimit !== s.limit) {
    lines.push(`The limit of ${givenLimit} bytes is rounded down to whole pages of ${formatSize(s.pageBytes!)}.`);
  }
  const inherited = fromEnvironment.filter((key) => key !== "history");
  if (inherited.length > 0) lines.push(`GPUPOOL_CONF set this pool's ${inherited.join(" and ")}.`);
  if (s.pendingBytes > 0) lines.push(`Open graphs hold ${formatSize(s.pendingBytes)} more, until they are closed.`);
  if (s.capturing) lines.push("During a capture this backend cannot release memory: call emptyCache() before it.");
  return new OutOfMemoryError(lines.join("\n"), { ...s, reason });
}
