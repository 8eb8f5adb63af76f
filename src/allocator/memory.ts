import type { Context } from "../device/context.ts";
import type { Release } from "../device/release_queue.ts";
import { type Fence, unpassed, waitUntilOver } from "../device/timeline.ts";
import { type Block, UNIT } from "../heap/block.ts";
import { largestBlocks } from "../heap/free_list.ts";
import { useTable } from "../heap/table.ts";
import { type BackendName, openUpstream } from "../resources/backends.ts";
import type { PagedHeap } from "../resources/paged_heap.ts";
import { Pages } from "../resources/pages.ts";
import type { FreeRun, MemoryResource } from "../resources/resource.ts";
import { Segments } from "../resources/segments.ts";
import { roundDown } from "../util/size.ts";
import { Pager, type PageSource } from "../vm/mapping.ts";
import { Reserve } from "../vm/reserve.ts";
import { VirtualRange } from "../vm/virtual_range.ts";
import { Cache } from "./cache.ts";
import { FreeRuns } from "./free_runs.ts";
import type { Request } from "./request.ts";
import { Slabs } from "./slabs.ts";

/** How many blocks of a list `eventualBytes` looks at, which keeps a failure quick however many holes there are. */
const MOST_SURVEYED = 256;

/** A virtual range outside the cache: a resizable or a shared buffer's, or graph memory. */
export interface Dedicated {
  readonly range: VirtualRange;
  /** Counts from 1 for graph memory, and is 0 for a buffer's. */
  readonly graphsId: number;
  /** From the range's start: a buffer's size, in whole units, or what the largest graph needs. */
  usedBytes: number;
  /** Whether its pages come and go one by one. Those that are live then have a record each. */
  piecewise?: boolean;
  /** While a graph is being captured in it. */
  heap?: PagedHeap;
  /** Once it has been given up, and waits for its work. */
  closing?: Release;
}

export interface MemoryOptions<Owner> {
  readonly backend: BackendName;
  readonly limit: number;
  /** What buffers find as their stream cache's `owner`. */
  readonly owner: Owner;
}

/** All the memory that a pool holds, how much of that could be given back, and the giving back. */
export class PoolMemory<Owner = unknown> {
  readonly context: Context;
  /** The most that the GPU could ever hold. */
  readonly totalBytes: number;
  readonly reserve: Reserve;
  readonly resource: MemoryResource;
  readonly cache: Cache<Owner>;
  readonly slabs: Slabs;
  readonly dedicated = new Set<Dedicated>();
  /** How many of those have been for graph memory. */
  graphMemories = 0;
  /** A pool of segments opens one only when it first needs pages, since its GPU may have no virtual memory. */
  pager: Pager | undefined;
  readonly #leaveTable: () => void;

  constructor(context: Context, { backend, limit, owner }: MemoryOptions<Owner>) {
    this.context = context;
    this.totalBytes = backend === "pinned" ? Infinity : context.call((driver) => driver.memoryInfo().total);
    // Opening the backend may throw, so it comes before anything that would have to be given back.
    const upstream = backend === "expandable" ? undefined : openUpstream(backend, context, limit);
    const reserve = this.reserve = new Reserve(limit, () => (upstream ?? this.pager!).availableBytes());
    this.pager = upstream ? undefined : new Pager(context, reserve, 'use backend: "mempool" or "malloc"');
    this.#leaveTable = useTable();
    const { usage, budget, idle } = this.cache = new Cache(context, owner, backend === "pinned");
    this.slabs = new Slabs(usage, budget);
    this.resource = upstream
      ? new Segments(upstream, { context, usage, reserve, budget, idle })
      : new Pages(this.pager!, usage, idle, this.totalBytes);
    reserve.limit = reserve.ceiling = this.roundLimit(limit);
  }

  /** The step in which its blocks' pages come, if it works in pages. */
  get pageBytes(): number | undefined {
    return this.resource instanceof Pages ? this.pager!.granularity : undefined;
  }

  roundLimit(limit: number): number {
    return roundDown(limit, this.pageBytes ?? 1);
  }

  setLimit(limit: number): void {
    this.resource.setLimit?.(limit);
    this.reserve.setLimit(limit);
    if (this.resource instanceof Segments) this.cache.budget.update(this.reserve.ceiling, this.reserve.bytes);
  }

  /** The most that could ever be live. */
  get capacity(): number {
    return Math.min(this.reserve.limit, this.totalBytes);
  }

  openPager(): Pager {
    const advice = "resizable, shared, sparse and spillable buffers and graph memory need it";
    return this.pager ??= new Pager(this.context, this.reserve, advice);
  }

