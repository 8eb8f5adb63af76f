import type { GpuGraph } from "../../device/graph.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Fence } from "../../device/timeline.ts";
import type { Block } from "../../heap/block.ts";
import type { SnapshotFrame } from "../../observe/snapshot_format.ts";
import type { ReserveChange } from "../growth/reserve.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";

/** What is noted about a buffer that is observed or labelled. History keeps it after the buffer is gone. */
export interface BufferRecord {
  /** Its block's, which with guards is not its own. */
  readonly address: number;
  readonly bytes: number;
  readonly stream: bigint;
  readonly frames: readonly SnapshotFrame[];
  label: string;
  freed: boolean;
  /** Whether an open graph had used it when it was freed. */
  heldByGraph?: boolean;
}

/** A buffer that has just been made. */
export interface NewBuffer {
  readonly block: Block;
  readonly stream: GpuStream;
  /** What the program holds. */
  readonly handle: WeakKey;
}

/** The other streams and the graphs that have used a buffer. */
export interface BufferUsers {
  readonly graphs: Iterable<GpuGraph>;
  /** Whether other processes may go on using it after it is freed. */
  readonly shared: boolean;
  /** Marks the end of the work that they have queued. */
  fences(): Fence[];
}

/** Hears what happens in a pool. Only the calls that say so may reach the driver or throw. */
export interface Observer {
  /** May reach the driver. If that fails, the buffer is freed. */
  allocated?(record: BufferRecord, buffer: NewBuffer): void;
  /** May reach the driver. If that fails, the buffer stays live. */
  aboutToFree?(block: Block, users: BufferUsers | null): void;
  /** May reach the driver. If the size then changes, it hears of a free and of an allocation. */
  aboutToResize?(block: Block): void;
  freed?(record: BufferRecord, block: Block): void;
  /** The work that used a freed buffer has finished, or has been ordered before its next owner's. */
  reusable?(record: BufferRecord): void;
  reserveChanged?(change: ReserveChange, memory: BufferRecord): void;
  failed?(request: BufferRecord, error: OutOfMemoryError, budget: string | undefined): void;
  /** Freed blocks that it keeps from reuse. */
  readonly withheld?: ReadonlySet<Block>;
  /** Gives up `withheld`, and if `thorough` checks all that it can. May reach the driver. */
  letGo?(thorough: boolean): void;
  /** Hears that the pool's pages are about to go, or that they are back. */
  setAbsent?(absent: boolean): void;
  /** The pages are back, but without these blocks' bytes. May reach the driver. */
  discarded?(blocks: readonly Block[]): void;
  /** Tells the program what it has found. Called once the pool is in order, since it may throw or call back. */
  report?(): void;
  /** May reach the driver. The pool's memory is still there. */
  close?(live: readonly BufferRecord[]): void;
}
