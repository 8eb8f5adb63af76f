import { type Release, ReleaseQueue } from "../device/release_queue.ts";
import type { Context } from "../device/context.ts";
import type { GpuStream } from "../device/stream.ts";
import { type Fence, unpassed } from "../device/timeline.ts";
import { type Block, bytesOf, listOf, NONE, unitsOf } from "../heap/block.ts";
import { findWhere, isEmpty, largestBlocks } from "../heap/free_list.ts";
import { Usage } from "../heap/usage.ts";
import { FreeLists, poolRegionOf, type SizeClass } from "../resources/free_lists.ts";
import { SplitBudget } from "../resources/split_budget.ts";
import { PATIENCE, visitInTurn } from "../util/rotation.ts";
import { type Commons, StreamCache } from "./stream_cache.ts";

/** How many of a list's largest blocks a miss tries to merge with their neighbours in other lists. */
const MOST_MERGED = 64;

/** A reason for every allocation and free to take the slow path. */
export type SlowReason = "capture" | "waiters" | "observed" | "asleep" | "closed";

/** A freed block that other streams still use. It returns to its own stream's cache when they are done. */
interface Pending {
  readonly home: StreamCache;
  readonly release: Release;
  readonly onReusable: (() => void) | undefined;
}

/** A pool's free blocks across all streams, and the ways in which they change hands. It never calls the backend. */
export class Cache<Owner = unknown> implements Commons<Owner> {
  readonly owner: Owner;
  readonly onHost: boolean;
  readonly usage = new Usage();
  readonly idle = new FreeLists();
  readonly pending = new Map<Block, Pending>();
  pendingBytes = 0;
  contended = false;
  readonly budget: SplitBudget = new SplitBudget(this.usage, this.pending);
  readonly releases: ReleaseQueue;
  /** The open streams' caches, by slot. */
  readonly #open: (StreamCache<Owner> | undefined)[] = [];
  /** The caches that are fast or may hold free blocks. A miss looks at no others. */
  readonly #active = new Set<StreamCache>();
  /** Closed streams' caches, until their work is seen to have finished. */
  readonly #closing = new Set<StreamCache>();
  readonly #slowReasons = new Set<SlowReason>();

  constructor(context: Context, owner: Owner, onHost: boolean) {
    this.owner = owner;
    this.onHost = onHost;
    this.releases = new ReleaseQueue(context);
  }

  /** An open stream's cache, if it has one yet. */
  existing(stream: GpuStream): StreamCache<Owner> | undefined {
    const cache = this.#open[stream.slot];
    return cache?.stream === stream ? cache : undefined;
  }

  of(stream: GpuStream): StreamCache<Owner> {
    const known = this.existing(stream);
    if (known !== undefined) return known;
    visitInTurn(this.#closing, PATIENCE, (cache) => this.#makeIdle(cache));
    while (this.#open.length < stream.slot) this.#open.push(undefined);
    return this.#open[stream.slot] = new StreamCache(stream, this);
  }

  streamClosed(slot: number): void {
    const cache = this.#open[slot];
    if (cache === undefined) return;
    this.#open[slot] = undefined;
    cache.fast = false;
    if (cache.ordered) this.#closing.add(cache);
  }

  /** Call it before a stream's cache gets free blocks. It also opens its fast paths, unless something speaks against. */
  activate(cache: StreamCache): void {
    if (!cache.ordered) return;
    this.#active.add(cache);
    cache.fast = this.#slowReasons.size === 0 && !cache.stream.closed;
  }

  /** While there is any such reason, no stream's cache is fast. Afterwards each becomes so again when it is next used. */
  setSlow(reason: SlowReason, applies: boolean): void {
    if (!applies) return void this.#slowReasons.delete(reason);
    this.#slowReasons.add(reason);
    for (const cache of this.#active) cache.fast = false;
  }

  /**
   * Takes back a block that is no longer counted as live. Its own stream may have it at once if that is ordered after
   * all of `fences`. Otherwise it is pending until they have passed.
   */
  release(block: Block, home: StreamCache, fences: readonly Fence[], onReusable?: () => void): void {
    const outstanding = home.ordered
      ? fences.filter((fence) => !home.stream.timeline.follows(fence))
      : unpassed(fences);
    if (outstanding.length === 0) return this.#put(block, home, onReusable);
    const release = this.releases.add(outstanding, () => this.#endPending(block, home));
    this.pending.set(block, { home, release, onReusable });
    this.pendingBytes += bytesOf(block);
    this.budget.noteFree(block);
  }

  #endPending(block: Block, taker: StreamCache): void {
    const { onReusable } = this.pending.get(block)!;
    this.pending.delete(block);
    this.pendingBytes -= bytesOf(block);
    this.#put(block, taker, onReusable);
  }

  #put(block: Block, cache: StreamCache, onReusable: (() => void) | undefined): void {
    onReusable?.();
    this.activate(cache);
    cache.putChecked(block);
  }

  /** Makes idle what a stream has finished with. Returns whether its cache is left with nothing, and so at rest. */
  #makeIdle(cache: StreamCache): boolean {
    cache.mergeBins();
    const settled = !cache.ordered || (cache.empty && !cache.stream.closed);
    if (!settled && !cache.makeIdle()) return false;
    cache.fast = false;
    if (cache.stream.closed) {
      cache.retire();
      this.#closing.delete(cache);
      this.#active.delete(cache);
    }
    return true;
  }

  /**
   * Brings within a stream's reach what the others have finished with, and waits for nothing. With many streams it
   * looks at only as many as it takes to find a block for the request.
   */
  gather(taker: StreamCache, size: SizeClass, units: number): void {
    this.releases.poll({ patience: PATIENCE });
    let visits = 0;
    visitInTurn(this.#active, PATIENCE, (other) => {
      if (other === taker || (++visits > PATIENCE && taker.bestFit(size, units) !== NONE)) return false;
      const atRest = this.#makeIdle(other);
      this.contended ||= !atRest;
      return atRest;
    });
  }

