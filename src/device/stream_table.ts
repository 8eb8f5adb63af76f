import { show } from "../util/check.ts";
import type { Context } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import { ReleaseQueue } from "./release_queue.ts";
import { type Foreign, GpuStream, type Streams } from "./stream.ts";

/** CUDA's other name for the NULL stream. */
const LEGACY_STREAM: Handle = 1n;

/** A device's open streams: one object for each, however often it is wrapped. */
export class StreamTable implements Streams {
  readonly context: Context;
  readonly default: GpuStream;
  readonly releases: ReleaseQueue;
  readonly eventReleases: ReleaseQueue;
  capturing: GpuStream | undefined = undefined;
  concurrent = false;
  readonly #inUse = new Set<GpuStream>();
  readonly #byHandle = new Map<Handle, GpuStream>();
  readonly #spareSlots: number[] = [];
  #slots = 0;

  constructor(context: Context) {
    this.context = context;
    this.releases = new ReleaseQueue(context);
    this.eventReleases = new ReleaseQueue(context);
    this.default = this.#add(NULL_STREAM);
  }

  check(value: unknown): GpuStream {
    if (!(value instanceof GpuStream)) {
      const wrapped = (value as { stream?: unknown } | null | undefined)?.stream instanceof GpuStream;
      throw new TypeError(`Expected a Stream, not ${show(value)}${wrapped ? ": pass the stream itself here" : ""}`);
    }
    if (value.table !== this) {
      const [theirs, ours] = [value.context.ordinal, this.context.ordinal];
      throw new TypeError(`The stream belongs to another Device (GPU ${theirs}) than this one (GPU ${ours})`);
    }
    value.checkOpen();
    return value;
  }

  /** The stream that a caller has named, or else the capturing one, or else the default. */
  resolve(named: unknown): GpuStream {
    return this.default.resolve(named);
  }

  noteInUse(stream: GpuStream): GpuStream {
    stream.inUse = true;
    if (this.#inUse.add(stream).size === 1) return stream;
    for (const each of this.concurrent ? [stream] : this.#inUse) each.timeline.expectFollowers();
    this.concurrent = true;
    return stream;
  }

  create(): GpuStream {
    this.#sweep();
    return this.context.call((driver) => {
      const handle = driver.createStream();
      this.releases.attempt(
        () => this.#byHandle.get(handle)?.retire(),
        () => this.context.call(() => driver.destroyStream(handle)),
      );
      return this.#add(handle);
    });
  }

  wrap(handle: Handle): GpuStream {
    if (handle === LEGACY_STREAM) return this.default;
    const known = this.#byHandle.get(handle);
    known?.wrapAgain();
    if (known?.closed === false) return known;
    this.#sweep();
    return this.#add(handle, this.describe(handle));
  }

  describe(handle: Handle): Foreign {
    return this.context.call((driver) => {
      const { context, blocking } = driver.describeStream(handle);
      if (context !== this.context.handle) {
        throw new TypeError(`Stream 0x${handle.toString(16)} belongs to another GPU or context than this Device`);
      }
      return { blocking, id: driver.streamId(handle) };
    });
  }

  /** Closed streams hold events until someone sees them finish. */
  #sweep(): void {
    for (const timeline of this.context.timelines) if (timeline.ended) timeline.idle();
  }

  #add(handle: Handle, foreign?: Foreign): GpuStream {
    const stream = new GpuStream(this, handle, this.#spareSlots.pop() ?? this.#slots++, foreign);
    this.#byHandle.set(handle, stream);
    return stream;
  }

  remove(stream: GpuStream): void {
    if (this.#byHandle.get(stream.handle) === stream) this.#byHandle.delete(stream.handle);
    this.#spareSlots.push(stream.slot);
    this.#inUse.delete(stream);
    this.concurrent = this.#inUse.size > 1;
  }

  closeAll(): void {
    this.releases.drain();
    this.eventReleases.drain();
    for (const stream of this.#byHandle.values()) stream.close();
  }
}
