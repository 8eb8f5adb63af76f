// A recording's headline: its peaks, and why it last ran out of memory.
import { diagnose, type Diagnosis } from "./diagnosis.ts";
import { Layout } from "./layout.ts";
import type { AllocationTable } from "./allocation_table.ts";
import { playBack } from "./playback.ts";
import type { Recording } from "./recording.ts";

export interface Analysis {
  readonly table: AllocationTable;
  readonly peakLiveBytes: number;
  /** The first at which that much was live. */
  readonly peakMoment: number;
  readonly peakReservedBytes: number;
  /** Of the last request that failed. */
  readonly failure?: Diagnosis;
}

export function analyze(recording: Recording): Analysis {
  const table = playBack(recording);
  const { live, reserved } = table.levels;
  const last = table.failures.at(-1);
  let peakMoment = 0;
  let peakReservedBytes = 0;
  for (let moment = 0; moment < live.length; moment++) {
    if (live[moment] > live[peakMoment]) peakMoment = moment;
    peakReservedBytes = Math.max(peakReservedBytes, reserved[moment]);
  }
  const failure = last && diagnose(table, last, new Layout(table, last.moment));
  return { table, peakLiveBytes: live[peakMoment], peakMoment, peakReservedBytes, failure };
}
