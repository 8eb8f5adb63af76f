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
 * @module
 */

import { checkInteger, checkOptions, checkString, show } from "../../util/check.ts";
import type { Snapshot } from "../../observe/snapshot_format.ts";
import { renderReport } from "../report/render.ts";
import { assess } from "./fit.ts";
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
  const replay = [
    "deno",
    "run",
    "-A",
    "jsr:@gpupool/cuda/cli",
    "replay",
    "FILE",
    ...gpu === undefined ? [] : ["--gpu", `${gpu}`],
  ];
  const { analysis, fit } = assess(recording, replay);
  const named = fit?.command === undefined
    ? fit
    : { ...fit, text: fit.text.replace(/:$/, " this, with the recording's path for FILE:") };
  return renderReport(analysis, { title, notes: recording.notes, fit: named });
}
