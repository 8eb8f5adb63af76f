import { C } from "../../ffi/constants.ts";
import { CudaError, hasCode } from "../../ffi/errors.ts";
import { checkChoice, show } from "../check.ts";
import type { Kernel, Module, ParameterType } from "./api.ts";
import { PARAMETER_BYTES } from "./arguments.ts";
import type { Handle } from "./driver.ts";
import type { GpuGraph } from "./graph.ts";
import { terminatedImage } from "./image.ts";
import { GpuKernel } from "./kernel.ts";
import type { GpuStream } from "./stream.ts";
import type { StreamTable } from "./stream_table.ts";

export class GpuModule implements Module {
  readonly streams: StreamTable;
  #handle: Handle | undefined;
  /** Open graphs that run this code. */
  readonly #graphs = new Set<GpuGraph>();
  #closed = false;

  constructor(streams: StreamTable, image: string | Uint8Array) {
    const bytes = terminatedImage(image);
    this.streams = streams;
    this.#handle = streams.context.call((driver) => driver.loadModule(bytes));
    streams.context.resources.add(this);
  }

  kernel<const P extends readonly ParameterType[]>(name: string, parameters: P): Kernel<P> {
    this.#checkOpen();
    if (typeof name !== "string") throw new TypeError(`A kernel's name must be a string, not ${show(name)}`);
    if (!Array.isArray(parameters)) {
      throw new TypeError(`Kernel "${name}" needs an array of parameter types, not ${show(parameters)}`);
    }
    for (const type of parameters) checkChoice("A parameter's type", type, Object.keys(PARAMETER_BYTES));
    try {
      const kernel = this.streams.context.call((driver) => driver.getKernel(this.#handle!, name, parameters));
      return new GpuKernel(this, name, parameters, kernel);
    } catch (cause) {
      if (!hasCode(cause, C.cudaErrorSymbolNotFound)) throw cause;
      throw new CudaError(cause.code, `The module has no kernel "${name}"; is it declared extern "C"?`, { cause });
    }
  }

  useOn(stream: GpuStream): void {
    this.#checkOpen();
    const graph = stream.graph;
    if (graph === undefined || this.#graphs.has(graph)) return;
    this.#graphs.add(graph);
    graph.onClose(() => {
      this.#graphs.delete(graph);
      if (this.#closed) this.close();
    });
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError("The module is closed");
  }

  close(): void {
    const { context } = this.streams, handle = this.#handle;
    this.#closed = true;
    // Unloading waits for the whole GPU, so during a capture it is left to the device's close.
    if (handle === undefined || this.#graphs.size > 0 || context.capture !== undefined) return;
    context.ignoringFault(() => context.drain());
    context.release((driver) => driver.unloadModule(handle));
    this.#handle = undefined;
    context.resources.delete(this);
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
