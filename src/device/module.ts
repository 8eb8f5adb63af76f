import { C } from "../../ffi/constants.ts";
import { CudaError, hasCode } from "../../ffi/errors.ts";
import { show } from "../util/check.ts";
import { SweptSet } from "../util/swept_set.ts";
import type { Kernel, KernelParameter, Module } from "./api.ts";
import type { Handle } from "./driver.ts";
import type { GpuGraph } from "./graph.ts";
import type { ModuleImage } from "./image.ts";
import { GpuKernel, type KernelModule } from "./kernel.ts";
import { checkParameter, nameOf, sizeOf } from "./parameters.ts";
import type { DeclaredKernels } from "./ptx.ts";
import type { Release } from "./release_queue.ts";
import type { GpuStream, Streams } from "./stream.ts";
import type { Timeline } from "./timeline.ts";

function checkSizes(name: string, parameters: readonly KernelParameter[], actual: number[] | undefined): void {
  const sizes = parameters.map(sizeOf);
  if (actual === undefined || `${actual}` === `${sizes}`) return;
  throw new TypeError(
    `Kernel "${name}" takes parameters of [${actual.join(", ")}] bytes, ` +
      `but [${parameters.map(nameOf).join(", ")}] are [${sizes.join(", ")}]`,
  );
}

export class GpuModule implements Module, KernelModule {
  readonly streams: Streams;
  readonly #declared: DeclaredKernels | undefined;
  #handle: Handle | undefined;
  /** Open graphs that run this code. */
  readonly #graphs = new Set<GpuGraph>();
  /** Other libraries' streams that have run it. Closing does not touch those, and unloads once they are seen to finish. */
  readonly #foreignStreams = new SweptSet<Timeline>((timeline) => timeline.hasPassed(timeline.nextValue));
  #unloading: Release | undefined;
  #closed = false;

  constructor(streams: Streams, image: ModuleImage) {
    this.#declared = image.kernels;
    this.streams = streams;
    this.#handle = streams.context.call((driver) => driver.loadModule(image));
    streams.context.resources.add(this);
  }

  kernel<const P extends readonly KernelParameter[]>(name: string, parameters: P): Kernel<P> {
    this.#checkOpen();
    if (typeof name !== "string") throw new TypeError(`A kernel's name must be a string, not ${show(name)}`);
    if (!Array.isArray(parameters)) {
      throw new TypeError(`Kernel "${name}" needs an array of parameter types, not ${show(parameters)}`);
    }
    const checked = Array.from(parameters, checkParameter);
    try {
      return this.streams.context.call((driver) => {
        const kernel = driver.getKernel(this.#handle!, name, checked);
        checkSizes(name, checked, this.#declared?.get(name)?.sizes ?? kernel.askSizes?.());
        return new GpuKernel(this, name, checked, kernel);
      });
    } catch (cause) {
      if (!hasCode(cause, C.cudaErrorSymbolNotFound)) throw cause;
      throw new CudaError(cause.code, `The module has no kernel "${name}"; is it declared extern "C"?`, { cause });
    }
  }

  useOn(stream: GpuStream): void {
    this.#checkOpen();
    if (stream.foreign !== undefined) this.#foreignStreams.add(stream.timeline);
    const graph = stream.graph;
    if (graph === undefined || this.#graphs.has(graph)) return;
    this.#graphs.add(graph);
    graph.listen({
      launching: ({ timeline }) => timeline.foreign && this.#foreignStreams.add(timeline),
      closed: () => {
        this.#graphs.delete(graph);
        if (this.#closed) this.close();
      },
    });
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError("The module is closed");
  }

  close(): void {
    const { context } = this.streams;
    const handle = this.#handle;
    this.#closed = true;
    if (handle === undefined || context.closed || this.#graphs.size > 0) return;
    // Unloading waits for the whole GPU, which is never done during a capture.
    if (context.capture !== undefined) return;
    context.ignoringFault(() => context.drainOwn());
    const { releases } = this.streams;
    this.#unloading ??= releases.add([...this.#foreignStreams].map((timeline) => timeline.now()), () => {
      context.release((driver) => driver.unloadModule(handle));
      this.#handle = undefined;
    });
    context.resources.delete(this);
    releases.poll({ closing: true });
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
