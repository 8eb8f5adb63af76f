export const SNAPSHOT_VERSION = 1;

/** One call in a stack. */
export interface SnapshotFrame {
  /** The file's URL. */
  filename: string;
  /** Counts from 1. */
  line: number;
  /** The function's name. */
  name: string;
}

/** A piece of a segment. */
export interface SnapshotBlock {
  /** Where it starts. In `debug` mode, that is a guard before the buffer. */
  address: number;
  /** Its bytes, rounded. */
  size: number;
  /** The bytes that were asked for; 0 if it is free. */
  requested_size: number;
  /** Live, freed but still in use, or free. */
  state: "active_allocated" | "active_pending_free" | "inactive";
  /** Where it was allocated, innermost first, if stacks are recorded. */
  frames: SnapshotFrame[];
  /** The buffer's label, if it has one. */
  user_metadata?: string;
  /** True if it is freed, and it is a graph that may still use it. */
  held_by_graph?: boolean;
}

/** A contiguous piece of the pool's reserve. */
export interface SnapshotSegment {
  /** The GPU's ordinal. */
  device: number;
  /** Where it starts. */
  address: number;
  /** Its bytes. */
  total_size: number;
  /** The rounded bytes of its live blocks. */
  allocated_size: number;
  /** The same, with pending blocks. */
  active_size: number;
  /** The bytes that its live blocks were asked for. */
  requested_size: number;
  /** Always 0: segments belong to no stream. */
  stream: number;
  /** "small" if all of it serves buffers under 1 MiB. */
  segment_type: "small" | "large";
  /** [0, 0], PyTorch's default pool; or [0, n] for the nth `graphMemory()`, as for one of its private pools. */
  segment_pool_id: [number, number];
  /** Whether it is a run of mapped pages. */
  is_expandable: boolean;
  /** True if it is a resizable or a shared buffer's, and no other can have what is free of it. */
  is_dedicated?: boolean;
  /** Every block, in address order. */
  blocks: SnapshotBlock[];
}

/** Something that happened in the pool. */
export interface SnapshotEvent {
  /** A free is requested, and completes when other streams are done with it. Later versions may add actions. */
  action:
    | "alloc"
    | "free_requested"
    | "free_completed"
    | "segment_alloc"
    | "segment_free"
    | "segment_map"
    | "segment_unmap"
    | "oom";
  /** The block's or segment's address; absent for "oom". */
  addr?: number;
  /** Bytes, as asked for. */
  size: number;
  /** The stream's handle. */
  stream: number;
  /** Unix time in microseconds. */
  time_us: number;
  /** Where the buffer was allocated, innermost first, if stacks are recorded. */
  frames: SnapshotFrame[];
  /** The buffer's label, if it has one. */
  user_metadata?: string;
  /** For "free_completed", true if it was a graph that held the buffer until then. */
  held_by_graph?: boolean;
  /** For "oom", the GPU's free bytes, or what the limit leaves if that is less. */
  device_free?: number;
  /** For "oom", the error's `reason`. */
  reason?: string;
  /** For "oom", the name of the budget that refused the request, if one did. */
  budget?: string;
  /** For "oom", the bytes that open graphs held, if any did. */
  graph_bytes?: number;
}

/** A pool's state and history as JSON-ready data, in the layout of PyTorch's memory snapshots. */
export interface Snapshot {
  /** The version of this layout. Later releases read every earlier one. */
  format_version: number;
  /** Where it came from. */
  gpupool: {
    device_name: string;
    simulated: boolean;
    backend: string;
    /** The spillable buffers that are not all on the GPU. Their pages that are, are blocks in `segments`. */
    spilled?: { size: number; spilled_size: number; frames: SnapshotFrame[]; user_metadata?: string }[];
  };
  /** The reserve now, in address order. */
  segments: SnapshotSegment[];
  /** The history, oldest first, at the index of the GPU's ordinal. */
  device_traces: SnapshotEvent[][];
}
