import type { Graph, Stream } from "./api.ts";
import { checkSynchronous } from "../check.ts";
import { cleanUpEach } from "../each.ts";
import type { Context } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import type { Position } from "./event.ts";
import type { GpuStream } from "./stream.ts";
import type { Fence, Timeline } from "./timeline.ts";

/** A CUDA graph, from the start of its capture until it is closed. */
export class GpuGraph implements Graph {
  closed = false;
  /** Once closed, the end of its last run, if it ever ran. */
  lastRun: Fence | undefined;
  readonly #context: Context;
  readonly #origin: GpuStream;
  #executable: Handle | undefined;
  #lastStream: GpuStream | undefined;
  #closedBecause = "";
  /** Outside work that the first run has to follow. CUDA orders each later run after the one before. */
  readonly #prerequisites = new Map<Timeline, number>();
  readonly #closeListeners: (() => void)[] = [];

  // Needed only during the capture.
  readonly #members = new Map<GpuStream, GpuStream["seen"]>();
  readonly #events: Handle[] = [];

  private constructor(origin: GpuStream) {
    this.#context = origin.context;
    this.#origin = origin;
  }

  static capture(origin: GpuStream, fn: () => unknown): GpuGraph {
    const graph = new GpuGraph(origin);
    try {
      graph.#capture(fn);
    } catch (error) {
      graph.close();
      throw error;
    }
    return graph;
  }

  #capture(fn: () => unknown): void {
    const context = this.#context, origin = this.#origin;
    let begun = false;
    try {
      this.#enlist(origin);
      context.call((driver) => driver.beginCapture(origin.handle));
      begun = true;
      context.resources.add(this);
      context.capture = this;
      context.notify();
      checkSynchronous("The function given to capture()", fn());
      if (this.closed) throw new TypeError(`The graph was closed during its capture${this.#closedBecause}`);
      this.#joinForks();
      begun = false;
      this.#executable = context.call((driver) => driver.endCapture(origin.handle));
    } finally {
      if (begun) this.#abort();
      for (const [stream, seen] of this.#members) {
        stream.graph = undefined;
        stream.seen = seen;
        stream.timeline.thaw();
      }
      this.#members.clear();
      origin.table.default.timeline.thaw();
      for (const event of this.#events.splice(0)) context.recycle(event);
      context.capture = undefined;
      context.notify();
    }
  }

  #abort(): void {
    const steps = [
      () => this.#joinForks(),
      () => this.#context.call((driver) => driver.destroyGraph(driver.endCapture(this.#origin.handle))),
    ];
    for (const step of steps) {
      try {
        step();
      } catch {
        // These only echo the failure that is already on its way to the caller.
      }
    }
  }

  #enlist(stream: GpuStream): void {
    // While a blocking stream captures, even a query of the default stream is an error.
    if (stream.foreign?.blocking) stream.table.default.timeline.freeze();
    stream.timeline.freeze();
    this.require(stream.timeline.fence());
    // Waits inside the graph order nothing outside it.
    this.#members.set(stream, stream.seen);
    stream.seen = new WeakMap();
    stream.graph = this;
  }

  #joinForks(): void {
    for (const stream of this.#members.keys()) if (stream !== this.#origin) this.#origin.wait(stream.record());
  }

  record(stream: GpuStream): Position {
    const event = this.#context.record(stream.handle);
    this.#events.push(event);
    return { graph: this, event };
  }

  /** Makes a stream wait for a captured event, which brings that stream into the capture. */
  wait(stream: GpuStream, event: Handle): void {
    if (stream.context.capture !== this) {
      throw new TypeError("The event was recorded in a capture that has ended, or on another device");
    }
    if (stream.handle === NULL_STREAM) throw new TypeError("The default stream cannot join a capture");
    if (stream.graph === undefined) this.#enlist(stream);
    this.#context.call((driver) => driver.waitEvent(stream.handle, event));
  }

  require({ timeline, ticket }: Fence): void {
    if (ticket > (this.#prerequisites.get(timeline) ?? 0)) this.#prerequisites.set(timeline, ticket);
  }

  /** Calls back once the graph is closed and `lastRun` is set. */
  onClose(listener: () => void): void {
    this.#closeListeners.push(listener);
  }

  launch(stream: Stream = this.#origin): void {
    const executable = this.#executable;
    if (executable === undefined) throw new TypeError(`The graph is closed${this.#closedBecause}`);
    const target = this.#origin.table.check(stream);
    target.checkWaitable("launch a graph on");
    for (const [timeline, ticket] of this.#prerequisites) target.follow({ timeline, ticket });
    this.#context.call((driver) => driver.launchGraph(executable, target.handle));
    this.#prerequisites.clear();
    this.#lastStream = target;
  }

  /** The end of the runs queued so far. */
  runsSoFar(): Fence | undefined {
    return this.closed ? this.lastRun : this.#lastStream?.timeline.fence();
  }

  /** Closes the graph because something it needs is going. */
  revoke(reason: string): void {
    if (!this.closed) this.#closedBecause = `, because ${reason}`;
    this.close();
  }

  close(): void {
    if (this.closed) return;
    const context = this.#context, executable = this.#executable;
    context.ignoringFault(() => this.lastRun = this.#lastStream?.timeline.partingFence());
    if (executable !== undefined) context.release((driver) => driver.destroyGraph(executable));
    this.#executable = undefined;
    this.closed = true;
    context.resources.delete(this);
    cleanUpEach(this.#closeListeners.splice(0), (listener) => listener());
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Graph";
  }
}
