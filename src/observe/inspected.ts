import type { Allocator } from "../allocator/allocator.ts";
import type { GpuDevice } from "../device/device.ts";
import { finishedTest } from "../device/release_queue.ts";
import type { Block } from "../heap/block.ts";
import type { Debug } from "./debug.ts";
import type { BufferRecord } from "./record.ts";
import type { Recorder } from "./recorder.ts";

export interface SpillFigures {
  /** The buffers that are not all on the GPU, and their bytes that are not. */
  readonly spilled: readonly { readonly record: BufferRecord; readonly bytes: number }[];
  readonly evictedBytes: number;
  readonly restoredBytes: number;
  readonly pinnedBytes: number;
}

/** What statistics and snapshots see of a pool. They change nothing in it. */
export interface Inspected {
  readonly device: GpuDevice;
  readonly closed: boolean;
  readonly asleep: boolean;
  readonly allocator: Allocator;
  readonly recorder: Recorder;
  readonly debug: Debug | undefined;
  readonly waiters: { readonly count: number };
  readonly handlers: { readonly failures: number };
  readonly stagingBytes: number;
  readonly spilling: { readonly figures: SpillFigures } | undefined;
}

/** The pending blocks that the next miss would take back. */
export function finishedBlocks({ allocator }: Inspected): Block[] {
  const finished = finishedTest();
  return [...allocator.memory.cache.pending].flatMap(([block, { release }]) => finished(release) ? block : []);
}
