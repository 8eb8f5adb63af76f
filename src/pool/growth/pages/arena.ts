// Memory that has addresses of its own, outside the cache: a resizable or a shared buffer's, or that of graphs.
import type { Fence, Timeline } from "../../../device/timeline.ts";
import { type Block, listOf, totalBytes } from "../../../heap/block.ts";
import { remove } from "../../../heap/free_list.ts";
import { regionOf } from "../../../heap/region.ts";
import { roundUp } from "../../../util/size.ts";
import { PATIENCE, visitInTurn } from "../../cache/rotation.ts";
import { PoolRegion, type Shelf } from "../../cache/shelf.ts";
import type { Reserve } from "../reserve.ts";
import { Loans } from "./loans.ts";
import { Mapping, type Pager, pageSize, type PageSource } from "./mapping.ts";

/** A page is at most this share of what lies before it, which bounds what shrinking can leave mapped. */
const SHARE_OF_OFFSET = 1 / 64;

/** A range of addresses with pages behind its first `bytes`. It grows and shrinks at its end. */
export class Arena {
  readonly base: number;
  /** How much is mapped. */
  bytes = 0;
  /** Its blocks that are not free, for snapshots. */
  blocksInUse: () => Block[] = () => [];
  /** Counts from 1 if graphs share it, and is 0 for a buffer's. */
  readonly graphsId: number;
  readonly mapping: Mapping;
  /** The latest capture's, if graphs share it. */
  loans: Loans | undefined;
  readonly #arenas: Arenas;
  /** Only for a shared buffer, which is one page, so that one descriptor passes it on. */
  readonly #source: PageSource | undefined;
  /** The pages past this go once the work that may use them has finished. */
  #wanted = 0;
  #closed = false;
  /** That work: fences, and streams whose fences are yet to be set. */
  #fences: Fence[] = [];
  readonly #users = new Set<Timeline>();
  /** Each graph has views of its own, which go once it is closed and that work has finished. */
  readonly #openLoans = new Set<Loans>();
  #endedLoans: Loans[] = [];

  constructor(mapping: Mapping, arenas: Arenas, graphsId: number, source?: PageSource) {
    this.#source = source;
    this.base = mapping.base;
    this.graphsId = graphsId;
    this.mapping = mapping;
    this.#arenas = arenas;
  }

