/** A pool could not serve a request, though it tried everything that could help. */
export class OutOfMemoryError extends Error {
  /** Always `"OutOfMemoryError"`. */
  override readonly name = "OutOfMemoryError";
  /**
   * What stood in the way. `"other-process"` covers all GPU memory that is not this pool's, and `"limit"` the limits of
   * the driver and the process too.
   */
  readonly reason: "limit" | "fragmentation" | "live-data" | "other-process";
  /** The size of the failed request. */
  readonly requestedBytes: number;
  /** The pool's live bytes. */
  readonly liveBytes: number;
  /** Freed bytes that open graphs hold. */
  readonly pendingBytes: number;
  /** The bytes that the pool holds. */
  readonly reservedBytes: number;
  /** The largest free block that the request could have used, in bytes. */
  readonly largestFreeBlock: number;
  /** The GPU's free memory. */
  readonly deviceFreeBytes: number;
  /** The pool's limit, or `Infinity`. */
  readonly limit: number;

  /** Makes an error from its figures. */
  constructor(message: string, figures: Omit<OutOfMemoryError, keyof Error>) {
    super(message);
    this.reason = figures.reason;
    this.requestedBytes = figures.requestedBytes;
    this.liveBytes = figures.liveBytes;
    this.pendingBytes = figures.pendingBytes;
    this.reservedBytes = figures.reservedBytes;
    this.largestFreeBlock = figures.largestFreeBlock;
    this.deviceFreeBytes = figures.deviceFreeBytes;
    this.limit = figures.limit;
  }
}
