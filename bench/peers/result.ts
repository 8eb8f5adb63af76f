/**
 * One allocator on one log, as peer_replay.cpp and gpupool.ts print it. A figure that does not apply is 0 or absent.
 */
export interface Result {
  peer: string;
  trace: string;
  peakLive: number;
  /** After the first pass, and after the last of at least 50. */
  peakReserved: number;
  finalReserved: number;
  firstPassMs: number;
  warmNsPerOp: number;
  /** Over passes 2 to 8. */
  earlyNsPerOp: number;
  callsPer100?: number;
  /** Warm, reading each buffer's `pointer`. */
  pointerNsPerOp?: number;
  /** The least free GPU memory in which six passes complete, over peak live bytes, and the time of the sixth. */
  fitRatio?: number;
  tightPassMs?: number;
  /** The sixth pass under a `limit` of 1.015, 1.03 and 1.3 times peak live bytes, if it completes. */
  msAt1015?: number;
  msAt103?: number;
  msAt13?: number;
}

export const NAMES: Readonly<Record<string, string>> = {
  "mempool": "gpupool",
  "expandable": "gpupool expandable",
  "rmm-pool": "RMM pool",
  "torch": "PyTorch",
  "torch-expandable": "PyTorch expandable",
  "cuda-pool": "cudaMallocAsync",
};

export function geometricMean(values: readonly number[]): number {
  return Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
}
