import type { Backend } from "../backends/backend.ts";
import { openBackend } from "../backends/open.ts";
import type { Context, DeviceListener, Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { GpuStream } from "../device/stream.ts";
import type { Fence, Timeline } from "../device/timeline.ts";
import { type Block, UNIT, unitsFor } from "../heap/block.ts";
import { Heap } from "../heap/heap.ts";
import { Cache } from "./cache.ts";
import { GraphMemory } from "./graph_memory.ts";
import type { Lane } from "./lane.ts";
import type { Settings } from "./settings.ts";
import { Pages } from "./pages/pages.ts";
import { describeShortage, type ShortageHandler } from "./request.ts";
import { Segments } from "./segments.ts";
import { sizeClassOf } from "./shelf.ts";
import { Slabs } from "./slabs.ts";
import { Reserve, type Supply } from "./supply.ts";
import { Usage } from "./usage.ts";
import type { Users } from "./users.ts";
import { Waiters } from "./waiters.ts";
import { GUARD_BYTES, Guards } from "./watch/guards.ts";
import { Recorder } from "./watch/recorder.ts";

/** A pool in terms of blocks: its parts, its life cycle, and every free that is not a plain one. */
export class PoolCore implements Resource, DeviceListener {
  readonly device: GpuDevice;
  readonly context: Context;
  readonly settings: Settings;
  readonly backend: Backend;
  readonly heap = new Heap();
  readonly usage = new Usage();
  readonly reserve: Reserve;
  readonly cache: Cache;
  readonly slabs: Slabs;
  readonly supply: Supply;
  readonly graphs = new GraphMemory(this);
  readonly waiters = new Waiters(this);
  /** The default stream's lane. */
  readonly home: Lane;
  /** Streams of other devices that have used its buffers, which closing has to wait for too. */
  readonly #visitors = new Set<Timeline>();
  /** Addresses that must stay valid for good, because JavaScript can still reach them. */
  readonly abandoned: number[] = [];
  /** Run on closing, once no work is left and before the memory goes. */
  readonly onClose = new Set<() => void>();
  readonly recorder: Recorder;
  readonly guards: Guards | undefined;
  /** The most that could ever be live. */
  readonly capacity: number;
  closed = false;
  readonly onOutOfMemory: ShortageHandler | undefined;
  /** Whether `onOutOfMemory` is running, and so must not be called again. */
  handlingShortage = false;

  constructor(device: GpuDevice, settings: Settings, onOutOfMemory?: ShortageHandler) {
    const host = settings.backend === "pinned";
    this.device = device;
    this.context = device.context;
    this.settings = settings;
    this.onOutOfMemory = onOutOfMemory;
    const total = host ? Infinity : device.memoryInfo().total;
    this.recorder = new Recorder(settings);
    this.guards = settings.debug && new Guards(this, settings.debug.onReport);
    this.cache = new Cache(this, !host);
    this.slabs = new Slabs(this.heap, settings.limit);
    this.home = this.#addLane(device.defaultStream);
    const { pager, granularity } = this.backend = openBackend(settings.backend, this.context, settings.limit);
    this.reserve = new Reserve(pager ? Math.floor(settings.limit / granularity) * granularity : settings.limit);
    this.capacity = Math.min(this.reserve.limit, total);
    this.supply = pager ? new Pages(this, total) : new Segments(this, this.backend);
    this.context.resources.add(this);
    this.context.listeners.add(this);
    try {
      this.recorder.start();
      const units = Math.min(unitsFor(settings.initialSize), Math.floor(this.reserve.limit / UNIT));
      if (units * UNIT > this.capacity || !this.supply.preallocate(units)) {
        throw describeShortage(this, settings.initialSize);
      }
    } catch (error) {
      if (this.context.capture === undefined) this.close();
      throw error;
    }
  }

  checkOpen(): void {
    if (this.closed) throw new TypeError("The pool is closed");
  }

  /** The lane for a caller's stream. It may be a closed stream's, and is then not `plain`. */
  laneFor(stream: unknown): Lane {
    const lane = stream instanceof GpuStream ? this.cache.bySlot[stream.slot] : undefined;
    if (lane !== undefined && lane.stream === stream) return lane;
    this.checkOpen();
    return this.#addLane(this.device.streams.check(stream));
  }

  #addLane(stream: GpuStream): Lane {
    const lane = this.cache.addLane(stream);
    this.refresh();
    return lane;
  }

  /** Opens or shuts the fast paths. */
  refresh(): void {
    const plain = !this.closed && this.context.capture === undefined && !this.waiters.any && !this.recorder.active;
    for (const lane of this.cache.lanes) lane.plain = plain && !lane.stream.closed;
  }

  streamClosed(): void {
    this.captureChanged();
  }

  captureChanged(): void {
    if (this.context.capture === undefined) this.graphs.seal();
    this.refresh();
    this.waiters.wake();
  }

  noteVisitor(timeline: Timeline): void {
    if (this.#visitors.has(timeline) || this.context.timelines.has(timeline)) return;
    for (const old of this.#visitors) if (old.ended && old.over(old.mark())) this.#visitors.delete(old);
    this.#visitors.add(timeline);
  }

  /** The units of the block for a request, guards included. */
  unitsFor(bytes: number): number {
    return unitsFor(bytes > 0 && this.guards !== undefined ? bytes + 2 * GUARD_BYTES : bytes);
  }

  /** Frees a block, at once or when its users are done. `fences` are the users', taken by the caller. */
  put(lane: Lane, block: Block | null, bytes: number, users: Users | null, fences: readonly Fence[]): void {
    const size = sizeClassOf(bytes), { recorder, guards } = this;
    this.usage.remove(bytes, this.unitsFor(bytes));
    this.waiters.wake();
    if (block === null) return;
    recorder.freed(block);
    if (guards?.keep(block)) return;
    const scratch = users?.scratchOf !== undefined && users.scratchOf === lane.stream.graph;
    if (users !== null && !scratch) return this.cache.pending.add(block, size, lane, fences, users.graphs);
    recorder.reusable(block);
    this.heap.put((scratch ? this.graphs.scratch(lane) : lane.recent)[size], block);
  }

  emptyCache(keepInitial = false): void {
    this.checkOpen();
    this.context.checkNotCapturing("empty the cache");
    this.guards?.checkAll();
    this.cache.drain();
    this.slabs.dissolve(this.cache.idle, Infinity);
    this.supply.releaseIdle(keepInitial);
    this.guards?.deliver();
  }

  /** If a driver call fails part-way, calling this again finishes the job. */
  close(): void {
    const context = this.context;
    if (!context.resources.has(this)) return;
    context.checkNotCapturing("close a pool");
    this.closed = true;
    this.refresh();
    this.waiters.rejectAll(new TypeError("The pool was closed while allocateAsync() was waiting"));
    this.graphs.revokeAll();
    context.ignoringFault(() => context.drain());
    for (const timeline of this.#visitors) timeline.context.ignoringFault(() => timeline.finish());
    for (const step of this.onClose) step();
    this.guards?.close();
    this.recorder.close();
    this.cache.pending.clear();
    this.usage.clear();
    this.slabs.bytes = 0;
    this.supply.close();
    context.resources.delete(this);
    context.listeners.delete(this);
    this.guards?.deliver();
  }
}
