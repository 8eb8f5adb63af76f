// What every kind of file is read into: the events of one GPU's memory, in order.

/** A file that cannot be read as a recording. The message says where and why. */
export class RecordingError extends Error {}

export const MAX_EVENTS = 20_000_000;

/** In a profiler trace, the address of all that was live beforehand and is never freed, however many buffers that is. */
export const REMAINDER_ADDRESS = -1;
/** The stream's name in a file that gives none. */
export const UNKNOWN_STREAM = "unknown";

export const Action = {
  allocate: 0,
  free: 1,
  /** A new segment. */
  reserve: 2,
  release: 3,
  outOfMemory: 4,
  /** A `reserve` that joins the memory next to it. */
  map: 5,
  /** Freed memory that another stream may still be using. */
  holdForStream: 6,
  /** Freed memory that a graph may still use. */
  holdForGraph: 7,
  /** The end of the hold at an address. */
  reuse: 8,
  /** Reserved memory that is for graphs alone, until it is released. */
  dedicate: 9,
  /** The whole reserve, from a file that gives that and no segments. */
  reserveTotal: 10,
} as const;

export interface RecordedEvent {
  action: typeof Action[keyof typeof Action];
  /** A negative one stands for an address that the file does not give. */
  address: number;
  bytes: number;
  /** For an allocation, how much larger its block is. Default: 0. */
  rounding?: number;
  /** An index into `Recording.streams`. */
  stream: number;
  /** An index into `Recording.sites`. */
  site: number;
  /** Seconds from any origin, or NaN. */
  time: number;
  /** The line or event number in the file, or 0 for what was there beforehand. Events that share one happen at once. */
  position: number;
}

export interface Frame {
  readonly name: string;
  /** Empty for native code, and for a profiler's operators. */
  readonly file: string;
  readonly line: number;
}

/** Who asked for a buffer. */
export interface Site {
  readonly label: string;
  /** Innermost first. */
  readonly frames: readonly Frame[];
}

/** What a file says about a request that failed, if anything. */
export interface RecordedFailure {
  /** The GPU's free bytes. gpupool gives what its limit leaves, if that is less. */
  readonly availableBytes?: number;
  /** From gpupool's error. */
  readonly reason?: string;
  readonly graphBytes?: number;
  /** The name of the budget that refused it, if one did. */
  readonly budget?: string;
}

/** A snapshot of gpupool's or of PyTorch's, a trace from PyTorch's profiler, or a log of RMM's or gpupool's. */
export type Origin = "gpupool" | "pytorch" | "profiler" | "log";

/** One typed array for each field, since ten million objects would not fit V8's heap. */
export type Columns = Record<keyof RecordedEvent | "slot", Float64Array | Int32Array | Uint8Array>;

/** Every free has its allocation. */
export interface Recording extends Columns {
  readonly origin: Origin;
  /** Whether the allocator was using expandable segments. */
  readonly expandable: boolean;
  readonly length: number;
  /** A buffer's `slot` is a number below this, which no other buffer has while that one lives. */
  readonly slots: number;
  readonly streams: readonly string[];
  /** The first has no label and no frames. */
  readonly sites: readonly Site[];
  /** One for each `outOfMemory` event. */
  readonly failures: readonly RecordedFailure[];
  /** What the reader had to assume or leave out. */
  readonly notes: readonly string[];
}