  /** Reserves addresses. Undefined if the driver has none. */
  openDedicated(mostBytes: number, graphsId: number, source?: PageSource): Dedicated | undefined {
    const range = VirtualRange.reserve(this.openPager(), mostBytes, source);
    if (range === undefined) return undefined;
    const dedicated = { range, graphsId, usedBytes: 0 };
    this.dedicated.add(dedicated);
    return dedicated;
  }

  closeDedicated(dedicated: Dedicated, fences: readonly Fence[], onReusable?: () => void): void {
    const { range } = dedicated;
    dedicated.closing = range.pager.releases.add(fences, () => {
      this.dedicated.delete(dedicated);
      onReusable?.();
    });
    range.release(fences);
  }

  /** Takes in all that has finished, and waits for nothing. Returns whether there was any. */
  gatherAll(): boolean {
    const gathered = this.cache.gatherAll();
    const unmapped = this.pager?.releases.poll() ?? false;
    return this.slabs.dissolveEmpty() || gathered || unmapped;
  }

  /** What has to pass for all that is free to be of use. A pending block may need a second round. */
  fences(): Fence[] {
    return unpassed(this.cache.fenceAll(), this.pager?.releases.fences() ?? [], this.resource.fences?.() ?? []);
  }

  /** The same as waiting for those, for a caller that knows that no work is using the pool's memory. */
  assumeIdle(): void {
    this.cache.assumeIdle();
    this.slabs.dissolveEmpty();
    this.pager?.releases.drain();
  }

  /** Gives back what no work is using, until the reserve is down to `keep`. */
  trimFinished(keep: number): void {
    this.gatherAll();
    this.resource.trim(keep);
  }

  /** The same, after waiting for the pool's streams. */
  trim(keep: number): void {
    waitUntilOver(this.cache.streamCaches().map(({ stream }) => stream.timeline.now()));
    waitUntilOver(this.fences());
    this.trimFinished(keep);
    // Alias mappings that the trim has evicted may have work on other streams.
    waitUntilOver(this.pager?.releases.fences() ?? []);
    this.pager?.releases.poll();
  }

  #spareBytes(runs: readonly FreeRun[]): number {
    return runs.reduce((bytes, run) => bytes + this.resource.spareBytes(run), 0);
  }

  /** What could be given back from the idle lists as they are. */
  idleBytes(): number {
    return this.#spareBytes(new FreeRuns([]).around(this.resource.spareBlocks([this.cache.idle])));
  }

  /** What could be given back if these blocks were free too. It looks at every free block. */
  releasableBytes(freed: readonly Block[]): number {
    const unlisted = freed.concat(this.cache.binnedBlocks());
    const free = this.cache.allLists().flatMap((lists) => lists.blocks()).concat(unlisted);
    return this.#spareBytes(new FreeRuns(unlisted).afterDissolving(free));
  }

  /** What could be given back once queued work has finished. It is infinite if a hole would then hold the request. */
  eventualBytes(request?: Request): number {
    const all = this.cache.allLists();
    const pending = [...this.cache.pending.keys()];
    const listed = (["small", "large"] as const).map((size) =>
      all.map((lists) => largestBlocks(lists[size], MOST_SURVEYED))
    );
    // Blocks that would merge are in different lists, so all such are found as long as only one list is cut short.
    if (listed.some((lists) => lists.filter(({ length }) => length === MOST_SURVEYED).length > 1)) return Infinity;
    const runs = new FreeRuns(pending).afterDissolving(listed.flat(2).concat(pending, this.resource.spareBlocks(all)));
    const serves = ({ region, units }: FreeRun) =>
      units >= request!.units && (region.size === "large" || request!.size === "small");
    if (request !== undefined && request.placement === undefined && runs.some(serves)) return Infinity;
    return this.#spareBytes(runs) + (this.pager?.retiringBytes ?? 0);
  }

  /** The memory that a request adds: its block, or the pages that its place lacks. */
  addedBytes({ units, placement }: Pick<Request, "units" | "placement">): number {
    return placement?.missingBytes() ?? units * UNIT;
  }

  /** Gives back everything but the memory at `abandoned`. No work may be using it. It can be called again if it throws. */
  close(abandoned: readonly number[]): void {
    this.reserve.onChange = undefined;
    this.cache.releases.drain();
    this.pager?.close();
    this.dedicated.clear();
    this.slabs.close();
    this.resource.close(abandoned);
    // A faulted GPU cannot be told, and has lost its memory anyway.
    this.reserve.bytes = 0;
    this.cache.close();
    this.#leaveTable();
  }
}
