import { RecordingError } from "../analysis/recording.ts";

export interface GpuActivity {
  readonly gpu: number;
  readonly events: number;
  /** Whether it ran out of memory. */
  readonly failed: boolean;
}

/** Chooses the GPU that is wanted, or else one that ran out of memory, or else the busiest. */
export function chooseGpu(gpus: readonly GpuActivity[], wanted: number | undefined, notes: string[]): number {
  const ordinals = gpus.map(({ gpu }) => gpu).sort((a, b) => a - b);
  const all = `[${ordinals.slice(0, 64)}]`;
  if (wanted !== undefined && !ordinals.includes(wanted)) {
    throw new RecordingError(`It has no GPU ${wanted}, only ${all}`);
  }
  const [best] = gpus.toSorted((a, b) => Number(b.failed) - Number(a.failed) || b.events - a.events || a.gpu - b.gpu);
  const gpu = wanted ?? best?.gpu ?? 0;
  if (gpus.length > 1) notes.push(`This is GPU ${gpu} of ${all}; choose another with --gpu.`);
  return gpu;
}
