/** The share of the small buffers (under 1 MiB) or of the large ones. */
export interface SizeClassStats {
  /** Live bytes, as asked for. */
  requestedBytes: number;
  /** Live bytes, each buffer rounded up to 256. */
  allocatedBytes: number;
  /** Bytes that the pool holds for this class. */
  reservedBytes: number;
  /** Buffers allocated and not yet freed. */
  liveBuffers: number;
}

/** A pool's figures at one moment. Peaks run from its creation, or from `resetPeakStats()`. */
export interface PoolStats {
  /** Live bytes, as asked for. */
  requestedBytes: number;
  /** The highest `requestedBytes`. */
  peakRequestedBytes: number;
  /** Live bytes, each buffer rounded up to 256. */
  allocatedBytes: number;
  /** The highest `allocatedBytes`. */
  peakAllocatedBytes: number;
  /** Bytes that the pool holds: live, pending and free. `limit` caps this. */
  reservedBytes: number;
  /** The highest `reservedBytes`. */
  peakReservedBytes: number;
  /** Bytes that are freed, but still in use by another stream or held by a graph. */
  pendingBytes: number;
  /** The part of `pendingBytes` that open graphs and `graphMemory()` hold. */
  graphBytes: number;
  /** Pinned host memory that the pool keeps for its own copies and for spilling. It is outside `reservedBytes` and `limit`. */
  stagingBytes: number;
  /** The bytes of spillable buffers that are only on the host now. They do not count as requested or allocated. */
  spilledBytes: number;
  /** All the bytes that spilling has copied to the host. What has not been written since it was last there needs none. */
  evictedBytes: number;
  /** All the bytes that it has copied back. */
  restoredBytes: number;
  /** The size of the largest free block, in bytes. */
  largestFreeBlock: number;
  /** Buffers allocated and not yet freed. */
  liveBuffers: number;
  /** Buffers ever allocated. */
  allocations: number;
  /** Requests that ended in `OutOfMemoryError`, or in `null` from `tryAllocate`. */
  failedAllocations: number;
  /** Calls of `allocateAsync` that are waiting now, those of budgets included. */
  waitingAllocations: number;
  /** How often the pool has asked its backend for memory or given some back. */
  backendCalls: number;
  /** How often a free page was mapped at a second address to serve a request. Only for `expandable`. */
  pageMoves?: number;
  /** Buffers under 1 MiB. */
  small: SizeClassStats;
  /** Buffers of 1 MiB and more, and all that are resizable or in graph memory. */
  large: SizeClassStats;
  /**
   * What the GPU has lost: all that CUDA's own pool holds underneath, and the pages of resizable buffers and graph
   * memory. The peak is the sum of those two peaks. Only for `mempool` on a real GPU.
   */
  driver?: { reservedBytes: number; peakReservedBytes: number };
}
