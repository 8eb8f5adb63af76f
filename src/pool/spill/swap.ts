// Moves one page of a spillable buffer to the host, or back. Each step that can fail comes before any change of state,
// so a page always has its bytes on one side or the other.
import { OutOfMemoryError } from "../../allocator/out_of_memory.ts";
import { Access } from "../../device/arguments.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Fence } from "../../device/timeline.ts";
import { PoolBuffer } from "../../storage/buffer.ts";
import type { PinnedStorage } from "../../storage/pinned_storage.ts";
import { formatSize } from "../../util/size.ts";
import { PoolCore } from "../core.ts";
import { pinnedSettings } from "../options.ts";
import type { Frame } from "./frames.ts";
import type { Victim } from "./policy.ts";
import type { SpillableStorage, SpillPage } from "./storage.ts";

/**
 * Work that now and then has to wait: for the fences that it yields, or with none for a turn of the event loop. A caller
 * that may block waits and goes on. One that may not awaits, and begins again.
 */
export type Steps<T = void> = Generator<Fence[], T>;

export class Swap {
  evictedBytes = 0;
  restoredBytes = 0;
  /** The most that it may pin. */
  readonly limit: number;
  readonly #core: PoolCore;
  readonly #all: ReadonlySet<SpillableStorage>;
  #host: PoolCore | undefined;
  /** The bus carries both directions at once. */
  readonly #streams: { out?: GpuStream; back?: GpuStream } = {};

  constructor(core: PoolCore, all: ReadonlySet<SpillableStorage>) {
    this.#core = core;
    this.#all = all;
    this.limit = core.settings.spillLimit ?? Math.floor(core.device.context.driver.hostMemoryBytes() / 2);
  }

  get pinnedBytes(): number {
    return this.#host?.memory.reserve.bytes ?? 0;
  }

  #stream(direction: "out" | "back"): GpuStream {
    return this.#streams[direction] ??= this.#core.device.streams.create();
  }

  /** Makes sure that a page can be evicted. It throws `OutOfMemoryError` if the host has no room for it. */
  *findHostRoom(page: SpillPage): Steps {
    if (!page.dirty || page.host !== undefined) return;
    const { device } = this.#core;
    const host = this.#host ??= new PoolCore(device, pinnedSettings({ limit: this.limit }), {
      onPressure: (bytes) => this.#dropCopies(bytes),
    });
    const { backendCalls } = host.memory.reserve;
    const request = host.request(page.usedBytes, device.defaultStream, "promise", this.findHostRoom);
    let outcome = host.allocator.attempt(request);
    for (; Array.isArray(outcome); outcome = host.allocator.attempt(request)) yield outcome;
    if (outcome === undefined) throw hostIsFull(host.explain(request));
    page.host = PoolBuffer.viewOf(host.deliver(request, outcome)).storage as PinnedStorage;
    // Pinning takes milliseconds.
    if (host.memory.reserve.backendCalls > backendCalls) yield [];
  }

  /** How many more bytes could be only on the host. */
  get room(): number {
    const away = this.#all.values().flatMap(({ pages }) => pages).filter((page) => !page.frame && hasCopy(page));
    return away.reduce((room, { usedBytes }) => room - usedBytes, this.limit);
  }

  /** Drops the host's copies of resident pages, which then have to be copied out again. */
  #dropCopies(bytes: number): void {
    for (const page of this.#all.values().flatMap(({ pages }) => pages)) {
      if (bytes <= 0) return;
      if (page.frame === undefined || page.host === undefined) continue;
      bytes -= page.usedBytes;
      page.dirty = true;
      dropCopy(page);
    }
  }

  /** Takes a page's frame. It blocks if `findHostRoom` has failed. The frame may be used again after `page.lastWork`. */
  evict({ storage, page }: Victim): Frame {
    if (!page.dirty) return storage.detach(page, []);
    const stream = this.#stream("out");
    for (const fence of storage.fences()) stream.follow(fence);
    const from = storage.address + page.offset;
    if (page.host === undefined) {
      const bytes = new Uint8Array(page.usedBytes);
      stream.context.call((driver) => driver.download(bytes, from, stream.handle));
      page.unpinned = bytes;
    } else {
      const to = page.host.use(stream, Access.overwrite, 0, page.usedBytes);
      stream.context.call((driver) => driver.copy(to, from, page.usedBytes, stream.handle));
    }
    const frame = storage.detach(page, [stream.timeline.now()]);
    this.evictedBytes += page.usedBytes;
    return frame;
  }

  /** Fills a frame that is mapped at a page's address, once `fences` have passed. */
  restore(storage: SpillableStorage, page: SpillPage, frame: Frame, fences: readonly Fence[]): void {
    if (!hasCopy(page)) return storage.attach(page, frame, fences);
    const stream = this.#stream("back");
    const { host, unpinned } = page;
    const to = storage.address + page.offset;
    for (const fence of fences) stream.follow(fence);
    const from = host?.use(stream, Access.read, 0, page.usedBytes);
    stream.context.call((driver) =>
      from === undefined
        ? driver.upload(to, unpinned!, stream.handle)
        : driver.copy(to, from, page.usedBytes, stream.handle)
    );
    storage.attach(page, frame, [stream.timeline.now()]);
    page.dirty = host === undefined;
    page.unpinned = undefined;
    this.restoredBytes += page.usedBytes;
  }

  /** Ends the copies so far with an event, so that whoever needs them does not wait for later ones too. */
  endCopies(direction: "out" | "back"): void {
    this.#streams[direction]?.timeline.mark();
  }

  /** Unpins all but the only copies. */
  trim(): void {
    this.#dropCopies(Infinity);
    this.#host?.emptyCache();
  }

  close(): void {
    this.#host?.close();
    for (const stream of Object.values(this.#streams)) stream.close();
  }
}

export function hasCopy({ host, unpinned }: SpillPage): boolean {
  return (host ?? unpinned) !== undefined;
}

export function dropCopy(page: SpillPage): void {
  page.host?.dropHandle();
  page.host = page.unpinned = undefined;
}

function hostIsFull(error: OutOfMemoryError): OutOfMemoryError {
  const why = error.reason === "live-data"
    ? "the system would not pin more"
    : `the spillLimit is ${formatSize(error.limit)}. Raise that, or keep less live`;
  const message = `Cannot spill ${formatSize(error.requestedBytes)} more to the host: ` +
    `${formatSize(error.liveBytes)} is there already, and ${why}. Every buffer still has its bytes.`;
  return new OutOfMemoryError(message, error);
}
