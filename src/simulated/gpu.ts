// A simulated GPU and its queues of work.
import { C } from "../../ffi/constants.ts";
import { CudaError, isSticky } from "../../ffi/errors.ts";
import type { Feature } from "../device/driver.ts";
import { type Random, seededRandom } from "../util/random.ts";
import type { SimulatedKernel } from "./kernel.ts";

/** The moment when a queue has run `count` operations. */
export interface Point {
  readonly queue: Queue;
  readonly count: number;
}

export interface Operation {
  readonly after?: readonly Point[];
  readonly run?: () => void;
  /** Bookkeeping rather than work: it happens as soon as its turn comes. */
  readonly instant?: boolean;
}

/** Like a real stream, a queue this deep makes the host wait. */
const MAX_DEPTH = 16384;

export function passed({ queue, count }: Point): boolean {
  return queue.ran >= count;
}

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
  /** What its driver cannot do, as in a virtual GPU. */
  readonly lacks = new Set<Feature>();
  /** Whether `cudaMalloc` goes on past its memory and into the host's, as on Windows. */
  oversubscribes = false;
  #perThreadStream: Queue | undefined;
  /** The most that one memory pool may hold, which on some systems is less than the GPU has. */
  poolCap = Infinity;
  /** The most addresses that may be reserved at one time, as under `ulimit -v`. */
  addressCap = Infinity;
  used = 0;
  /** Memory that it reports as taken, but would give, as the page cache is on a GPU that shares the host's memory. */
  reclaimable = 0;
  /** Whether it says that it shares the host's memory. */
  integrated = false;
  /** The captures under way. */
  readonly captures = new Set<{ violate(code: number, what: string): CudaError }>();
  fault: CudaError | undefined;

  constructor(ordinal: number, options: GpuOptions) {
    this.ordinal = ordinal;
    this.total = options.memory;
    this.random = seededRandom(options.seed);
    this.kernels = options.kernels;
  }

  /** It is made on first use, since it synchronizes with the NULL stream. */
  get perThreadStream(): Queue {
    if (this.#perThreadStream === undefined) this.blocking.add(this.#perThreadStream = new Queue(this));
    return this.#perThreadStream;
  }

  charge(bytes: number): void {
    if (this.used + bytes > this.total && !this.oversubscribes) {
      throw new CudaError(C.cudaErrorMemoryAllocation, "Out of simulated memory");
    }
    this.used += bytes;
  }

  checkHealthy(): void {
    if (this.fault !== undefined) throw this.fault;
  }
}

/** A simulated stream. Its work runs only when someone waits for it. */
export class Queue {
  readonly gpu: Gpu;
  ran = 0;
  /** Its length when a program last polled it for so long that its work ran. As much time has passed for all of that. */
  overdue = 0;
  readonly #waiting = new Map<number, Operation>();

  constructor(gpu: Gpu) {
    this.gpu = gpu;
  }

  get end(): Point {
    return { queue: this, count: this.ran + this.#waiting.size };
  }

  push(operation: Operation): void {
    this.#waiting.set(this.ran + this.#waiting.size, operation);
    this.gpu.busy.add(this);
    this.#runInstant();
    if (this.#waiting.size > MAX_DEPTH) advance([{ queue: this, count: this.ran + MAX_DEPTH / 2 }], this.gpu.random);
  }

  /** What the next operation still waits for. */
  blockers(): Point[] {
    return this.#waiting.get(this.ran)?.after?.filter((point) => !passed(point)) ?? [];
  }

  step(): void {
    this.#runNext();
    this.#runInstant();
  }

  #runInstant(): void {
    while (this.#waiting.get(this.ran)?.instant && this.blockers().length === 0) this.#runNext();
  }

  #runNext(): void {
    const operation = this.#waiting.get(this.ran)!;
    this.#waiting.delete(this.ran++);
    if (this.#waiting.size === 0) this.gpu.busy.delete(this);
    try {
      if (this.gpu.fault === undefined) operation.run?.();
    } catch (cause) {
      this.gpu.fault = isSticky(cause)
        ? cause
        : new CudaError(C.cudaErrorLaunchFailure, `A simulated kernel threw ${cause}`, { cause });
    }
  }
}

/** Runs just the work that these points depend on, in a random order among those that CUDA allows. */
export function advance(points: readonly Point[], random: Random): void {
  const goals = points.filter((point) => !passed(point));
  while (goals.length > 0) {
    const index = random(goals.length);
    const goal = goals[index];
    // Short bursts interleave streams finely, and long ones let one overtake the rest.
    for (let burst = 1 << random(6); burst > 0 && !passed(goal); burst--) {
      const blockers = goal.queue.blockers();
      if (blockers.length === 0) goal.queue.step();
      else {
        goals.push(...blockers.filter((b) => !goals.some((g) => g.queue === b.queue && g.count >= b.count)));
        break;
      }
    }
    if (passed(goal)) goals.splice(index, 1);
  }
}
