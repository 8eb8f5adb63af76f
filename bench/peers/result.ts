/**
 * One allocator on one log, as peer_replay.cpp and gpupool.ts print it. A figure that does not apply is 0 or absent.
 */
export interface Result {
  peer: string;
  trace: string;
  peakLive: number;
  /** After the first pass, and after the last. */
  peakReserved: number;
  finalReserved: number;
  firstPassMs: number;
  warmNsPerOp: number;
  /** Over passes 2 to 8. */
  earlyNsPerOp: number;
  callsPer100?: number;
  /** The least free GPU memory in which the log completes, over its peak live bytes, and a warm pass in that much. */
  fitRatio?: number;
  tightPassMs?: number;
  /** The same through `limit`, and a warm pass under a limit of 1.02 times the peak. */
  limitRatio?: number;
  limitedPassMs?: number;
  limitedPageMoves?: number;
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