  /** The same for every stream, so that all that has finished is merged in the idle lists. Returns whether any was. */
  gatherAll(): boolean {
    let found = this.releases.poll();
    visitInTurn(this.#active, Infinity, (cache) => {
      cache.mergeBins();
      const held = !cache.empty;
      const done = this.#makeIdle(cache);
      found ||= held && done;
      return done;
    });
    return found;
  }

  /** Merges adjacent blocks that are in different lists of those that a stream may use. */
  mergeLists({ lists, ownLists, recent }: StreamCache, size: SizeClass): void {
    if (lists.filter((each) => !isEmpty(each[size])).length < 2) return;
    for (const own of ownLists) {
      for (const block of largestBlocks(own[size], MOST_MERGED)) {
        // An earlier merge may have swallowed it.
        if (listOf(block) === own[size]) recent.mergeAround(block, lists);
      }
    }
  }

  /**
   * Gives a stream memory that could serve a request but that other work may still be using, and makes the stream wait
   * for that work. Returns whether there was any.
   */
  handOver(taker: StreamCache, size: SizeClass, units: number): boolean {
    const { stream } = taker;
    // The host cannot wait in stream order, and a capture's waits would cover only its graph.
    if (!taker.ordered || stream.timeline.frozen) return false;
    const serves = (lists: FreeLists) =>
      [lists[size], lists.large].some((list) => findWhere(list, units, () => true) !== NONE);
    const giver = this.#active.values().find((other) => other !== taker && other.ownLists.some(serves));
    if (giver !== undefined) {
      stream.follow(giver.stream.timeline.now());
      giver.passOnTo(taker.recent);
      return true;
    }
    const [block] = [...this.pending.keys()]
      .filter((each) => unitsOf(each) >= units && (size === "small" || poolRegionOf(each).size === "large"))
      .sort((a, b) => unitsOf(a) - unitsOf(b));
    if (block === undefined) return false;
    const { home, release } = this.pending.get(block)!;
    for (const fence of [...release.fences, home.stream.timeline.now()]) stream.follow(fence);
    this.releases.cancel(release);
    this.#endPending(block, taker);
    return true;
  }

  /** What has to pass for every free block to be idle, and every pending one to be back in its stream's cache. */
  fenceAll(): Fence[] {
    for (const cache of this.#active) cache.fence();
    return this.releases.fences();
  }

  /** Makes every block idle, for a caller that knows that no work is using the pool's memory. */
  assumeIdle(): void {
    this.releases.drain();
    for (const cache of this.#active) cache.passOnTo(this.idle);
  }

  /** The caches of all the streams that have allocated, and may still have work. */
  streamCaches(): StreamCache[] {
    return [...this.#open, ...this.#closing].filter((cache) => cache?.ordered) as StreamCache[];
  }

  /** The lists that may hold blocks. */
  allLists(): FreeLists[] {
    return [this.idle, ...[...this.#active].flatMap((cache) => cache.ownLists)];
  }

  binnedBlocks(): Block[] {
    return [...this.#active].flatMap((cache) => cache.binnedBlocks());
  }

  /** Frees the free lists' rows in the table. */
  close(): void {
    for (const cache of this.streamCaches()) cache.retire();
    this.#active.clear();
    this.#closing.clear();
    this.idle.discard();
    this.usage.clear();
  }
}
