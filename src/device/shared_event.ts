// An event that is recorded again and again, and that other processes can wait for. Its token carries CUDA's own handle.
import { checkNoMore } from "../util/check.ts";
import { newToken, parseToken } from "./sharing/token.ts";
import type { SharedEvent, Stream } from "./api.ts";
import type { Resource } from "./context.ts";
import type { Driver, Handle } from "./driver.ts";
import { type GpuStream, ORDER, type OutsideEvent, type Streams } from "./stream.ts";
import { Watch } from "./watch.ts";

/** Enough of a UUID to tell a machine's GPUs apart, and the part that nvidia-smi -L shows first. */
const GPU_DIGITS = 8;

export class GpuSharedEvent implements SharedEvent, OutsideEvent, Resource {
  readonly #streams: Streams;
  #handle: Handle | undefined;
  #token: string | undefined;
  #withdraw: (() => void) | undefined;
  #watch: Watch | undefined;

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

  synchronize(): void {
    this.#call((driver, handle) => driver.syncEvent(handle));
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    await (this.#watch ??= new Watch({ context: this.#streams.context, reached: () => this.query() })).until(0);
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
