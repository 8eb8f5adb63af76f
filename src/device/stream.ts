import { checkBoolean, checkNoMore, checkOptions, show } from "../util/check.ts";
import type { CaptureOptions, Event, Graph, Stream } from "./api.ts";
import type { Context } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import { GpuEvent } from "./event.ts";
import { ADMIT, type CaptureMemory, GpuGraph, type GraphStream } from "./graph.ts";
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
  /** Checks that a caller's argument is an open stream of this device. */
  check(value: unknown): GpuStream;
  describe(handle: Handle): Foreign;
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
  /** Counts recorded events. A buffer notes it when allocated, to tell later which events come after that. */
  clock = 0;
  /** The graph that this stream's work is going into. */
  graph: GpuGraph | undefined = undefined;
  closed = false;
  /** For each other stream, the time of its latest event that this one has waited for. */
  readonly #seenOutside = new WeakMap<Timeline, number>();
  /** The same during a capture, whose waits order nothing outside it. Here waits through a third stream count too. */
  #seenInCapture: Map<Timeline, number> | undefined;
  #pointer: Deno.PointerValue = null;

  constructor(table: Streams, handle: Handle, slot: number, foreign?: Foreign) {
    this.context = table.context;
    this.table = table;
    this.handle = handle;
    this.slot = slot;
    this.foreign = foreign;
    this.timeline = new Timeline(table.context, handle, foreign && (() => this.#verify()));
  }

  /** This stream, for work on its buffers that names no other. */
  implied(): this {
    if (this.closed) throw new TypeError("The buffer's stream is closed; pass an open one as { stream }");
    return this;
  }

  sibling(value: unknown): GpuStream {
    return this.table.check(value);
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
    // The reading comes first, so that it has passed when the ticket has.
    const { graph } = this;
    const reading = timed ? Stopwatch.of(this.context).record(this.handle) : undefined;
    const position = graph === undefined
      ? this.timeline.mark()
      : { graph, event: graph.record(this), seen: new Map(this.#seenInCapture) };
    // The clock stays a small integer: past the top, streams merely wait more often than they must.
    if (this.clock < 2 ** 30) this.clock++;
    return new GpuEvent(this.timeline, this.clock, position, reading);
  }

  wait(event: Event): void {
    this.checkOpen();
    if (!(event instanceof GpuEvent)) {
      const outside = event as Partial<OutsideEvent> | undefined;
      if (outside?.[ORDER] === undefined) throw new TypeError(`Expected an Event, not ${show(event)}`);
      return outside[ORDER](this);
    }
    const { timeline, position, time } = event;
    if (timeline.context.driver !== this.context.driver) {
      throw new TypeError("Cannot mix a simulated device's events or buffers with a real one's");
    }
    if (typeof position === "number") this.follow({ timeline, ticket: position });
    else {
      position.graph.wait(this, position.event);
      for (const [earlier, time] of position.seen) this.#see(earlier, time);
    }
    this.#see(timeline, time);
  }

  get #seen(): WeakMap<Timeline, number> {
    return this.#seenInCapture ?? this.#seenOutside;
  }

  #see(timeline: Timeline, time: number): void {
    if (time > (this.#seen.get(timeline) ?? 0)) this.#seen.set(timeline, time);
  }

  /** Whether this stream's later work comes after the moment when `other`'s clock read `time`. */
  follows(other: GpuStream, time: number): boolean {
    return other === this || (this.#seen.get(other.timeline) ?? 0) > time;
  }

  /** Orders this stream's later work after a fence. A capture cannot wait on the outside, so its first run does. */
  follow(fence: Fence): void {
    if (this.graph !== undefined) this.graph.require(fence);
    else fence.timeline.order(fence.ticket, this.context, this.handle);
  }

  /** Orders this stream's later work after the moment when `other`'s clock read `time`, unless it is already. */
  catchUp(other: GpuStream, time: number): void {
    if (this.follows(other, time)) return;
    if (other.closed || other.graph !== this.graph) this.follow(other.timeline.fence());
    else this.wait(other.record());
  }

  synchronize(): void {
    this.checkWaitable("synchronize");
    this.context.call((driver) => driver.syncStream(this.handle));
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    this.checkWaitable("wait for");
    await this.timeline.drained();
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
    return GpuGraph.capture(this, fn, memory);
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
    this.#seenInCapture = new Map();
    this.graph = graph;
  }

  leaveCapture(): void {
    this.graph = undefined;
    this.#seenInCapture = undefined;
    this.timeline.thaw();
    this.table.default.timeline.thaw();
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
    this.context.checkNotCapturing("wrap a stream again with this driver");
    this.context.synchronize();
    this.foreign = this.table.describe(this.handle);
  }

  /** Closes a wrapper whose stream is gone. Only a device-wide wait can cover its work. */
  retire(): void {
    this.context.synchronize();
    this.timeline.abandon();
    this.#forget();
  }

  close(): void {
    if (this.closed || this.handle === NULL_STREAM) return;
    this.checkWaitable("close");
    this.context.ignoringFault(() => this.timeline.partingFence());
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
