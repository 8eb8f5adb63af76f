import { checkSynchronous } from "../util/check.ts";
import { cleanUpEach } from "../util/each.ts";
import type { Graph, Stream } from "./api.ts";
import type { Context } from "./context.ts";
import { type CapturePoint, type Handle, NULL_STREAM } from "./driver.ts";
import { bringIn, type Evictable } from "./residency.ts";
import { type Fence, type Timeline, unpassed } from "./timeline.ts";

/** What a graph needs of the streams that it is captured from and launched on. */
export interface GraphStream {
  readonly handle: Handle;
  readonly timeline: Timeline;
  readonly current: Timeline;
  /** The open stream of the same device that a caller has named, or that a call on this one's behalf goes to. */
  resolve(named: unknown): GraphStream;
  checkWaitable(action: string): void;
  followUse(fence: Fence): void;
  enterCapture(graph: GpuGraph): void;
  leaveCapture(): void;
}

/** Something that a graph depends on. */
export interface GraphListener {
  /** The captured function has returned. If this throws, the capture fails. */
  captured?(): void;
  /** The program has asked for a run. This may queue work and allocate, as `launching` may not. */
  preparing?(stream: GraphStream): void;
  /** A run is about to be queued. If this throws, none is. */
  launching?(stream: GraphStream): void;
  launched?(): void;
  closed?(): void;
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
  /** The end of its latest run. CUDA orders each run after the one before, on whatever stream. */
  lastRun: Fence | undefined;
  /** How many buffers that its capture has not freed lie over its temporaries. They may need an `insertCopy`. */
  survivors = 0;
  readonly context: Context;
  /** What each launch has to bring back to the GPU. */
  readonly evictables = new Set<Evictable>();
  readonly #origin: GraphStream;
  readonly #listeners: GraphListener[] = [];
  /** The streams in its capture. */
  readonly #members = new Set<GraphStream>();
  /** Outside work that its next run has to follow. */
  #prerequisites: Fence[] = [];
  #executable: Handle | undefined;
  readonly #replaced: Handle[] = [];
  #closedBecause = "";

  private constructor(origin: GraphStream) {
    this.context = origin.timeline.context;
    this.#origin = origin;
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
      for (const listener of this.#listeners) listener.captured?.();
      this.#joinForks();
      begun = false;
      this.#executable = context.call((driver) => driver.endCapture(origin.handle, this.survivors > 0));
    } finally {
      if (begun) this.#abort();
      for (const stream of this.#members) stream.leaveCapture();
      this.#members.clear();
      context.setCapture(undefined);
    }
  }

  #abort(): void {
    const steps = [
      () => this.#joinForks(),
      () => this.#executable = this.context.call((driver) => driver.endCapture(this.#origin.handle)),
      () => this.#destroy(),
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
    this.require(stream.timeline.mark());
    if (this.#members.size === 1) return;
    for (const member of this.#members) member.current.expectFollowers();
  }

  #joinForks(): void {
    for (const stream of this.#members) this.#origin.current.follow(stream.current.now());
  }

  /** Makes a stream wait for a fence of this capture, which brings that stream into the capture. */
  fork(stream: GraphStream, fence: Fence): void {
    if (stream.handle === NULL_STREAM) throw new TypeError("The default stream cannot join a capture");
    this.#enlist(stream);
    try {
      stream.current.follow(fence);
    } catch (error) {
      // CUDA has not taken the stream in, so its work would run at once.
      this.#members.delete(stream);
      stream.leaveCapture();
      throw error;
    }
  }

  require(fence: Fence): void {
    this.#prerequisites = unpassed(this.#prerequisites, [fence]);
  }

  /** The end of all work, its own or earlier, that may touch the memory which it has taken. */
  fences(): Fence[] {
    return unpassed(this.#prerequisites, this.lastRun === undefined ? [] : [this.lastRun]);
  }

  listen(listener: GraphListener): void {
    this.#listeners.push(listener);
  }

  #checkOpen(): Handle {
    if (this.#executable === undefined) throw new TypeError(`The graph is closed${this.#closedBecause}`);
    return this.#executable;
  }

  /** Adds a copy to its later runs. */
  insertCopy(at: CapturePoint, to: number, from: number, bytes: number): void {
    const old = this.#checkOpen();
    this.#executable = this.context.call((driver) => driver.withCopy(old, at, to, from, bytes));
    this.#replaced.push(old);
    // CUDA orders only the runs of one executable.
    if (this.lastRun !== undefined) this.require(this.lastRun);
    this.#destroyReplaced();
  }

  #destroyReplaced(): void {
    while (this.#replaced.length > 0) {
      this.context.release((driver) => driver.destroyGraph(this.#replaced.at(-1)!));
      this.#replaced.pop();
    }
  }

  launch(stream?: Stream): void {
    this.#checkOpen();
    const target = this.#origin.resolve(stream);
    target.checkWaitable("launch a graph on");
    for (const listener of this.#listeners) listener.preparing?.(target);
    if (this.evictables.size > 0) bringIn([...this.evictables]);
    const executable = this.#checkOpen();
    for (const listener of this.#listeners) listener.launching?.(target);
    target.timeline.beginWork();
    for (const fence of this.#prerequisites) target.followUse(fence);
    this.context.call((driver) => driver.launchGraph(executable, target.handle));
    this.#prerequisites = [];
    this.lastRun = target.timeline.now();
    for (const listener of this.#listeners) listener.launched?.();
  }

  /** Closes the graph because something it needs is going. */
  revoke(reason: string): void {
    if (!this.closed) this.#closedBecause = `, because ${reason}`;
    this.close();
  }

  #destroy(): void {
    this.#destroyReplaced();
    const executable = this.#executable;
    if (executable !== undefined) this.context.release((driver) => driver.destroyGraph(executable));
    this.#executable = undefined;
  }

  close(): void {
    if (this.closed) return;
    this.#destroy();
    this.closed = true;
    this.evictables.clear();
    this.context.resources.delete(this);
    cleanUpEach(this.#listeners.splice(0), (listener) => listener.closed?.());
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Graph";
  }
}
