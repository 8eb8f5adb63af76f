import { checkNoMore, isPointer, show } from "../util/check.ts";
import type { DeviceProperties, Module, Stream } from "./api.ts";
import { Context } from "./context.ts";
import type { Driver } from "./driver.ts";
import { readImage } from "./image.ts";
import { GpuModule } from "./module.ts";
import type { GpuStream } from "./stream.ts";
import { StreamTable } from "./stream_table.ts";

/** All of a `Device` that a pool rests on. */
export class GpuDevice {
  readonly name: string;
  readonly properties: DeviceProperties;
  readonly ordinal: number;
  readonly simulated: boolean;
  readonly defaultStream: GpuStream;
  readonly context: Context;
  readonly streams: StreamTable;

  constructor(driver: Driver, ordinal: number) {
    this.name = driver.deviceName(ordinal);
    this.properties = Object.freeze(driver.properties(ordinal));
    this.ordinal = ordinal;
    this.simulated = driver.simulated;
    this.context = new Context(driver, ordinal);
    this.streams = new StreamTable(this.context);
    this.defaultStream = this.streams.default;
  }

  /** Checks that a caller's argument is an open device. */
  static from(value: unknown): GpuDevice {
    if (!(value instanceof GpuDevice)) {
      throw new TypeError(`Expected a Device from openDevice() or createSimulatedDevice(), not ${show(value)}`);
    }
    value.context.checkOpen();
    return value;
  }

  memoryInfo(): { free: number; total: number } {
    return this.context.call((driver) => driver.memoryInfo());
  }

  createStream(...extra: unknown[]): GpuStream {
    checkNoMore("createStream() takes no flags or priority (wrapStream() adopts such a stream)", extra);
    return this.streams.noteInUse(this.streams.create());
  }

  wrapStream(pointer: Deno.PointerValue): Stream {
    this.context.checkOpen();
    if (pointer === null) return this.defaultStream;
    if (!isPointer(pointer)) {
      throw new TypeError(`wrapStream() takes a Deno.PointerValue, not ${show(pointer)}`);
    }
    return this.streams.noteInUse(this.streams.wrap(Deno.UnsafePointer.value(pointer)));
  }

  loadModule(image: string | Uint8Array): Module {
    return new GpuModule(this.streams, readImage(image));
  }

  synchronize(): void {
    this.context.synchronize();
    for (const timeline of this.context.timelines) timeline.complete();
    this.context.exports?.collect();
    this.streams.releases.poll({ closing: true });
    this.streams.eventReleases.poll();
    this.context.deferredFrees?.collect();
  }

  close(): void {
    const context = this.context;
    if (context.closed) return;
    context.checkNotCapturing("close the device");
    const { keepers } = context;
    for (const resource of [...context.resources].reverse()) resource.close();
    if (context.keepers > 0) {
      // Closing may have called the deleter of a tensor that was gpupool's own, or that held one.
      context.exports?.collect();
      if (context.keepers < keepers) return this.close();
      context.deferredClose = () => this.close();
      context.closed = true;
      return;
    }
    if (context.resources.size > 0) {
      throw new TypeError("Cannot close the device while another device's pool is asleep in its PinnedPool");
    }
    context.ignoringFault(() => context.drain());
    this.streams.closeAll();
    for (const timeline of context.timelines) timeline.abandon();
    context.destroyEvents();
    context.closed = true;
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Device";
  }

  [Symbol.for("Deno.customInspect")](): string {
    return `Device { ${this.ordinal}: ${this.name}${this.context.closed ? ", closed" : ""} }`;
  }
}
