// Builds a pool's parts, hands each the others that it uses, and takes them down again in order.
import { expandableBackend } from "../backends/expandable.ts";
import { openSegmentBackend } from "../backends/open.ts";
import type { DeviceListener, Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { GpuStream } from "../device/stream.ts";
import type { Timeline } from "../device/timeline.ts";
import { type Block, NONE, UNIT, unitsFor } from "../heap/block.ts";
import { useTable } from "../heap/table.ts";
import { roundDown } from "../util/size.ts";
import { SweptSet } from "../util/swept_set.ts";
import { Allocator } from "./allocator/allocate.ts";
import { evict, free } from "./allocator/free.ts";
import { Graphs } from "./allocator/graphs.ts";
import { Prospects } from "./allocator/prospects.ts";
import { checkLargest, makeRequest, type Request } from "./allocator/request.ts";
import { type Handlers, Shortage } from "./allocator/shortage.ts";
import { trim, trimToLimit } from "./allocator/trim.ts";
import { Waiters } from "./allocator/waiters.ts";
import { type MemoryKind, PoolBuffer } from "./buffer/buffer.ts";
import type { OwningPool } from "./buffer/lifetime.ts";
import type { SharedLifetime } from "./buffer/shared.ts";
import { Cache } from "./cache/cache.ts";
import type { Lane } from "./cache/lane.ts";
import { poolRegionOf, Shelf } from "./cache/shelf.ts";
import { Slabs } from "./cache/slabs.ts";
import { SplitBudget, Trading } from "./cache/splitting.ts";
import { Usage } from "./cache/usage.ts";
import type { Growth } from "./growth/growth.ts";
import { Arenas } from "./growth/pages/arena.ts";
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
import type { HostMemory } from "./sleep/image.ts";
import { Sleep } from "./sleep/sleep.ts";

/** All that differs between a pool of device memory and one of pinned memory. */
export interface PoolKind extends MemoryKind {
  /** Whether a stream's own order makes a freed block safe for it. The host cannot wait in stream order. */
  readonly ordered: boolean;
  readonly totalBytes: number;
  /** The pinned memory that a pool on the GPU keeps for its own copies. */
  readonly staging?: HostMemory;
  stagingBytes(): number;
  emptyCache(): void;
  /** Runs once no work is left. Returns the addresses whose memory must never be released. */
  close(): readonly number[];
}

interface Delivery extends Pick<Request, "placement"> {
  readonly prepare?: () => void;
}

export class Assembly implements Resource, DeviceListener {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly kind: PoolKind;
  /** The pool as its buffers see it. */
  readonly owner: OwningPool;
  /** On each side of a buffer. */
  readonly guardBytes: number;
  readonly usage = new Usage();
  readonly cache: Cache<PoolKind>;
  readonly slabs: Slabs;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly observers: Observers;
  readonly history: History | undefined;
  readonly graphs: Graphs;
  readonly prospects: Prospects;
  readonly shortage: Shortage;
  readonly allocator: Allocator;
  readonly waiters: Waiters;
  readonly sleep: Sleep;
  /** The live buffers from `allocateShared`. */
  readonly shared = new Set<SharedLifetime>();
  /** The limit counts whole steps of this. */
  readonly #limitStep: number;
  /** Streams of other devices that have used its buffers, which closing has to wait for too. */
  readonly #visitors = new SweptSet<Timeline>((timeline) => timeline.ended && timeline.over(timeline.mark()));
  readonly #state = { closed: false, asleep: false };
  readonly #leaveTable: () => void;

  constructor(
    device: GpuDevice,
    settings: Settings,
    makeKind: (pool: OwningPool) => PoolKind,
    handlers: Handlers = {},
  ) {
    const { context } = device;
    const { usage } = this;
    const state = this.#state;
    const checkOpen = () => this.checkOpen();
    const wakeWaiters = () => this.waiters.wake();
    this.device = device;
    this.settings = settings;
    this.guardBytes = settings.debug ? GUARD_BYTES : 0;
    const observers = this.observers = new Observers(Boolean(settings.history?.stacks || settings.debug));
    const history = this.history = settings.history && new History(settings.history.maxEvents);
    this.owner = {
      state,
      guardBytes: this.guardBytes,
      activate: (lane) => cache.activate(lane),
      setLabel: ({ block, bytes, lane }, label) => observers.recordOf(block, bytes, lane.stream).label = label,
      track: (graph) => graphs.track(graph),
      noteVisitor: (timeline) => this.#noteVisitor(timeline),
      free: (buffer) => free(freeParts, buffer),
      evict: (buffer) => evict(freeParts, buffer),
    };
    const kind = this.kind = makeKind(this.owner);
    const { totalBytes } = kind;

    // Opening the backend may throw, so it comes before anything that would have to be given back.
    const name = settings.backend;
    const onChange = history && observers.reserveChanged.bind(observers);
    const backend = name === "expandable" ? expandableBackend(context) : openSegmentBackend(name, context);
    this.#limitStep = "acquire" in backend ? 1 : backend.granularity;
    const reserve = this.reserve = new Reserve(roundDown(settings.limit, this.#limitStep), backend, onChange);
    this.#leaveTable = useTable();
    const idle = new Shelf();
    const budget = new SplitBudget(usage);
    const trading = new Trading();
    const growth = this.growth = "acquire" in backend
      ? new Segments(backend, { context, usage, reserve, budget, trading, idle })
      : new Pages(new Pager(backend, reserve, context), totalBytes, { usage, reserve, idle });
    const openPager = () =>
      new Pager(
        expandableBackend(context, "resizable buffers, shared buffers and graph memory need it"),
        reserve,
        context,
      );
    const arenas = this.arenas = new Arenas(reserve, growth instanceof Pages ? growth.pager : openPager);

    const cache = this.cache = new Cache({ owner: kind, usage, budget, trading, idle }, kind.ordered, (block) => {
      observers.reusable(block);
    });
    const slabs = this.slabs = new Slabs(budget, settings);
    const graphs = this.graphs = new Graphs({
      pending: cache.pending,
      arenas,
      launching: ({ timeline }) => {
        checkOpen();
        this.#noteVisitor(timeline);
      },
      closed: ({ lastRun }) => {
        if (lastRun !== undefined) this.#noteVisitor(lastRun.timeline);
        wakeWaiters();
      },
    });
    const prospects = this.prospects = new Prospects({ usage, cache, reserve, growth, arenas, graphs, totalBytes });
    const shortage = this.shortage = new Shortage(
      { device, settings, usage, cache, reserve, growth, arenas, graphs, prospects, observers, handlers, checkOpen },
    );
    const memory = { cache, slabs, reserve, growth, arenas, observers, prospects };
    const freeParts = { usage, cache, arenas, graphs, observers, wakeWaiters };
    this.allocator = new Allocator({ ...memory, usage, budget, graphs, shortage, checkOpen });
    this.waiters = new Waiters({ context, state, usage, cache, reserve, graphs, prospects, shortage });
    const work = () => [...context.timelines, ...this.#visitors];
    this.sleep = new Sleep({ ...memory, device, state, graphs, shortage, work, wakeWaiters });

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
    if (units * UNIT > this.prospects.capacity || !this.growth.preallocate(units)) {
      throw this.shortage.describe({ bytes: initialSize, units: unitsFor(initialSize), size: "large" });
    }
  }

  get closed(): boolean {
    return this.#state.closed;
  }

  get asleep(): boolean {
    return this.#state.asleep;
  }

  checkOpen(): void {
    if (this.closed) throw new TypeError("The pool is closed");
    if (this.asleep) throw new TypeError("The pool is asleep; await pool.wake() first");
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

  /** Throws for a request that is misuse. */
  request(lane: Lane, bytes: number): Request {
    this.checkOpen();
    lane.stream.checkOpen();
    const request = makeRequest(lane, bytes, this.guardBytes);
    if (!this.prospects.possible(request)) return request;
    checkLargest(request, this.guardBytes);
    const placement = bytes > 0 && this.graphs.placementOf(lane, request.units);
    return placement ? { ...request, size: "large", placement } : request;
  }

  /** Also throws for one that no amount of freeing could serve. */
  possibleRequest(lane: Lane, bytes: number): Request {
    const request = this.request(lane, bytes);
    if (!this.prospects.possible(request)) this.shortage.giveUp(request, false);
    return request;
  }

  allocate(lane: Lane<PoolKind>, bytes: number): PoolBuffer {
    const request = this.possibleRequest(lane, bytes);
    const block = this.allocator.allocate(request);
    return this.deliver(new this.kind.Buffer(lane, block, bytes), block, request);
  }

  /** A buffer, or undefined if the request would have to wait or fail. */
  tryAllocate(lane: Lane<PoolKind>, request: Request): PoolBuffer | undefined {
    const block = this.prospects.possible(request) ? this.allocator.tryAllocate(request) : undefined;
    return block === undefined ? block : this.deliver(new this.kind.Buffer(lane, block, request.bytes), block, request);
  }

  /** Finishes the buffer for a block that the allocator has just given. If `prepare` throws, it is freed. */
  deliver<B extends PoolBuffer>(handle: B, block: Block, { placement, prepare }: Delivery = {}): B {
    const { stream } = handle;
    const lifetime = () => PoolBuffer.lifetimeOf(handle);
    try {
      prepare?.();
      if (stream.graph !== undefined) lifetime().allocatedIn(stream.graph);
      if (placement !== undefined) {
        lifetime().users!.confined = true;
        this.graphs.confine(lifetime());
      }
      if (block !== NONE && poolRegionOf(block).founder === block) lifetime().freeCarefully();
      if (block !== NONE) this.observers.allocated({ block, stream, handle }, handle.byteLength);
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

  emptyCache(keep = 0): void {
    this.checkOpen();
    this.device.context.checkNotCapturing("empty the cache");
    trim(this, keep);
    if (keep === 0) this.kind.emptyCache();
    this.observers.report();
  }

  setLimit(given: number): void {
    const { reserve, settings } = this;
    const limit = roundDown(given, this.#limitStep);
    this.checkOpen();
    if (limit < reserve.bytes) {
      this.device.context.checkNotCapturing("lower the limit under the reserve");
      trimToLimit(this, limit);
    }
    reserve.setLimit(limit);
    settings.limit = given;
    settings.fromEnvironment = settings.fromEnvironment?.filter((key) => key !== "limit");
    this.growth.limitChanged?.();
    this.waiters.wake();
    this.observers.report();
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
    for (const buffer of this.shared) buffer.withdraw();
    this.graphs.revokeAll();
    context.ignoringFault(() => context.drain());
    for (const timeline of this.#visitors) context.ignoringFault(() => timeline.finish());
    this.sleep.close();
    const abandoned = this.kind.close();
    this.observers.close();
    this.usage.clear();
    this.slabs.close();
    this.arenas.close();
    this.growth.close(abandoned);
    // A faulted GPU cannot be told, and has lost its memory anyway.
    this.reserve.bytes = 0;
    this.cache.close();
    this.#leaveTable();
    context.resources.delete(this);
    this.observers.report();
  }
}