  /** How many bytes of new pages it would take to reach `end`. */
  missingBytes(end: number): number {
    return Math.max(0, roundUp(end, this.#arenas.pager.granularity) - this.bytes);
  }

  /** The bytes that are on their way back. */
  get spareBytes(): number {
    return this.bytes - this.#keptBytes;
  }

  get #keptBytes(): number {
    return this.mapping.boundaryAfter(this.base + this.#wanted) - this.base;
  }

  /** Makes sure of pages up to `end`. Returns false, and changes nothing, if the limit or the GPU has no room. */
  grow(end: number): boolean {
    const { pager, reserve } = this.#arenas;
    const missing = this.missingBytes(end);
    const source = this.#source;
    if (missing > 0) {
      if (!source?.imported && (missing > reserve.room || missing > pager.availableBytes())) return false;
      if (!this.mapping.map(this.base + this.bytes, source ? [missing] : this.#pageSizes(missing), source)) {
        return false;
      }
      reserve.onChange?.("segment_map", this.base + this.bytes, missing);
      this.#setBytes(this.bytes + missing);
    }
    this.#wanted = Math.max(this.#wanted, end);
    return true;
  }

  #pageSizes(missing: number): number[] {
    const sizes: number[] = [];
    for (let at = this.bytes, left = missing; left > 0; at += sizes.at(-1)!, left -= sizes.at(-1)!) {
      sizes.push(pageSize(at, Math.min(left, at * SHARE_OF_OFFSET), this.#arenas.pager.granularity));
    }
    return sizes;
  }

  #setBytes(bytes: number): void {
    this.#arenas.count(this, bytes - this.bytes);
    this.bytes = bytes;
  }

  /** Gives up what lies past `end`, once `user` has done its present work and `fences` have passed. See `collect`. */
  shrink(end: number, user?: Timeline, fences: readonly Fence[] = []): void {
    this.#wanted = Math.min(this.#wanted, end);
    if (user !== undefined) this.#users.add(user);
    this.#fences.push(...fences);
    this.#arenas.shrinking.add(this);
  }

  /** Begins a graph's loans of its free pages. */
  openLoans(): Loans {
    this.loans = new Loans(this.#arenas.pager, this.#arenas.reserve, true);
    this.#openLoans.add(this.loans);
    return this.loans;
  }

  /** Gives up a closed graph's views, once its last run has passed. */
  closeLoans(loans: Loans, lastRun: Fence | undefined): void {
    this.#openLoans.delete(loans);
    this.#endedLoans.push(loans);
    this.shrink(Infinity, undefined, lastRun === undefined ? [] : [lastRun]);
  }

  /** Gives up all of it, and its addresses. */
  close(user?: Timeline): void {
    this.#closed = true;
    this.blocksInUse = () => [];
    this.shrink(0, user);
  }

  /** What has to pass before it can shrink. When `closing`, another library's stream may be gone, and is not touched. */
  fences(closing = false): Fence[] {
    for (const timeline of this.#users) {
      const fence = closing ? timeline.partingFence() : timeline.idle() ? undefined : timeline.fence();
      if (fence !== undefined) this.#fences.push(fence);
      this.#users.delete(timeline);
    }
    return this.#fences;
  }

  /** Whether `collect` would succeed. It changes nothing. */
  get finished(): boolean {
    return this.#users.size === 0 && this.#fences.every(({ timeline, ticket }) => timeline.peek(ticket));
  }

  /** For a caller that knows that no work is using it. */
  assumeIdle(): void {
    this.#users.clear();
    this.#fences = [];
  }

  /** Shrinks if its work has finished, since unmapping waits for none. Returns whether it has. */
  collect(closing: boolean): boolean {
    this.#fences = this.fences(closing).filter(({ timeline, ticket }) => !timeline.over(ticket));
    if (this.#fences.length > 0) return false;
    for (const loans of this.#endedLoans.splice(0)) loans.close();
    const kept = this.#keptBytes;
    const spare = this.bytes - kept;
    if (spare > 0) this.#arenas.reserve.onChange?.("segment_unmap", this.base + kept, spare);
    if (this.#closed) this.discard();
    else {
      this.mapping.unmap(this.mapping.slots(this.base + kept));
      this.#setBytes(kept);
    }
    return true;
  }

  /** Gives everything back. No work may be using it. `Pager.settle` completes this. */
  discard(): void {
    for (const loans of [...this.#openLoans, ...this.#endedLoans]) loans.close();
    this.mapping.close();
    this.#setBytes(0);
    this.#arenas.all.delete(this);
  }
}

/** The one block of a resizable or a shared buffer. */
export class ArenaRegion extends PoolRegion {
  override readonly reusable = false;
  readonly arena: Arena;

  constructor(arena: Arena, units: number) {
    super(arena.base, units);
    this.arena = arena;
  }

  /** The buffer has been freed, and all its users but the shelf's own stream have finished. */
  emptied({ user }: Shelf): void {
    remove(listOf(this.first), this.first);
    this.discard();
    this.arena.close(user === "graph" ? undefined : user);
  }
}

/** A pool's arenas. Their pages count towards its reserve, whatever its backend. */
export class Arenas {
  readonly all = new Set<Arena>();
  readonly shrinking = new Set<Arena>();
  readonly reserve: Reserve;
  bytes = 0;
  peakBytes = 0;
  /** The part of `bytes` that graphs share. */
  graphBytes = 0;
  /** While the pool sleeps its pages must stay as they are, and once it is closed it has none. */
  frozen = false;
  /** A pool of segments opens one only when it is first needed, since its GPU may have no virtual memory. */
  #pager: Pager | (() => Pager);
  #graphsIds = 0;

  constructor(reserve: Reserve, pager: Pager | (() => Pager)) {
    this.reserve = reserve;
    this.#pager = pager;
  }

  get pager(): Pager {
    return this.#pager = typeof this.#pager === "function" ? this.#pager() : this.#pager;
  }

  /** Finishes whatever an earlier failure of the driver has left owed. */
  settle(): void {
    if (typeof this.#pager !== "function") this.#pager.settle();
  }

  /** Reserves addresses. Undefined if the driver has none. */
  open(mostBytes: number, use: "buffer" | "graphs", source?: PageSource): Arena | undefined {
    const { pager } = this;
    const mapping = Mapping.reserve(pager, roundUp(Math.max(mostBytes, 1), pager.granularity));
    if (mapping === undefined) return undefined;
    const arena = new Arena(mapping, this, use === "graphs" ? ++this.#graphsIds : 0, source);
    this.all.add(arena);
    return arena;
  }

  count(arena: Arena, moreBytes: number): void {
    this.bytes += moreBytes;
    this.peakBytes = Math.max(this.peakBytes, this.bytes);
    if (arena.graphsId > 0) this.graphBytes += moreBytes;
  }

  /** The bytes that are on their way back, from all arenas or from those that are `counted`. */
  spareBytes(counted = (_arena: Arena) => true): number {
    let bytes = 0;
    for (const arena of this.shrinking) if (counted(arena)) bytes += arena.spareBytes;
    return bytes;
  }

  fences(): Fence[] {
    return [...this.shrinking].flatMap((arena) => arena.fences());
  }

  assumeIdle(): void {
    for (const arena of this.shrinking) arena.assumeIdle();
  }

  /** The bytes of resizable and shared buffers' pages that lie past their ends. It looks at every one. */
  slackBytes(): number {
    const buffers = [...this.all].filter(({ graphsId }) => graphsId === 0);
    return buffers.reduce((sum, arena) => sum + arena.bytes - totalBytes(arena.blocksInUse()), 0);
  }

  /**
   * Unmaps the pages that have been given up and that no work is using. It waits for nothing, and gives up after
   * meeting `patience` arenas that are busy.
   */
  collect({ patience = PATIENCE, closing = false } = {}): void {
    if (this.frozen) return;
    visitInTurn(this.shrinking, patience, (arena) => arena.collect(closing));
    this.settle();
  }

  close(): void {
    for (const arena of this.all) {
      for (const region of new Set(arena.blocksInUse().map(regionOf))) region.discard();
      arena.discard();
    }
    this.frozen = true;
    this.shrinking.clear();
    this.settle();
  }
}
