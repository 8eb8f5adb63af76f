/** A file that cannot be read as a recording. The message says where and why. */
export class RecordingError extends Error {}

export const MAX_EVENTS = 20_000_000;

/** `map` is a `reserve` that joins the memory next to it. For `outOfMemory`, `address` holds the free bytes, or NaN. */
export const Action = { allocate: 0, free: 1, reserve: 2, release: 3, outOfMemory: 4, map: 5 } as const;

export interface RecordedEvent {
  action: typeof Action[keyof typeof Action];
  address: number;
  bytes: number;
  /** An index into `Recording.streams`. */
  stream: number;
  /** An index into `Recording.sites`. */
  site: number;
  /** Seconds from any origin, or NaN. */
  time: number;
  /** The line or event number in the file; 0 for what was there before the recording began. */
  position: number;
}

/** Who allocated a buffer. For `outOfMemory`, the label is the reason, if one was recorded. */
export interface Site {
  readonly label: string;
  /** Innermost first. */
  readonly frames: readonly string[];
  /** For `outOfMemory`, the bytes that open graphs held. */
  readonly graphBytes?: number;
}

/** One typed array for each field, so that ten million events are no burden. */
export type Columns = { [Field in keyof RecordedEvent]: Float64Array | Int32Array | Uint8Array };

/** The allocations and frees of one device, in order. Every free has its allocation. */
export interface Recording extends Columns {
  readonly length: number;
  /** For an allocation or a free, a number that no other buffer has while that one lives. */
  readonly slot: Int32Array;
  readonly slots: number;
  readonly streams: readonly string[];
  readonly sites: readonly Site[];
  /** What `position` counts. */
  readonly positionName: "line" | "event";
  /** What the reader had to assume or leave out. */
  readonly notes: readonly string[];
}
