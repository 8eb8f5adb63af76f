// What to try after a failure, in the terms of the program that made the recording. Code is set off by backquotes.
import {
  ADVICE,
  ALREADY_PAGED,
  type Cause,
  FIND_OTHER,
  SEPARATE_LIFETIMES,
  USE_LESS,
} from "../../allocator/diagnosis.ts";
import type { AllocationTable } from "./allocation_table.ts";

/** A recording may not say enough. */
export type RecordedCause = Cause | "unknown";

const RECORD_PYTORCH = "For the cause, call `torch.cuda.memory._record_memory_history()` at the start, and " +
  "`torch.cuda.memory._dump_snapshot()` after the failure.";

const PYTORCH: Partial<Record<RecordedCause, readonly string[]>> = {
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

const GPUPOOL: typeof PYTORCH = {
  ...ADVICE,
  "unknown": ["For the cause, save `pool.snapshot()` in `onOutOfMemory`, with `history: true`."],
};

/** RMM and gpupool write the same log, so it does not tell which to advise. */
const LOG = [
  "If the log is RMM's, compare the live bytes with the pool's `maximum_pool_size`, and with `nvidia-smi`.",
  "If it is gpupool's, save `pool.snapshot()` in `onOutOfMemory`, with `history: true`.",
];

/** Whatever the cause, a request that was `capped` would also have been served under a higher limit. */
export function adviceFor(
  cause: RecordedCause,
  { capped, pagesHelp }: { capped: boolean; pagesHelp: boolean },
  table: AllocationTable,
): readonly string[] {
  const { origin, expandable } = table;
  if (origin === "log") return LOG;
  const advice = origin === "gpupool" ? GPUPOOL : PYTORCH;
  const forHoles = !pagesHelp ? [SEPARATE_LIFETIMES] : expandable ? [ALREADY_PAGED] : advice.fragmentation!;
  const own = cause === "fragmentation" ? forHoles : advice[cause] ?? [];
  return capped && cause !== "limit" && cause !== "budget" ? [...own, advice.limit![0]] : own;
}
