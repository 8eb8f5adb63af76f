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

export class GpuSharedEvent implements SharedEvent, OutsideEvent, Resource {
  readonly #streams: Streams;
  #handle: Handle | undefined;
  #token: string | undefined;
  #withdraw: (() => void) | undefined;
  /** A stream that waits for the records that the host is waiting for, since a later record replaces each. */
  #follower: { stream: Handle; timeline: Timeline } | undefined;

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

  /** The record that is the latest now. */
  #latest(): Fence {
    const { context } = this.#streams;
    return this.#call((driver, handle) => {
      if (this.#follower === undefined) {
        const stream = driver.createStream();
        this.#follower = { stream, timeline: new Timeline(context, stream) };
        // No memory depends on it, and closing must not wait for a process that may have died.
        context.timelines.delete(this.#follower.timeline);
      }
      driver.waitEvent(this.#follower.stream, handle);
      return this.#follower.timeline.mark();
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
    const follower = this.#follower;
    if (follower !== undefined) context.release((driver) => driver.destroyStream(follower.stream));
    follower?.timeline.abandon();
    this.#follower = undefined;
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
