import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { type Handle, NULL_STREAM } from "../device/driver.ts";
import { USUAL_PAGE_BYTES } from "../util/size.ts";
import { captureOf } from "./capture.ts";
import { advance, Gpu, type GpuOptions, type Operation, type Point, type Queue } from "./gpu.ts";
import { AddressSpace } from "./memory.ts";

const PER_THREAD_STREAM: Handle = 2n;

/** Objects by handle. Like CUDA, it gives a destroyed object's handle to the next one. */
export class Handles<T> {
  readonly #kind: string;
  readonly #objects = new Map<Handle, T>();
  readonly #spare: Handle[] = [];

  constructor(kind: string) {
    this.#kind = kind;
  }

  get size(): number {
    return this.#objects.size;
  }

  add(object: T): Handle {
    const handle = this.#spare.pop() ?? BigInt(0x1000 + 16 * this.#objects.size);
    this.#objects.set(handle, object);
    return handle;
  }

  get(handle: Handle): T {
    const object = this.#objects.get(handle);
    if (object !== undefined) return object;
    throw new CudaError(C.cudaErrorInvalidResourceHandle, `0x${handle.toString(16)} is not a simulated ${this.#kind}`);
  }

  remove(handle: Handle): T {
    const object = this.get(handle);
    this.#objects.delete(handle);
    this.#spare.push(handle);
    return object;
  }
}

/** What the parts of the simulated driver share: the GPUs, the current one, their streams and their addresses. */
export class Machine {
  readonly gpus: Gpu[] = [];
  readonly space = new AddressSpace();
  readonly streams = new Handles<{ queue: Queue; id: bigint }>("stream");
  current: Gpu | undefined;
  pageBytes: number = USUAL_PAGE_BYTES;

  /** Plugs in a GPU, and returns its ordinal. */
  addGpu(options: GpuOptions): number {
    return this.gpus.push(new Gpu(this.gpus.length, options)) - 1;
  }

  /** The current GPU, which must be healthy. */
  gpu(): Gpu {
    if (this.current === undefined) throw new CudaError(C.cudaErrorInvalidDevice, "No simulated GPU is current");
    this.current.checkHealthy();
    return this.current;
  }

  /** Stricter than CUDA, which lets some calls take another GPU's objects. */
  checkCurrent(owner: Gpu, what: string): void {
    if (owner === this.gpu()) return;
    const message = `The ${what} is on GPU ${owner.ordinal}, but GPU ${this.gpu().ordinal} is current`;
    throw new CudaError(C.cudaErrorInvalidResourceHandle, message);
  }

  /** Any but the NULL stream. */
  stream(handle: Handle): { queue: Queue; id: bigint } {
    return handle === PER_THREAD_STREAM ? { queue: this.gpu().perThreadStream, id: 0n } : this.streams.get(handle);
  }

  queue(stream: Handle): Queue {
    const gpu = this.gpu();
    if (stream !== NULL_STREAM) {
      const { queue } = this.stream(stream);
      this.checkCurrent(queue.gpu, "stream");
      return queue;
    }
    for (const queue of gpu.blocking) {
      const capture = captureOf(queue);
      if (capture) throw capture.violate(C.cudaErrorStreamCaptureImplicit, "Using the NULL stream");
    }
    return gpu.nullStream;
  }

  /** The stream's queue, for a call that a capture forbids. */
  uncaptured(stream: Handle, what: string): Queue {
    const queue = this.queue(stream);
    const capture = captureOf(queue);
    if (capture) throw capture.violate(C.cudaErrorStreamCaptureUnsupported, what);
    return queue;
  }

  /** Queues an operation, ordering the NULL stream and blocking streams against each other. */
  push(queue: Queue, operation: Operation): void {
    const { nullStream, blocking } = queue.gpu;
    const others = queue === nullStream ? [...blocking] : blocking.has(queue) ? [nullStream] : [];
    if (others.length > 0) queue.push({ after: others.map((other) => other.end), instant: true });
    queue.push(operation);
  }

  /** Queues work, or captures it. */
  submit(stream: Handle, work: () => void): void {
    const queue = this.queue(stream);
    const capture = captureOf(queue);
    if (capture) capture.add(queue, work);
    else this.push(queue, { run: this.space.asOfNow(work) });
  }

  waitFor(points: readonly Point[]): void {
    const gpu = this.gpu();
    advance(points, gpu.random);
    gpu.checkHealthy();
  }

  /** Waits for all work on the current GPU, in the way that spoils every capture. */
  synchronize(): void {
    const { captures } = this.gpu();
    const [error] = Array.from(
      captures,
      (capture) => capture.violate(C.cudaErrorStreamCaptureUnsupported, "Synchronizing the device"),
    );
    if (error !== undefined) throw error;
    this.waitForAll();
  }

  waitForAll(): void {
    this.waitFor([...this.gpu().busy].map((queue) => queue.end));
  }
}
