import { RecordingError } from "../analysis/recording.ts";

export interface GpuActivity {
  readonly events: number;
  /** Whether it ran out of memory. */
  readonly failed: boolean;
}

/** Of a file's GPUs, the one that is wanted, or one that ran out of memory, or the busiest. It notes any choice. */
export function chooseGpu(gpus: ReadonlyMap<number, GpuActivity>, wanted: number | undefined, notes: string[]): number {
  const ordinals = [...gpus.keys()].sort((a, b) => a - b);
  const all = `[${ordinals.slice(0, 64)}]`;
  if (wanted !== undefined && !gpus.has(wanted)) throw new RecordingError(`It has no GPU ${wanted}, only ${all}`);
  const ranked = ordinals.map((ordinal) => ({ ordinal, ...gpus.get(ordinal)! }))
    .sort((a, b) => Number(b.failed) - Number(a.failed) || b.events - a.events);
  const gpu = wanted ?? ranked[0]?.ordinal ?? 0;
  if (gpus.size > 1) notes.push(`This is GPU ${gpu} of ${all}; choose another with --gpu.`);
  return gpu;
}
