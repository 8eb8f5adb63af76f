// Builds a pool's parts, hands each the others that it uses, and takes them down again in order.
import { expandableBackend } from "../backends/expandable.ts";
import { openSegmentBackend } from "../backends/open.ts";
import type { DeviceListener, Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { GpuStream } from "../device/stream.ts";
import type { Timeline } from "../device/timeline.ts";
import { type Block, NONE, UNIT, unitsFor } from "../heap/block.ts";
import { useTable } from "../heap/table.ts";
import { roundDown } from "../size.ts";
import { SweptSet } from "../swept_set.ts";
import { Allocator } from "./allocator/allocate.ts";
import { free } from "./allocator/free.ts";
import { GraphMemory } from "./allocator/graph_memory.ts";
import { Prospects } from "./allocator/prospects.ts";
import { checkLargest, makeRequest, type Request } from "./allocator/request.ts";
import { Shortage, type ShortageHandler } from "./allocator/shortage.ts";
import { Waiters } from "./allocator/waiters.ts";
import { type MemoryKind, PoolBuffer } from "./buffer/buffer.ts";
import type { OwningPool } from "./buffer/lifetime.ts";
import { Cache } from "./cache/cache.ts";
import type { Lane } from "./cache/lane.ts";
import { poolRegionOf, Shelf } from "./cache/shelf.ts";
import { Slabs } from "./cache/slabs.ts";
import { SplitBudget, Trading } from "./cache/splitting.ts";
import { Usage } from "./cache/usage.ts";
import type { Growth } from "./growth/growth.ts";
import { Pager } from "./growth/pages/mapping.ts";
import { Pages } from "./growth/pages/pages.ts";
import { Reserve } from "./growth/reserve.ts";
import { Segments } from "./growth/segments/segments.ts";
import { Findings } from "./observe/findings.ts";
import { GUARD_BYTES, Guards } from "./observe/guards.ts";
import { History } from "./observe/history.ts";
import { LogFile } from "./observe/log_file.ts";
import { Observers } from "./observe/observers.ts";
import type { Settings } from "./options.ts";

/** All that differs between a pool of device memory and one of pinned memory. */
export interface PoolKind extends MemoryKind {
  /** Whether a stream's own order makes a freed block safe for it. The host cannot wait in stream order. */
  readonly ordered: boolean;
  readonly totalBytes: number;
  readonly Buffer: typeof PoolBuffer;
  emptyCache(): void;
  /** Runs once no work is left. Returns the addresses whose memory must never be released. */
  close(): readonly number[];
}

export class Assembly implements Resource, DeviceListener {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly kind: PoolKind;
  readonly usage = new Usage();
  readonly cache: Cache<PoolKind>;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly observers: Observers;
  readonly history: History | undefined;
  readonly graphs: GraphMemory;
  readonly allocator: Allocator;
  readonly waiters: Waiters;
  readonly #shortage: Shortage;
  /** The most that could ever be live. */
  readonly #capacity: number;
  readonly #guardBytes: number;
  /** Streams of other devices that have used its buffers, which closing has to wait for too. */
  readonly #visitors = new SweptSet<Timeline>((timeline) => timeline.ended && timeline.over(timeline.mark()));
  readonly #state = { closed: false };
  readonly #leaveTable: () => void;

  constructor(
    device: GpuDevice,
    settings: Settings,
    makeKind: (pool: OwningPool) => PoolKind,
    onOutOfMemory?: ShortageHandler,
  ) {
    const { context } = device, { usage } = this, state = this.#state;
    const checkOpen = () => this.checkOpen(), wakeWaiters = () => this.waiters.wake();
    this.device = device;
    this.settings = settings;
    this.#guardBytes = settings.debug ? GUARD_BYTES : 0;
    const observers = this.observers = new Observers(Boolean(settings.history?.stacks || settings.debug));
    const history = this.history = settings.history && new History(settings.history.maxEvents);
    const kind = this.kind = makeKind({
      get closed(): boolean {
        return state.closed;
      },
      guardBytes: this.#guardBytes,
      activate: (lane) => cache.activate(lane),
      setLabel: ({ block, bytes, lane }, label) => observers.recordOf(block, bytes, lane.stream).label = label,
      track: (graph) => graphs.track(graph),
      noteVisitor: (timeline) => this.#noteVisitor(timeline),
      free: (buffer) => free(freeParts, buffer),
    });

    // Opening the backend may throw, so it comes before anything that would have to be given back.
    const name = settings.backend, onChange = history && observers.reserveChanged.bind(observers);
    const backend = name === "expandable" ? expandableBackend(context) : openSegmentBackend(name, context);
    const limit = "acquire" in backend ? settings.limit : roundDown(settings.limit, backend.granularity);
    const reserve = this.reserve = new Reserve(limit, backend, onChange);
    this.#capacity = Math.min(limit, kind.totalBytes);
    this.#leaveTable = useTable();
    const idle = new Shelf(), budget = new SplitBudget(usage), trading = new Trading();
    const growth = this.growth = "acquire" in backend
      ? new Segments(backend, { context, usage, reserve, budget, trading, idle })
      : new Pages(new Pager(backend, reserve, context), this.#capacity, { usage, reserve, idle });

    const cache = this.cache = new Cache({ owner: kind, usage, budget, trading, idle }, kind.ordered, (block) => {
      observers.reusable(block);
    });
    const slabs = this.slabs = new Slabs(budget, settings.limit);
    const graphs = this.graphs = new GraphMemory(cache.pending, ({ lastRun }) => {
      if (lastRun !== undefined) this.#noteVisitor(lastRun.timeline);
      wakeWaiters();
    });
    const prospects = new Prospects({ usage, cache, reserve, growth, graphs });
    const shortage = this.#shortage = new Shortage(
      { device, settings, usage, cache, reserve, growth, graphs, observers, onOutOfMemory, checkOpen },
    );
    this.allocator = new Allocator(
      { usage, budget, cache, slabs, reserve, growth, graphs, observers, prospects, shortage, checkOpen },
    );
    this.waiters = new Waiters({ context, usage, cache, reserve, growth, prospects, shortage });
    const freeParts = { usage, cache, graphs, observers, wakeWaiters };

    context.resources.add(this);
    context.listeners.add(this);
    try {
      this.#start();
    } catch (error) {
      if (context.capture === undefined) this.close();
      throw error;
    }
  }

  #start(): void {
    const { settings: { log, debug, initialSize }, observers, history, cache, device } = this;
    if (history !== undefined) observers.add(history);
    if (log !== undefined) observers.add(new LogFile(log));
    if (debug !== undefined) {
      const shelve = (block: Block) => {
        observers.reusable(block);
        cache.idle.put(block);
      };
      observers.add(new Guards(device.defaultStream, new Findings(debug.onReport), shelve));
    }
    cache.setCaution("observers", observers.any);
    this.captureChanged();
    const units = Math.min(unitsFor(initialSize), Math.floor(this.reserve.limit / UNIT));
    if (units * UNIT > this.#capacity || !this.growth.preallocate(units)) {
      throw this.#shortage.describe({ bytes: initialSize, units: unitsFor(initialSize), size: "large" });
    }
  }

  get closed(): boolean {
    return this.#state.closed;
  }

  checkOpen(): void {
    if (this.closed) throw new TypeError("The pool is closed");
  }

  /** The lane for a caller's argument, which by default is the default stream. */
  laneFor(stream: unknown = this.device.defaultStream): Lane<PoolKind> {
    const lane = stream instanceof GpuStream ? this.cache.laneOf(stream) : undefined;
    if (lane !== undefined) return lane;
    this.checkOpen();
    return this.cache.addLane(this.device.streams.check(stream));
  }

  switchTo(stream: unknown, last: Lane): Lane<PoolKind> {
    const lane = this.laneFor(stream);
    if (lane !== last && !this.closed) this.cache.beginTurn(lane);
    return lane;
  }

  /** Throws for a request that is misuse, or that no amount of freeing could serve. */
  request(lane: Lane, bytes: number): Request {
    this.checkOpen();
    lane.stream.checkOpen();
    const request = makeRequest(lane, bytes, this.#guardBytes);
    if (request.units * UNIT > this.#capacity) this.#shortage.giveUp(request, false);
    checkLargest(request, this.#guardBytes);
    return request;
  }

  /** Makes the buffer for a block that the allocator has just given. */
  deliver(lane: Lane<PoolKind>, block: Block, bytes: number): PoolBuffer {
    const handle = new this.kind.Buffer(lane, block, bytes), { stream } = lane;
    try {
      if (stream.graph !== undefined) PoolBuffer.lifetimeOf(handle).allocatedIn(stream.graph);
      if (block !== NONE && poolRegionOf(block).founder === block) PoolBuffer.lifetimeOf(handle).freeCarefully();
      if (block !== NONE) this.observers.allocated({ block, stream, handle }, bytes);
    } catch (error) {
      handle.free();
      throw error;
    }
    return handle;
  }

  captureChanged(): void {
    const capturing = this.device.context.capture !== undefined;
    this.cache.setCaution("capture", capturing);
    if (!capturing) this.graphs.endCapture();
    this.waiters.wake();
  }

  streamClosed(slot: number): void {
    this.cache.streamClosed(slot);
    this.waiters.wake();
  }

  #noteVisitor(timeline: Timeline): void {
    if (timeline.context !== this.device.context) this.#visitors.add(timeline);
  }

  emptyCache(): void {
    const { cache, growth, observers } = this;
    this.checkOpen();
    this.device.context.checkNotCapturing("empty the cache");
    observers.letGo(true);
    for (const timeline of cache.timelines()) timeline.waitUntilOver(timeline.mark());
    cache.drain();
    for (const { timeline, ticket } of growth.fences()) timeline.waitUntilOver(ticket);
    this.slabs.dissolveEmpty();
    growth.releaseIdle();
    this.kind.emptyCache();
    observers.report();
  }

  /** If a driver call fails part-way, calling this again finishes the job. */
  close(): void {
    const { context } = this.device;
    if (!context.resources.has(this)) return;
    context.checkNotCapturing("close a pool");
    this.#state.closed = true;
    this.cache.setCaution("closed", true);
    context.listeners.delete(this);
    this.waiters.rejectAll(new TypeError("The pool was closed while allocateAsync() was waiting"));
    this.graphs.revokeAll();
    context.ignoringFault(() => context.drain());
    for (const timeline of this.#visitors) context.ignoringFault(() => timeline.finish());
    const abandoned = this.kind.close();
    this.observers.close();
    this.usage.clear();
    this.slabs.close();
    this.growth.close(abandoned);
    this.cache.close();
    this.#leaveTable();
    context.resources.delete(this);
    this.observers.report();
  }
}
