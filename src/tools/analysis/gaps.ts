// What each kind of recording cannot tell, and what to record instead. Code is set off by backquotes.
import type { AllocationTable } from "./allocation_table.ts";
import type { Origin } from "./recording.ts";

/** For memory that was allocated before the first event. */
export const START_EARLIER: Record<Origin, string> = {
  pytorch: "To see who allocated this, call `torch.cuda.memory._record_memory_history()` before the model is built, " +
    "with a `max_entries` that lasts.",
  profiler: "To see who allocated this, start the profiler before the model is built.",
  gpupool: "To see who allocated this, raise `maxEvents` in the pool's `history`, and turn on its `stacks`.",
  log: "To see this being allocated, start the log with the program.",
};

/** For a recording that has no stacks. */
export const RECORD_STACKS: Record<Origin, string> = {
  pytorch: 'This snapshot has no call sites. For those, record with `_record_memory_history(stacks="all")`.',
  profiler: "This trace has no call sites. For those, profile the CPU's activity too, with `with_stack=True`.",
  gpupool: "This snapshot has no call sites. For those, give the pool `history: { stacks: true }`.",
  log: "A log has no call sites, since its format has no place for them. For those, save a snapshot instead: " +
    "gpupool's with `history: { stacks: true }`, or PyTorch's after `_record_memory_history()`.",
};

export const BACKWARD_PASS = "Gradients, and what computing them needs. Autograd runs the backward pass in C++ on a " +
  "thread of its own, so no Python line is recorded.";

export function hasStacks({ sites }: AllocationTable): boolean {
  return sites.some(({ frames }) => frames.length > 0);
}
