import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { type Point, Queue } from "./gpu.ts";
import type { AddressSpace } from "./memory.ts";

/** A place in a capture: after `count` nodes of one stream's branch. */
export interface CapturedPoint {
  readonly capture: Capture;
  readonly branch: number;
  readonly count: number;
}

type Node = (() => void) | CapturedPoint;

interface Branch {
  readonly queue: Queue;
  readonly nodes: Node[];
}

const capturing = new WeakMap<Queue, Capture>();

/** The capture that a queue's work is going into. */
export function captureOf(queue: Queue): Capture | undefined {
  return capturing.get(queue);
}

/** A graph: recorded under CUDA's capture rules, then replayed with its branches running independently. */
export class Capture {
  /** How many runs have been queued, and how many have begun. */
  launches = 0;
  running = 0;
  /** The memory of its copies and fills. */
  readonly copied: { address: number; bytes: number }[] = [];
  readonly #branches: Branch[] = [];
  #invalid = false;
  #ended = false;
  #lastRun: Point | undefined;

  constructor(origin: Queue) {
    this.#join(origin);
    origin.gpu.captures.add(this);
  }

  #join(queue: Queue): void {
    capturing.set(queue, this);
    this.#branches.push({ queue, nodes: [] });
  }

  /** The error for a forbidden call, which spoils the capture. */
  violate(code: number, what: string): CudaError {
    this.#invalid = true;
    return new CudaError(code, `${what} is not permitted during a capture`);
  }

  add(queue: Queue, node: Node): void {
    if (this.#ended) throw new CudaError(C.cudaErrorInvalidValue, "The event's capture has ended");
    if (this.#invalid) throw new CudaError(C.cudaErrorStreamCaptureInvalidated, "The capture was invalidated");
    if (!capturing.has(queue)) this.#join(queue);
    this.#branches[this.point(queue).branch].nodes.push(node);
  }

  point(queue: Queue): CapturedPoint {
    const branch = this.#branches.findIndex((branch) => branch.queue === queue);
    return { capture: this, branch, count: this.#branches[branch].nodes.length };
  }

  end(): void {
    this.#ended = true;
    this.#branches[0].queue.gpu.captures.delete(this);
    for (const { queue } of this.#branches) capturing.delete(queue);
    if (this.#invalid) throw new CudaError(C.cudaErrorStreamCaptureInvalidated, "The capture was invalidated");
    const joined = this.#branches.map(() => 0);
    const visit = (branch: number, count: number): void => {
      const fresh = this.#branches[branch].nodes.slice(joined[branch], count);
      joined[branch] = Math.max(joined[branch], count);
      for (const node of fresh) if (typeof node !== "function") visit(node.branch, node.count);
    };
    visit(0, this.#branches[0].nodes.length);
    if (this.#branches.some(({ nodes }, i) => nodes.slice(joined[i]).some((node) => typeof node === "function"))) {
      throw new CudaError(C.cudaErrorStreamCaptureUnjoined, "A forked stream was not joined before the capture ended");
    }
  }

  /** Queues a run after `start` and after the previous run, and returns its end. */
  run(start: Point, space: AddressSpace): Point {
    const queues = this.#branches.map(() => new Queue(start.queue.gpu));
    const launch = ++this.launches;
    for (const queue of queues) {
      queue.push({
        after: [start, this.#lastRun ?? start],
        run: () => this.running = launch,
      });
    }
    this.#branches.forEach(({ nodes }, branch) => {
      for (const node of nodes) {
        if (typeof node === "function") queues[branch].push({ run: space.asOfNow(node) });
        else queues[branch].push({ after: [{ queue: queues[node.branch], count: node.count + 1 }] });
      }
    });
    queues[0].push({ after: queues.slice(1).map((queue) => queue.end) });
    return this.#lastRun = queues[0].end;
  }
}
