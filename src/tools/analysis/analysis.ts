// A recording's analysis: its peaks, and why it last ran out of memory.
import { diagnose, type Diagnosis } from "./diagnosis.ts";
import { Layout } from "./layout.ts";
import type { AllocationTable } from "./allocation_table.ts";
import { Playback } from "./playback.ts";
import type { Recording } from "./recording.ts";

export interface Analysis {
  readonly table: AllocationTable;
  readonly peakLiveBytes: number;
  /** The first moment at which that much was live. */
  readonly peakMoment: number;
  readonly peakReservedBytes: number;
  /** The diagnosis of the last request that failed. */
  readonly failure?: Diagnosis;
}

export function analyze(recording: Recording): Analysis {
  const playback = new Playback(recording);
  const table = playback.run();
  const last = table.failures.at(-1);
  return { table, ...playback.peaks, failure: last && diagnose(table, last, new Layout(table, last.moment)) };
}
