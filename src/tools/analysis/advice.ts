// What to try after a failure, in the terms of the program that made the recording. Code is set off by backquotes.
import type { AllocationTable } from "./allocation_table.ts";

export type Cause =
  | "live-data"
  | "limit"
  | "budget"
  | "fragmentation"
  | "pending"
  | "graphs"
  | "rounding"
  | "other-process"
  | "unknown";

const USE_LESS = "Keep less live: smaller batches, gradient accumulation, a 16-bit type or checkpointing.";
const FIND_OTHER = "Find the other process with `nvidia-smi`, and stop it or move it to another GPU.";
const RECORD_PYTORCH = "For the cause, call `torch.cuda.memory._record_memory_history()` at the start, and " +
  "`torch.cuda.memory._dump_snapshot()` after the failure.";

const PYTORCH: Partial<Record<Cause, string[]>> = {
  "live-data": [USE_LESS, "Look for tensors that are kept by mistake, such as a loss stored without `.detach()`."],
  "limit": ["Raise or remove the cap, which `torch.cuda.set_per_process_memory_fraction()` sets.", USE_LESS],
  "fragmentation": ["Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."],
  "pending": [
    "Replace `Tensor.record_stream()` with a `wait_stream()` before the tensor is freed, or synchronize that stream.",
  ],
  "graphs": ["Delete the `CUDAGraph`s that are done with, or capture them into one `torch.cuda.graph_pool_handle()`."],
  "rounding": ["Use fewer and larger tensors, and check `roundup_power2_divisions` in `PYTORCH_CUDA_ALLOC_CONF`."],
  "other-process": [FIND_OTHER],
  "unknown": [RECORD_PYTORCH],
};

const GPUPOOL: Record<Cause, string[]> = {
  "live-data": [USE_LESS, "Look for buffers that are never freed: `debug: true` lists them."],
  "limit": ["Raise the `limit`, evict from caches in `onPressure`, or wait for room with `allocateAsync`.", USE_LESS],
  "fragmentation": ['Use `backend: "expandable"`, which maps free pages where they are needed.'],
  "budget": ["Raise that budget's `limit`, or wait for room in it with its `allocateAsync`."],
  "pending": ["Wait for the other streams, as `allocateAsync` does."],
  "graphs": [
    "Close the graphs and graph memory that are done with.",
    "Graphs that share one `pool.graphMemory()` hold only as much as the largest.",
  ],
  "rounding": ["Allocate one buffer, and cut it up with `subarray()`. A resizable or a shared one takes whole pages."],
  "other-process": [FIND_OTHER, "Call `emptyCache()` on this program's other pools."],
  "unknown": ["For the cause, save `pool.snapshot()` in `onOutOfMemory`, with `history: true`."],
};

/** RMM and gpupool write the same log, so it does not tell which to advise. */
const LOG = [
  "If the log is RMM's, compare the live bytes with the pool's `maximum_pool_size`, and with `nvidia-smi`.",
  "If it is gpupool's, save `pool.snapshot()` in `onOutOfMemory`, with `history: true`.",
];

/** For holes in a reserve that is already made of pages. */
const PAGED = "The reserve is already expandable, so only more room or less live data helps.";

/** Whatever the cause, a request that was `capped` would also have been served under a higher limit. */
export function adviceFor(cause: Cause, capped: boolean, { origin, expandable }: AllocationTable): string[] {
  if (origin === "log") return LOG;
  const advice = origin === "gpupool" ? GPUPOOL : PYTORCH;
  const own = cause === "fragmentation" && expandable ? [PAGED] : advice[cause] ?? [];
  return capped && cause !== "limit" && cause !== "budget" ? [...own, advice.limit![0]] : own;
}
