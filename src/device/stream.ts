import { checkBoolean, checkNoMore, checkOptions, show } from "../util/check.ts";
import type { CaptureOptions, Event, Graph, Stream } from "./api.ts";
import type { Context } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import { GpuEvent } from "./event.ts";
import { ADMIT, type CaptureMemory, GpuGraph, type GraphStream } from "./graph.ts";
import type { ReleaseQueue } from "./release_queue.ts";
import { Stopwatch } from "./stopwatch.ts";
import { type Fence, Timeline } from "./timeline.ts";

/** What is known of another library's stream. */
export interface Foreign {
  /** Whether it synchronizes with the default stream. */
  readonly blocking: boolean;
  readonly id: bigint | undefined;
}

export const ORDER: unique symbol = Symbol("order");

/** An event that is on no timeline of this process. */
export interface OutsideEvent {
  /** Makes a stream wait for it. */
  [ORDER](stream: GpuStream): void;
}

/** What a stream needs of its device's table of streams. */
export interface Streams {
  readonly context: Context;
  readonly default: GpuStream;
  /** The device's own deferred clean-ups. */
  readonly releases: ReleaseQueue;
  /** Those of closed shared events. Unlike unloading a module they never block, so any call may run them. */
  readonly eventReleases: ReleaseQueue;
  /** The stream whose `capture` is running, which takes the calls that name none. */
  capturing: GpuStream | undefined;
  /** Whether the program has several streams in use. With one, no use need be told from another. */
  readonly concurrent: boolean;
  /** Checks that a caller's argument is an open stream of this device. */
  check(value: unknown): GpuStream;
  describe(handle: Handle): Foreign;
  noteInUse(stream: GpuStream): void;
  remove(stream: GpuStream): void;
}

function wantsTiming(options: { timing?: boolean }): boolean {
  if (typeof options !== "object" || options instanceof GpuEvent || ORDER in (options ?? {})) {
    checkNoMore("record() takes no event or flags (it returns a new event), only { timing }", [options]);
  }
  checkOptions("record()", options, ["timing"]);
  return checkBoolean("timing", options.timing ?? false);
}

export class GpuStream implements Stream, GraphStream {
  readonly context: Context;
  readonly table: Streams;
  readonly handle: Handle;
  /** A small number that no other open stream of the device has, so that pools can index by it. */
  readonly slot: number;
  foreign: Foreign | undefined;
  readonly timeline: Timeline;
  /** Where its work is going: its timeline, or in a capture its branch of that. */
  current: Timeline;
  /** The graph that this stream's work is going into. */
  graph: GpuGraph | undefined = undefined;
  /** Whether the program has created it, or has queued work on it. */
  inUse = false;
  closed = false;
  #pointer: Deno.PointerValue = null;

