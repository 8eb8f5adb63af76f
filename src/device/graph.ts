import type { Graph, Stream } from "./api.ts";
import { checkSynchronous } from "../util/check.ts";
import { cleanUpEach } from "../util/each.ts";
import type { Context } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import type { Fence, Timeline } from "./timeline.ts";

/** What a graph needs of the streams that it is captured from and launched on. */
export interface GraphStream {
  readonly handle: Handle;
  readonly timeline: Timeline;
  /** Checks that a caller's argument is an open stream of the same device. */
  sibling(value: unknown): GraphStream;
  checkWaitable(action: string): void;
  follow(fence: Fence): void;
  enterCapture(graph: GpuGraph): void;
  leaveCapture(): void;
}

export const ADMIT: unique symbol = Symbol("admit");

/** Memory that a capture can be given for its temporaries. */
export interface CaptureMemory {
  /** Hears of a capture that is about to begin. It throws if it cannot serve that one. */
  [ADMIT](graph: GpuGraph): void;
}

/** A CUDA graph, from the start of its capture until it is closed. */
export class GpuGraph implements Graph {
  closed = false;
  /** Whether its capture has succeeded. */
  captured = false;
  /** Once closed, the end of its last run, if it ever ran. */
  lastRun: Fence | undefined;
  readonly context: Context;
  readonly #origin: GraphStream;
  #executable: Handle | undefined;
  #lastStream: GraphStream | undefined;
  #closedBecause = "";
  /** Outside work that the first run has to follow. CUDA orders each later run after the one before. */
  readonly #prerequisites = new Map<Timeline, number>();
  readonly #closeListeners: (() => void)[] = [];
  readonly #launchListeners: ((stream: GraphStream) => void)[] = [];

  // Needed only during the capture.
  readonly #members = new Set<GraphStream>();
  readonly #events: Handle[] = [];
  #finalCheck: (() => void) | undefined;

  private constructor(origin: GraphStream) {
    this.context = origin.timeline.context;
    this.#origin = origin;
  }

  /** The graph that is being captured on a device. */
  static capturedOn({ capture }: Context): GpuGraph | undefined {
    return capture instanceof GpuGraph ? capture : undefined;
  }

  static capture(origin: GraphStream, fn: () => unknown, memory?: CaptureMemory): GpuGraph {
    const graph = new GpuGraph(origin);
    try {
      memory?.[ADMIT](graph);
      graph.#capture(fn);
    } catch (error) {
      graph.close();
      throw error;
    }
    return graph;
  }

  #capture(fn: () => unknown): void {
    const context = this.context;
    const origin = this.#origin;
    let begun = false;
    try {
      this.#enlist(origin);
      context.call((driver) => driver.beginCapture(origin.handle));
      begun = true;
      context.resources.add(this);
      context.setCapture(this);
      checkSynchronous("The function given to capture()", fn());
      if (this.closed) throw new TypeError(`The graph was closed during its capture${this.#closedBecause}`);
      this.#finalCheck?.();
      this.#joinForks();
      begun = false;
      this.#executable = context.call((driver) => driver.endCapture(origin.handle));
      this.captured = true;
    } finally {
      if (begun) this.#abort();
      for (const stream of this.#members) stream.leaveCapture();
      this.#members.clear();
      this.#finalCheck = undefined;
      for (const event of this.#events.splice(0)) context.recycle(event);
      context.setCapture(undefined);
    }
  }

  #abort(): void {
    const steps = [
      () => this.#joinForks(),
      () => this.context.call((driver) => driver.destroyGraph(driver.endCapture(this.#origin.handle))),
    ];
    for (const step of steps) {
      try {
        step();
      } catch {
        // These only echo the failure that is already on its way to the caller.
      }
    }
  }

  #enlist(stream: GraphStream): void {
    stream.enterCapture(this);
    this.#members.add(stream);
    this.require(stream.timeline.fence());
  }

  #joinForks(): void {
    for (const stream of this.#members) if (stream !== this.#origin) this.wait(this.#origin, this.record(stream));
  }

  /** Records an event in the capture. */
  record(stream: GraphStream): Handle {
    const event = this.context.record(stream.handle);
    this.#events.push(event);
    return event;
  }

  /** Makes a stream wait for a captured event, which brings that stream into the capture. */
  wait(stream: GraphStream, event: Handle): void {
    if (stream.timeline.context.capture !== this) {
      throw new TypeError("The event was recorded in a capture that has ended, or on another device");
    }
    if (stream.handle === NULL_STREAM) throw new TypeError("The default stream cannot join a capture");
    if (!this.#members.has(stream)) this.#enlist(stream);
    this.context.call((driver) => driver.waitEvent(stream.handle, event));
  }

  require({ timeline, ticket }: Fence): void {
    if (ticket > (this.#prerequisites.get(timeline) ?? 0)) this.#prerequisites.set(timeline, ticket);
  }

  /** Calls back once the graph is closed and `lastRun` is set. */
  onClose(listener: () => void): void {
    this.#closeListeners.push(listener);
  }

  /** Calls back before each run is queued. If that throws, none is. */
  onLaunch(listener: (stream: GraphStream) => void): void {
    this.#launchListeners.push(listener);
  }

  /** Calls back when the captured function has returned. If that throws, the capture fails. */
  checkAtEnd(check: () => void): void {
    this.#finalCheck = check;
  }

  launch(stream?: Stream): void {
    const executable = this.#executable;
    if (executable === undefined) throw new TypeError(`The graph is closed${this.#closedBecause}`);
    const target = this.#origin.sibling(stream === undefined ? this.#origin : stream);
    target.checkWaitable("launch a graph on");
    for (const listener of this.#launchListeners) listener(target);
    for (const [timeline, ticket] of this.#prerequisites) target.follow({ timeline, ticket });
    this.context.call((driver) => driver.launchGraph(executable, target.handle));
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
    const context = this.context;
    const executable = this.#executable;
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
