// An event that is recorded again and again, and that other processes can wait for. Its token carries CUDA's own handle.
import { checkNoMore } from "../util/check.ts";
import { newToken, parseToken } from "./sharing/token.ts";
import type { SharedEvent, Stream } from "./api.ts";
import type { Resource } from "./context.ts";
import type { Driver, Handle } from "./driver.ts";
import { type GpuStream, ORDER, type OutsideEvent, type Streams } from "./stream.ts";
import { type Fence, Timeline } from "./timeline.ts";

/** Enough of a UUID to tell a machine's GPUs apart, and the part that nvidia-smi -L shows first. */
const GPU_DIGITS = 8;
/** By default CUDA has only this many queues for streams to share. */
const MOST_FOLLOWERS = 8;

/** A stream that waits for a record on the host's behalf, since a later record replaces that. */
interface Follower {
  readonly stream: Handle;
  readonly timeline: Timeline;
}

export class GpuSharedEvent implements SharedEvent, OutsideEvent, Resource {
  readonly #streams: Streams;
  #handle: Handle | undefined;
  #token: string | undefined;
  #withdraw: (() => void) | undefined;
  /** The one that was used longest ago comes first. */
  readonly #followers: Follower[] = [];

  private constructor(streams: Streams, handle: Handle, token?: string) {
    this.#streams = streams;
    this.#handle = handle;
    this.#token = token;
    streams.context.resources.add(this);
  }

  static create(streams: Streams): GpuSharedEvent {
    streams.context.driver.exchange.checkAvailable();
    return new GpuSharedEvent(streams, streams.context.call((driver) => driver.createEvent("shared")));
  }

  static open(streams: Streams, text: unknown): GpuSharedEvent {
    const { context } = streams;
    const { exchange } = context.driver;
    const token = parseToken("event", text);
    context.prepareToOpen(token);
    const { sameProcess } = exchange.verify(token);
    const [gpu, ...handle] = token.payload;
    context.checkSameGpu(gpu);
    return new GpuSharedEvent(streams, context.call((driver) => driver.importEvent(handle, sameProcess)), token.text);
  }

  #call<T>(action: (driver: Driver, handle: Handle) => T): T {
    const handle = this.#handle;
    if (handle === undefined) throw new TypeError("The shared event is closed");
    return this.#streams.context.call((driver) => action(driver, handle));
  }

  get token(): string {
    return this.#call((driver, handle) => {
      if (this.#token !== undefined) return this.#token;
      const gpu = driver.deviceUuid(this.#streams.context.ordinal).slice(0, GPU_DIGITS);
      const token = newToken("event", driver.exchange.owner, [gpu, ...driver.exportEvent(handle)]);
      this.#withdraw = driver.exchange.publish(token);
      return this.#token = token.text;
    });
  }

  record(stream?: Stream): void {
    const target = this.#streams.default.resolve(stream);
    target.checkWaitable("record a shared event on");
    this.#call((driver, handle) => driver.recordEvent(handle, target.handle));
  }

  [ORDER](stream: GpuStream): void {
    this.#streams.check(stream).checkWaitable("wait for a shared event on");
    this.#call((driver, handle) => driver.waitEvent(stream.handle, handle));
  }

  query(): boolean {
    return this.#call((driver, handle) => driver.eventDone(handle));
  }

  /** An idle one if possible, so that a stalled producer holds up no wait for another's record. */
  #nextFollower(driver: Driver): Follower {
    const { context } = this.#streams;
    const followers = this.#followers;
    const idle = followers.findIndex(({ timeline }) => timeline.reached(timeline.nextValue - 1));
    if (idle >= 0 || followers.length === MOST_FOLLOWERS) followers.push(...followers.splice(Math.max(0, idle), 1));
    else {
      const stream = driver.createStream();
      const timeline = new Timeline(context, stream);
      // No memory depends on it, and closing must not wait for a process that may have died.
      context.timelines.delete(timeline);
      followers.push({ stream, timeline });
    }
    return followers.at(-1)!;
  }

  /** The record that is the latest now. */
  #latest(): Fence {
    return this.#call((driver, handle) => {
      const { stream, timeline } = this.#nextFollower(driver);
      driver.waitEvent(stream, handle);
      return timeline.mark();
    });
  }

  synchronize(): void {
    if (this.query()) return;
    const { timeline, value } = this.#latest();
    timeline.wait(value);
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    if (this.query()) return;
    const { timeline, value } = this.#latest();
    await timeline.done(value);
    if (this.#handle === undefined) throw new TypeError("The shared event was closed while done() was waiting");
  }

  elapsedSince(): never {
    throw new TypeError("A shared event keeps no time; use stream.record({ timing: true })");
  }

  close(): void {
    const { context } = this.#streams;
    const handle = this.#handle;
    if (handle === undefined) return;
    this.#withdraw?.();
    this.#withdraw = undefined;
    while (this.#followers.length > 0) {
      context.release((driver) => driver.destroyStream(this.#followers[0].stream));
      this.#followers.shift()!.timeline.abandon();
    }
    context.release((driver) => driver.destroyEvent(handle));
    this.#handle = undefined;
    context.resources.delete(this);
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "SharedEvent";
  }
}
