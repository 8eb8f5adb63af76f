import type { Backend } from "../backends/backend.ts";
import { openBackend } from "../backends/open.ts";
import { checkInteger } from "../check.ts";
import type { Context, Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, MAX_UNITS, totalBytes, UNIT, unitsFor } from "../heap/block.ts";
import { Heap } from "../heap/heap.ts";
import { Cache } from "./cache.ts";
import { GraphMemory } from "./graph_memory.ts";
import type { Lane } from "./lane.ts";
import type { Settings } from "./settings.ts";
import { outOfMemory, type OutOfMemoryError } from "./out_of_memory.ts";
import { Pages } from "./pages/pages.ts";
import { place } from "./placement.ts";
import { Segments } from "./segments.ts";
import { sizeClassOf } from "./shelf.ts";
import { Slabs } from "./slabs.ts";
import { Reserve, type Supply } from "./supply.ts";
import { Usage } from "./usage.ts";
import type { Users } from "./users.ts";
import { Waiters } from "./waiters.ts";

const MAX_BYTES = MAX_UNITS * UNIT;

/** A pool in terms of blocks: its parts, its life cycle, and every allocation and free that is not a plain one. */
export class PoolCore implements Resource {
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
  readonly visitors = new Set<GpuStream>();
  /** Addresses that must stay valid for good, because JavaScript can still reach them. */
  readonly abandoned: number[] = [];
  /** Run on closing, once no work is left and before the memory goes. */
  readonly onClose = new Set<() => void>();
  closed = false;
  readonly #capacity: number;

  constructor(device: GpuDevice, settings: Settings) {
    const host = settings.backend === "pinned";
    this.device = device;
    this.context = device.context;
    this.settings = settings;
    const total = host ? Infinity : device.memoryInfo().total;
    this.cache = new Cache(this, !host);
    this.slabs = new Slabs(this.heap, settings.limit);
    this.home = this.#addLane(device.defaultStream);
    const { pager, granularity } = this.backend = openBackend(settings.backend, this.context, settings.limit);
    this.reserve = new Reserve(pager ? Math.floor(settings.limit / granularity) * granularity : settings.limit);
    this.#capacity = Math.min(this.reserve.limit, total);
    this.supply = pager ? new Pages(this, total) : new Segments(this, this.backend);
    this.context.resources.add(this);
    try {
      const units = Math.min(unitsFor(settings.initialSize), Math.floor(this.reserve.limit / UNIT));
      if (units * UNIT > this.#capacity || !this.supply.preallocate(units)) {
        throw this.outOfMemory(settings.initialSize);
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
    const plain = !this.closed && this.context.capture === undefined && !this.waiters.any;
    for (const lane of this.cache.lanes) lane.plain = plain && !lane.stream.closed;
  }

  deviceChanged(): void {
    if (this.context.capture === undefined) this.graphs.seal();
    this.refresh();
    this.waiters.wake();
  }

  /** Throws for a request that is misuse, or that no amount of freeing could serve. */
  checkRequest(lane: Lane, bytes: number): void {
    this.checkOpen();
    lane.stream.checkOpen();
    checkInteger("The size in bytes", bytes);
    if (unitsFor(bytes) * UNIT > this.#capacity) throw this.outOfMemory(bytes);
    checkInteger("The size of one buffer", bytes, 0, MAX_BYTES);
  }

  /** A live block for a checked request (null for an empty one), or undefined. Never blocks. */
  tryTake(lane: Lane, bytes: number): Block | null | undefined {
    const units = unitsFor(bytes);
    if (units === 0) {
      this.usage.add(0, 0);
      return null;
    }
    let block = lane.stream.graph === undefined
      ? null
      : this.heap.take(this.graphs.scratch(lane)[sizeClassOf(bytes)], units);
    if (block === null && (this.usage.units + units) * UNIT <= this.#capacity) block = place(lane, bytes);
    if (block === null) return undefined;
    lane.hand(block, bytes, units);
    return block;
  }

  take(lane: Lane, bytes: number): Block | null {
    this.checkRequest(lane, bytes);
    let block = this.tryTake(lane, bytes);
    if (block !== undefined) return block;
    this.cache.drain();
    block = this.tryTake(lane, bytes);
    if (block !== undefined) return block;
    // The error should describe a pool that holds only what it must, and other programs may use the rest.
    if (this.context.capture === undefined) this.emptyCache(true);
    throw this.outOfMemory(bytes);
  }

  /** Frees a block, at once or when its users are done. `fences` are the users', taken by the caller. */
  put(lane: Lane, block: Block | null, bytes: number, users: Users | null, fences: readonly Fence[]): void {
    const size = sizeClassOf(bytes);
    this.usage.remove(bytes, unitsFor(bytes));
    this.waiters.wake();
    if (block === null) return;
    if (users === null) this.heap.put(lane.recent[size], block);
    else if (users.scratchOf !== undefined && users.scratchOf === lane.stream.graph) {
      this.heap.put(this.graphs.scratch(lane)[size], block);
    } else this.cache.pending.add(block, size, lane, fences, users.graphs);
  }

  emptyCache(keepInitial = false): void {
    this.checkOpen();
    this.context.checkNotCapturing("empty the cache");
    this.cache.drain();
    this.slabs.dissolve(this.cache.idle, Infinity);
    this.supply.releaseIdle(keepInitial);
  }

  outOfMemory(bytes: number): OutOfMemoryError {
    const { free, total } = this.device.memoryInfo(), { reserve } = this;
    const scratch = totalBytes(this.graphs.blocks());
    return outOfMemory({
      requestedBytes: bytes,
      roundedBytes: unitsFor(bytes) * UNIT,
      liveBytes: this.usage.units * UNIT,
      pendingBytes: this.cache.pending.bytes + scratch,
      reservedBytes: reserve.bytes,
      footprintBytes: Math.max(reserve.bytes, this.backend.reserve?.()?.reservedBytes ?? 0),
      largestFreeBlock: this.cache.largestFreeBytes(),
      deviceFreeBytes: free,
      deviceTotalBytes: total,
      limit: reserve.limit,
      backend: this.settings.backend,
      pageBytes: this.backend.pager && this.backend.granularity,
      simulated: this.device.simulated,
      capturing: this.context.capture !== undefined && !this.backend.releasesInCapture,
    });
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
    for (const { context, timeline } of this.visitors) {
      context.ignoringFault(() => timeline.wait(timeline.partingMark()));
    }
    for (const step of this.onClose) step();
    this.cache.pending.clear();
    this.usage.clear();
    this.slabs.bytes = 0;
    this.supply.close();
    context.resources.delete(this);
  }
}
