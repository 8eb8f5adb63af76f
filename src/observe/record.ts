import type { SnapshotFrame } from "./snapshot_format.ts";

/** What is noted about a buffer that is observed, labelled or held by a graph. History keeps it after the buffer. */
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
  /** Whether it is one page of a sparse or a spillable buffer. */
  readonly piece?: boolean;
}

export function newRecord(
  address: number,
  bytes: number,
  stream = 0n,
  frames: readonly SnapshotFrame[] = [],
): BufferRecord {
  return { address, bytes, stream, frames, label: "", freed: false };
}
