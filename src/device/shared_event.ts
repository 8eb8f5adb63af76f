// An event that is recorded again and again, and that other processes can wait for. Its token carries CUDA's own handle.
import { checkNoMore } from "../util/check.ts";
import type { Hold, PublishedEvent } from "./sharing/exchange.ts";
import { newToken, parseToken } from "./sharing/token.ts";
import type { SharedEvent, Stream } from "./api.ts";
import type { Resource } from "./context.ts";
import type { Driver, Handle } from "./driver.ts";
import { type GpuStream, ORDER, type OutsideEvent, type Streams } from "./stream.ts";
import { type Fence, Timeline, unpassed } from "./timeline.ts";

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
  #published: PublishedEvent | undefined;
  /** If it was opened from a token. */
  readonly #hold: Hold | undefined;
  /** The ends of its records and waits, which need the event after it is closed. */
  #uses: Fence[] = [];
  /** The one that was used longest ago comes first. */
  readonly #followers: Follower[] = [];

  private constructor(streams: Streams, handle: Handle, opened?: { token: string; hold: Hold }) {
    this.#streams = streams;
    this.#handle = handle;
    this.#token = opened?.token;
    this.#hold = opened?.hold;
    streams.context.resources.add(this);
  }

  static create(streams: Streams): GpuSharedEvent {
    streams.context.driver.exchange.checkAvailable();
    // CUDA has only so many, so closed ones go first.
    streams.eventReleases.poll();
    return new GpuSharedEvent(streams, streams.context.call((driver) => driver.createEvent("shared")));
  }

  static open(streams: Streams, text: unknown): GpuSharedEvent {
    const { context } = streams;
    const token = parseToken("event", text);
    context.prepareToOpen(token);
    const hold = context.driver.exchange.hold(token);
    const [gpu, ...words] = token.payload;
    try {
      context.checkSameGpu(gpu);
      const handle = context.call((driver) => driver.importEvent(words, hold.sameProcess));
      return new GpuSharedEvent(streams, handle, { token: token.text, hold });
    } catch (error) {
      hold.release();
      throw error;
    }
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
      this.#published = driver.exchange.publishEvent(token, handle);
      return this.#token = token.text;
    });
  }

  record(stream?: Stream): void {
    const target = this.#streams.default.resolve(stream);
    target.checkWaitable("record a shared event on");
    this.#call((driver, handle) => driver.recordEvent(handle, target.handle));
    this.#noteUse(target.timeline);
  }

  [ORDER](stream: GpuStream): void {
    this.#streams.check(stream).checkWaitable("wait for a shared event on");
    this.#call((driver, handle) => driver.waitEvent(stream.handle, handle));
    this.#noteUse(stream.timeline);
  }

  #noteUse(timeline: Timeline): Fence {
    const fence = timeline.mark();
    this.#uses = unpassed(this.#uses, [fence]);
    return fence;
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
      return this.#noteUse(timeline);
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
  }

  elapsedSince(): never {
    throw new TypeError("A shared event keeps no time; use stream.record({ timing: true })");
  }

  close(): void {
    const { context, eventReleases } = this.#streams;
    const handle = this.#handle;
    if (handle === undefined) return;
    this.#handle = undefined;
    this.#published?.withdraw();
    context.resources.delete(this);
    for (const { timeline } of this.#followers) {
      timeline.rejectWaits(new TypeError("The shared event was closed while done() was waiting"));
    }
    eventReleases.add(this.#uses, () => this.#release(handle));
    eventReleases.poll();
  }

  /** Once its uses are over. The owner's event also has to outlast all who have opened it. */
  #release(handle: Handle): void {
    const { context } = this.#streams;
    while (this.#followers.length > 0) {
      context.release((driver) => driver.destroyStream(this.#followers[0].stream));
      this.#followers.shift()!.timeline.abandon();
    }
    const destroy = () => context.release((driver) => driver.destroyEvent(handle));
    if (this.#published !== undefined) this.#published.whenUnheld(() => context.whileOpen(destroy));
    else if (!this.#hold?.sameProcess) destroy();
    this.#hold?.release();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "SharedEvent";
  }
}
