/**
 * Turns a snapshot, a profiler trace or a log into one self-contained HTML page that shows where the memory went.
 *
 * ```ts
 * import { MemoryPool } from "@gpupool/cuda";
 * import { createReport } from "@gpupool/cuda/report";
 * import { createSimulatedDevice } from "@gpupool/cuda/testing";
 *
 * using device = createSimulatedDevice();
 * using pool = new MemoryPool(device, { history: { stacks: true } });
 * pool.allocate(2 ** 20).label = "weights";
 * const html = await createReport(pool.snapshot());
 * ```
 *
 * ## Causes
 *
 * Each byte of the reserve is live, rounding, pending (freed, but still in use on another stream), held by graphs, or
 * free. gpupool's own snapshots keep the reason that its error gave, and name a budget that refused a request.
 *
 * | The page names | When | `reason` in `--json` |
 * | --- | --- | --- |
 * | Fragmentation | The request would have fitted with nothing wasted, and holes were the largest waste. | `"fragmentation"` |
 * | Rounding | The same, with rounding as the largest waste. | `"fragmentation"` |
 * | Pending frees or graphs | The same, with pending frees as the largest, or only without the graphs' memory. | `"limit"` or `"live-data"` |
 * | A limit | gpupool says so; or PyTorch failed with the request and 64 MiB more free on the GPU. | `"limit"` |
 * | Another process | gpupool says so; or PyTorch had been given enough earlier, and the GPU no longer had it. | `"other-process"` |
 * | Live data | None of these | `"live-data"` |
 * | No cause | The file does not say how much was free, as a log does not. | `"unknown"` |
 *
 * A failure counts as recovered from if the allocations after it add up to as much as it asked for. "Fits in" is the
 * least `limit` under which one replay completes on a simulated `expandable` pool, with the last request if that was
 * fatal. There is none where graphs hold memory. A recording of over 200,000 events, or one whose search takes over two
 * seconds, gets the command for a full replay instead.
 *
 * ## Files
 *
 * Files are told apart by content. Logs and JSON must be UTF-8. What was live before a recording began is counted.
 * Unknown actions and a cut-off last line are left out, with a note. No recording says which other streams used a buffer.
 * A file that holds too little, such as `rmm_log.txt` or the output of `export_memory_timeline()`, gets an error that
 * says what to record instead.
 *
 * **Snapshots.** A pickle is only ever data: one that names any Python code is refused. Reading one loads the npm
 * package `pickleparser`. An integer beyond 2^53 - 1 is an error only in a field that is needed. Graphs' memory is marked
 * only for the graphs that were open at the end, and all of PyTorch's private pools count as such. A block that was
 * freed before the end is taken to be rounded to 512 bytes, or to 256 in gpupool. What `debug` holds back counts as
 * pending, and a `wake()` that failed is not recorded.
 *
 * **Profiler traces** are an object with `traceEvents`, or a bare list of events. Sizes are PyTorch's rounded ones, and
 * streams are not known. A stack is made of the operators and `record_function` ranges around an allocation, and with
 * `with_stack=True` of Python's functions too, each at the line where it is defined. Traces of 2021 give no addresses, so
 * their frees are matched by size.
 *
 * **Logs** need the columns `Action`, `Pointer` and `Size`, or with no header RMM's order:
 * `Thread,Time,Action,Pointer,Size,Stream`, where `Thread` may be absent. Reading one loads the npm package `d3-dsv`.
 * Its reserve is estimated from the addresses used so far.
 *
 * - A log may be among a program's other output, and its rows may have a logger's prefix. Rows that are marked as two
 *   processes', as by `[rank0]` and `[rank1]`, are refused; unmarked ones cannot be told apart.
 * - It may have been through a spreadsheet: any line ends, commas, semicolons or tabs, quotes, grouped digits, any letter
 *   case or column order, blank rows and titles.
 * - A damaged row, or a number that lost digits such as `1.2E+09`, is an error that names its line.
 *
 * ## Limits
 *
 * | Of | Is |
 * | --- | --- |
 * | A log, packed or unpacked | 2 GiB, and 400 times its packed size plus 64 MiB |
 * | A log's lines, other output included | 20 million, of 1 MiB each |
 * | Other output before a log begins | A million lines, and 64 MiB |
 * | Events and streams | 20 million and 4,096 |
 * | A snapshot or a trace | 500 MiB, nested 64 deep |
 * | Lists and dictionaries in either | 24 million in JSON and 8 million in a pickle; an event takes two, and more with stacks |
 *
 * A file is measured before it is parsed, so one past a limit is refused within seconds. Only input from a pipe is read
 * whole first. The page's table and map cover 2 million events around the failure or the peak. Its chart covers all, and
 * marks the last 10,000 failures.
 *
 * @module
 */

import { checkInteger, checkOptions, checkString, show } from "../../util/check.ts";
import type { Snapshot } from "../../observe/snapshot_format.ts";
import { renderReport } from "../report/render.ts";
import { assess, replayCommand } from "./fit.ts";
import { readRecording } from "./read.ts";
import { readSnapshot } from "./snapshot/read.ts";

/**
 * Makes the page.
 *
 * @param source A pool's `snapshot()`, or the bytes of a file, plain or gzipped: a snapshot of gpupool's or PyTorch's,
 * a trace from PyTorch's profiler, or an RMM log, which needs no header and may be among other output.
 * @param options `title` heads the page. `gpu` chooses among the GPUs of a snapshot or a trace; by default it is the
 * one that ran out of memory, or else the busiest.
 */
export async function createReport(
  source: Snapshot | Uint8Array,
  options: { title?: string; gpu?: number } = {},
): Promise<string> {
  checkOptions("createReport()", options, ["title", "gpu"]);
  const { title = "GPU memory", gpu } = options;
  checkString("title", title);
  if (!(source instanceof Uint8Array) && !Array.isArray(source?.segments)) {
    throw new TypeError(`createReport() takes a snapshot or a file's bytes as a Uint8Array, not ${show(source)}`);
  }
  if (gpu !== undefined) checkInteger("gpu", gpu);
  const recording = source instanceof Uint8Array ? await readRecording(source, { gpu }) : readSnapshot(source, gpu);
  const { analysis, fit } = assess(recording, replayCommand("jsr:@gpupool/cuda/cli", "FILE", gpu));
  const named = fit?.command === undefined
    ? fit
    : { ...fit, text: fit.text.replace(/:$/, " this, with the recording's path for FILE:") };
  return renderReport(analysis, { title, notes: recording.notes, fit: named });
}
