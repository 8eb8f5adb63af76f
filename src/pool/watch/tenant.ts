import type { SnapshotFrame } from "../../insight/snapshot.ts";

/** What is noted about a buffer that is watched or labelled. History keeps it after the buffer is gone. */
export interface Tenant {
  readonly address: number;
  readonly bytes: number;
  readonly stream: bigint;
  readonly frames: readonly SnapshotFrame[];
  label: string;
  freed: boolean;
}
