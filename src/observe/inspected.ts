import type { Allocator } from "../allocator/allocator.ts";
import type { GpuDevice } from "../device/device.ts";
import { finishedTest } from "../device/release_queue.ts";
import type { Block } from "../heap/block.ts";
import type { Debug } from "./debug.ts";
import type { Recorder } from "./recorder.ts";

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
}

/** The pending blocks that the next miss would take back. */
export function finishedBlocks({ allocator }: Inspected): Block[] {
  const finished = finishedTest();
  return [...allocator.memory.cache.pending].flatMap(([block, { release }]) => finished(release) ? block : []);
}
