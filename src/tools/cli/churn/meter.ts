import { clockCost } from "../../../util/timing.ts";
import type { Allocator, Tensor } from "./allocators.ts";

/** Times an allocator's calls, and counts the bytes asked of it. */
export class Meter {
  allocations = 0;
  peakBytes = 0;
  readonly #allocator: Allocator;
  readonly #clockCost = clockCost();
  #bytes = 0;
  #milliseconds = 0;

  constructor(allocator: Allocator) {
    this.#allocator = allocator;
  }

  allocate(bytes: number, kind: "activation" | "lasting" = "activation"): Tensor {
    const allocator = this.#allocator;
    const start = performance.now();
    const tensor = kind === "activation" && allocator.allocateActivation?.(bytes) || allocator.allocate(bytes);
    this.#milliseconds += performance.now() - start - this.#clockCost;
    this.allocations++;
    this.peakBytes = Math.max(this.peakBytes, this.#bytes += bytes);
    return tensor;
  }

  free(...tensors: Tensor[]): void {
    for (const tensor of tensors) {
      const start = performance.now();
      tensor.free();
      this.#milliseconds += performance.now() - start - this.#clockCost;
      this.#bytes -= tensor.byteLength;
    }
  }

  /** The milliseconds spent in the allocator since the last call. */
  lap(): number {
    const milliseconds = Math.max(0, this.#milliseconds);
    this.#milliseconds = 0;
    return milliseconds;
  }
}
