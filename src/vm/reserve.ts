import { C } from "../../ffi/constants.ts";
import { hasCode } from "../../ffi/errors.ts";

export type ReserveChange = "segment_alloc" | "segment_free" | "segment_map" | "segment_unmap";

/** Some addresses. */
export interface Span {
  readonly address: number;
  readonly bytes: number;
}

/** Something that the driver would not give, although the limit and the GPU seemed to have room. */
export interface Refusal {
  readonly what: "memory" | "addresses";
  readonly bytes: number;
}

/** Counts the bytes that a pool holds, against its limit and against what the GPU has left. */
export class Reserve {
  limit: number;
  bytes = 0;
  peakBytes = 0;
  backendCalls = 0;
  /** The most that the pool could hold, when the GPU was last asked. */
  ceiling: number;
  /** The latest in the present request. */
  refusal: Refusal | undefined;
  /** Whether the present request may take CUDA's pool past its cap. */
  pastCap = false;
  /** Hears where memory comes and goes, if anyone keeps a history. */
  onChange: ((change: ReserveChange, address: number, bytes: number) => void) | undefined;
  /** The most that the driver could give now. Asking takes about 10 µs, where a refusal can take seconds. */
  readonly #availableBytes: () => number;

  constructor(limit: number, availableBytes: () => number) {
    this.limit = this.ceiling = limit;
    this.#availableBytes = availableBytes;
  }

  /** How many more bytes the limit allows. */
  get room(): number {
    return this.limit - this.bytes;
  }

  /** Whether it is the GPU, and not the limit, that last kept it from growing. */
  get gpuIsFull(): boolean {
    return this.ceiling < this.limit || this.refusal !== undefined;
  }

  /** How many more bytes the limit and the GPU allow. It asks the driver. */
  measureRoom(): number {
    this.ceiling = Math.min(this.limit, this.bytes + this.#availableBytes());
    return this.ceiling - this.bytes;
  }

  setLimit(limit: number): void {
    this.ceiling = Math.min(limit, this.bytes + this.#availableBytes());
    this.limit = limit;
  }

  add(bytes: number): void {
    this.bytes += bytes;
    this.peakBytes = Math.max(this.peakBytes, this.bytes);
  }

  /** Runs backend calls. If the driver is out of what they ask for, notes that and returns undefined. */
  attempt<T>(request: Refusal, calls: () => T): T | undefined {
    try {
      return calls();
    } catch (error) {
      if (!hasCode(error, C.cudaErrorMemoryAllocation)) throw error;
      this.refusal = request;
      return undefined;
    }
  }
}
