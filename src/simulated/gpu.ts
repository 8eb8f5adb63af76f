import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { type Random, seededRandom } from "../random.ts";
import type { SimulatedKernel } from "./kernel.ts";
import { Queue } from "./queue.ts";

export interface GpuOptions {
  memory: number;
  seed: number;
  kernels: Readonly<Record<string, SimulatedKernel>>;
}

/** The state of one simulated GPU. */
export class Gpu {
  readonly ordinal: number;
  readonly total: number;
  readonly random: Random;
  readonly kernels: Readonly<Record<string, SimulatedKernel>>;
  /** The queues with work waiting. */
  readonly busy = new Set<Queue>();
  /** The streams that synchronize with the NULL stream. */
  readonly blocking = new Set<Queue>();
  readonly nullStream: Queue = new Queue(this);
  used = 0;
  captures = 0;
  fault: CudaError | undefined;

  constructor(ordinal: number, options: GpuOptions) {
    this.ordinal = ordinal;
    this.total = options.memory;
    this.random = seededRandom(options.seed);
    this.kernels = options.kernels;
  }

  charge(bytes: number): void {
    if (this.used + bytes > this.total) throw new CudaError(C.cudaErrorMemoryAllocation, "Out of simulated memory");
    this.used += bytes;
  }

  checkHealthy(): void {
    if (this.fault !== undefined) throw this.fault;
  }
}