  constructor(table: Streams, handle: Handle, slot: number, foreign?: Foreign) {
    this.context = table.context;
    this.table = table;
    this.handle = handle;
    this.slot = slot;
    this.foreign = foreign;
    this.timeline = new Timeline(table.context, handle, { verify: foreign && (() => this.#verify()) });
    this.current = this.timeline;
  }

  /** The stream for a call on one of this stream's buffers or graphs: the one named, the capturing one, or this. */
  resolve(named: unknown): GpuStream {
    if (named !== undefined) return this.table.check(named);
    if (this.graph === undefined && this.table.capturing !== undefined) return this.table.capturing;
    this.context.checkOpen();
    if (this.closed) throw new TypeError("The buffer's or graph's stream is closed; pass an open one as { stream }");
    return this;
  }

  /** Call it before noting the use of new work's one buffer, and queue that work straight afterwards. */
  beginWork(): void {
    if (!this.inUse) this.table.noteInUse(this);
    this.current.beginWork();
  }

  /**
   * The same for work with several buffers. Waiting for a later one can record an event here, which the earlier ones would
   * take for the end of this work. So then they are all noted again.
   */
  noteUses<T>(note: () => T): T {
    this.beginWork();
    const { stamp } = this.current;
    const result = note();
    return this.current.stamp === stamp ? result : note();
  }

  checkOpen(): void {
    this.context.checkOpen();
    if (this.closed) throw new TypeError("The stream is closed");
  }

  /** Checks that the host may wait for this stream. */
  checkWaitable(action: string): void {
    this.checkOpen();
    if (this.graph !== undefined) throw new TypeError(`Cannot ${action} a stream that is being captured`);
  }

  get pointer(): Deno.PointerValue {
    this.checkOpen();
    return this.handle === NULL_STREAM ? null : this.#pointer ??= Deno.UnsafePointer.create(this.handle);
  }

  record(options?: { timing?: boolean }): GpuEvent {
    const timed = options !== undefined && wantsTiming(options);
    if (timed) this.checkWaitable("time");
    else this.checkOpen();
    // The reading comes first, so that it has passed when the fence has.
    const reading = timed ? Stopwatch.of(this.context).record(this.handle, this.timeline) : undefined;
    return new GpuEvent(this.current.mark(), reading);
  }

  wait(event: Event): void {
    this.checkOpen();
    if (!(event instanceof GpuEvent)) {
      const outside = event as Partial<OutsideEvent> | undefined;
      if (outside?.[ORDER] === undefined) throw new TypeError(`Expected an Event, not ${show(event)}`);
      return outside[ORDER](this);
    }
    const { timeline } = event.fence;
    if (timeline.context.driver !== this.context.driver) {
      throw new TypeError("Cannot mix a simulated device's events or buffers with a real one's");
    }
    if (timeline.captured && (timeline.ended || timeline.context !== this.context)) {
      throw new TypeError("The event was recorded in a capture that has ended, or on another device");
    }
    if (timeline.captured && this.graph === undefined) (this.context.capture as GpuGraph).fork(this, event.fence);
    else this.follow(event.fence);
  }

  /**
   * Orders this stream's later work after a fence, and returns whether that took a wait. A capture cannot wait for work
   * outside it, so its first run does.
   */
  follow(fence: Fence): boolean {
    if (this.graph === undefined || fence.timeline.captured) return this.current.follow(fence);
    this.graph.require(fence);
    return false;
  }

  /**
   * The same for a wait that the program has left to gpupool. Say that uploads are queued eight chunks ahead of their
   * kernels. An event that is recorded only now covers all eight, so from here on each upload gets its own. And a
   * download will want the previous chunk's kernels alone, so those get one before this stream waits.
   */
  followUse(fence: Fence): void {
    if (fence.work !== fence.timeline.work && this.graph === undefined && !this.current.follows(fence)) {
      fence.timeline.expectFollowers();
      this.current.closeEarlierWork();
    }
    this.follow(fence);
  }

  synchronize(): void {
    this.checkWaitable("synchronize");
    this.timeline.wait(this.timeline.now().value);
    if (this.table.eventReleases.size > 0) this.table.eventReleases.poll();
    this.context.deferredFrees?.collect();
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    this.checkWaitable("wait for");
    await this.timeline.done(this.timeline.now().value);
  }

  capture(fn: () => unknown, options: CaptureOptions = {}): Graph {
    this.checkOpen();
    if (typeof fn !== "function") throw new TypeError(`capture() takes a function, not ${show(fn)}`);
    if (this.handle === NULL_STREAM) {
      throw new TypeError("CUDA cannot capture the default stream; use one from device.createStream()");
    }
    checkOptions("capture()", options, ["memory"]);
    const memory = options.memory as CaptureMemory | undefined;
    if (memory !== undefined && memory?.[ADMIT] === undefined) {
      throw new TypeError(`memory must come from pool.graphMemory(), not be ${show(memory)}`);
    }
    this.context.checkNotCapturing("begin another capture");
    this.table.capturing = this;
    try {
      return GpuGraph.capture(this, fn, memory);
    } finally {
      this.table.capturing = undefined;
    }
  }

  enterCapture(graph: GpuGraph): void {
    try {
      // While a blocking stream captures, even a query of the default stream is an error.
      if (this.foreign?.blocking) this.table.default.timeline.freeze();
      this.timeline.freeze();
    } catch (error) {
      if (this.context.capture === undefined) this.table.default.timeline.thaw();
      throw error;
    }
    this.current = new Timeline(this.context, this.handle, { captured: true });
    this.graph = graph;
  }

  leaveCapture(): void {
    this.graph = undefined;
    this.current.abandon();
    this.current = this.timeline;
    this.timeline.thaw();
    if (this.foreign?.blocking) this.table.default.timeline.thaw();
  }

  /** Notices that a wrapped stream's handle now names a new stream. */
  #verify(): void {
    const id = this.foreign?.id;
    if (id === undefined || this.graph !== undefined) return;
    if (this.context.call((driver) => driver.streamId(this.handle)) !== id) this.retire();
  }

  /** Its handle is being wrapped again, and may name a new stream. */
  wrapAgain(): void {
    if (this.foreign === undefined || this.graph !== undefined) return;
    if (this.foreign.id !== undefined) return this.#verify();
    // An old driver cannot tell. With nothing left to run, this wrapper can serve either.
    this.context.waitForAll();
    this.foreign = this.table.describe(this.handle);
  }

  /** Closes a wrapper whose stream is gone. Only a device-wide wait can cover its work. */
  retire(): void {
    this.context.waitForAll();
    this.timeline.abandon();
    this.#forget();
  }

  close(): void {
    if (this.closed || this.context.closed || this.handle === NULL_STREAM) return;
    this.checkWaitable("close");
    this.context.ignoringFault(() => this.timeline.cover());
    if (this.foreign === undefined) this.context.release((driver) => driver.destroyStream(this.handle));
    // Not before: if destroying fails, the stream stays open, and its timeline has to follow its work.
    this.timeline.end();
    this.#forget();
  }

  #forget(): void {
    if (this.closed) return;
    this.closed = true;
    this.table.remove(this);
    for (const listener of this.context.listeners) listener.streamClosed(this.slot);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Stream";
  }

  [Symbol.for("Deno.customInspect")](): string {
    return `Stream { 0x${this.handle.toString(16)}${this.closed ? ", closed" : ""} }`;
  }
}
