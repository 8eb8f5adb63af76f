/**
 * One allocator on one log, as peer_replay.cpp and gpupool.ts print it. A figure that does not apply is 0 or absent.
 */
export interface Result {
  peer: string;
  trace: string;
  /** One pass on a new allocator: its first fifth, each operation after that, and all of it. */
  startMs?: number;
  restNs?: number;
  totalMs?: number;
  /** The most that the GPU lost, over the most bytes live. */
  reserve?: number;
  /** gpupool's: the part of the first fifth and of the rest that was spent in the driver, in a pass of its own. */
  startDriverMs?: number;
  restDriverNs?: number;
  /** The least free GPU memory in which the pass completes, over the most bytes live. */
  fitRatio?: number;
}

export const NAMES: Readonly<Record<string, string>> = {
  "mempool": "gpupool",
  "expandable": "gpupool expandable",
  "torch": "PyTorch",
  "torch-expandable": "PyTorch expandable",
  "cuda-pool": "cudaMallocAsync",
  "up-front": "gpupool up front",
  "rmm-pool": "RMM up front",
};

export function geometricMean(values: readonly number[]): number {
  return Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
}
