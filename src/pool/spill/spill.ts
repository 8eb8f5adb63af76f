// A pool's spillable buffers: bringing them back for their work, fetching ahead, and evicting for plain requests.
import { OutOfMemoryError } from "../../allocator/out_of_memory.ts";
import type { Reclaimer, Shortage } from "../../allocator/reclaimers.ts";
import type { Placement, Request } from "../../allocator/request.ts";
import { type Fence, unpassed, waitUntilOver, whenOver } from "../../device/timeline.ts";
import { NONE, UNIT } from "../../heap/block.ts";
import { formatSize } from "../../util/size.ts";
import { nextTurn } from "../../util/turn.ts";
import type { PoolRequest } from "../buffers.ts";
import type { PoolCore, Spilling } from "../core.ts";
import { type Frame, Frames } from "./frames.ts";
import { IdleCache } from "./idle_cache.ts";
import { comingNext, distanceOf, type Ranked, type Victim, Victims } from "./policy.ts";
import type { Residency, SpillableStorage, SpillPage } from "./storage.ts";
import { dropCopy, hasCopy, type Steps, Swap } from "./swap.ts";

/** While there are victims, this share of the GPU is left to other libraries, which take memory as they go. */
const HEADROOM = 1 / 128;
/** Mapping this many pages takes a few milliseconds. */
const PAGES_IN_TURN = 64;

function finish<T>(steps: Steps<T>): T {
  for (;;) {
    const step = steps.next();
    if (step.done) return step.value;
    try {
      waitUntilOver(step.value);
    } catch (error) {
      steps.throw(error);
    }
  }
}

/** The first wait of some steps, after which they are given up. Undefined if they have finished without one. */
function firstWait(steps: Steps<unknown>): Fence[] | undefined {
  const [wait] = steps;
  return wait;
}

export class Spill implements Residency, Reclaimer, Spilling {
  readonly #core: PoolCore;
  readonly #all = new Set<SpillableStorage>();
  readonly #frames: Frames;
  readonly #swap: Swap;
  readonly #idleCache: IdleCache;
  /** Counts the uses of buffers, and the pieces of work that they were in. */
  #now = 0;
  #work = 0;
  #lookedAhead = true;
  #cycleEnd = 0;
  #lastTurn = Promise.resolve();
  /** The bytes of all pages that have no frame. */
  #missingBytes = 0;
  /** Why the present plain request could not evict. */
  refusal: string | undefined;

  constructor(core: PoolCore) {
    const { reclaimers } = core.allocator;
    this.#core = core;
    this.#frames = new Frames(core.memory);
    this.#swap = new Swap(core, this.#all);
    this.#idleCache = new IdleCache(core.memory);
    core.spilling = core.allocator.evictable = this;
    core.device.context.hasEvictables = true;
    core.parts.add(this);
    reclaimers.splice(reclaimers.indexOf(core.handlers), 0, this);
  }

  add(storage: SpillableStorage): void {
    this.#all.add(storage);
    this.#missingBytes += storage.missingBytes;
  }

  /** For a new buffer, which has yet to be used. */
  giveFrames(storage: SpillableStorage): void {
    storage.pins++;
    try {
      this.#demand(storage);
    } finally {
      storage.pins--;
    }
  }

  remove(storage: SpillableStorage): void {
    const core = this.#core;
    if (!this.#all.delete(storage)) return;
    this.#missingBytes -= storage.missingBytes;
    for (const page of storage.pages) {
      if (page.frame !== undefined) this.#frames.release(storage.detach(page, []), core.withSleep(page.lastWork));
      dropCopy(page);
    }
    const fences = unpassed(storage.fences(), ...storage.pages.map(({ lastWork }) => lastWork));
    storage.mapping.pager.releases.add(core.withSleep(fences), () => storage.mapping.close());
  }

  bringIn(storage: SpillableStorage): void {
    this.#core.checkOpen();
    if (this.#lookedAhead) this.#work++;
    this.#lookedAhead = false;
    // A run of calls on one buffer is one use.
    if (storage.lastWork < this.#work - 1) storage.forecast.noteUse(++this.#now);
    storage.lastWork = this.#work;
    storage.prefetched = undefined;
    if (this.#now >= this.#cycleEnd) {
      this.#cycleEnd = this.#now + this.#all.size;
      this.#idleCache.endCycle();
    }
    if (storage.missingBytes > 0) this.#demand(storage);
  }

  /** Brings back a pinned buffer, or throws. */
  #demand(storage: SpillableStorage): void {
    this.#checkFits(storage);
    finish(this.#restore(storage, -Infinity));
  }

  async pinGradually(storage: SpillableStorage, signal?: AbortSignal): Promise<() => void> {
    const previous = this.#lastTurn;
    const { promise, resolve } = Promise.withResolvers<void>();
    this.#lastTurn = promise;
    await previous;
    storage.pins++;
    function unpin(): void {
      storage.pins--;
      resolve();
    }
    try {
      await this.#bringInGradually(storage, signal);
    } catch (error) {
      unpin();
      throw error;
    }
    return unpin;
  }

  async #bringInGradually(storage: SpillableStorage, signal?: AbortSignal): Promise<void> {
    const inTurns = async (begin: () => Steps<unknown>): Promise<void> => {
      for (let wait = firstWait(begin()); wait !== undefined; wait = firstWait(begin())) {
        await whenOver(wait);
        await nextTurn();
        signal?.throwIfAborted();
        this.#core.checkOpen();
      }
    };
    this.#core.checkOpen();
    if (storage.missingBytes > 0) this.#checkFits(storage);
    await inTurns(() => this.#restore(storage, -Infinity));
    if (!this.#all.has(storage)) return;
    this.bringIn(storage);
    this.#lookedAhead = true;
    await inTurns(() => this.#fetchAhead());
  }

  #checkFits(storage: SpillableStorage): void {
    const { reserve } = this.#core.memory;
    // If all that is pinned cannot fit, nothing is evicted in vain.
    const needed = () => this.#sum((each) => each.pins > 0 ? each.missingBytes : 0);
    const fits = () => {
      const lacking = needed() - this.evictableBytes;
      return lacking <= 0 || lacking <= reserve.measureRoom() ? NONE : undefined;
    };
    const wholeUnits = this.#sum((each) => each.pins > 0 ? each.pageBytes : 0) / UNIT;
    if (fits() === undefined) {
      this.#core.obtain(this.#request(storage, needed(), { wholeUnits, missingBytes: needed, take: fits }));
    }
  }

  #request({ record: { frames } }: SpillableStorage, bytes: number, placement: Placement): PoolRequest {
    const cache = this.#core.cacheOf(this.#core.device.defaultStream);
    return { cache, bytes, units: bytes / UNIT, size: "large", placement, waits: "host", frames };
  }

  lookAhead(): void {
    if (this.#lookedAhead) return;
    this.#lookedAhead = true;
    if (this.#missingBytes > 0) finish(this.#fetchAhead());
  }

  *#fetchAhead(): Steps {
    const next = comingNext(this.#all, this.#now);
    for (const { storage } of next) {
      if (storage.missingBytes === 0) continue;
      try {
        if (!(yield* this.#restore(storage, next.at(-1)!.distance))) return;
      } catch (error) {
        // If the host is still full when the buffer is needed, that is the time to say so.
        if (error instanceof OutOfMemoryError) return;
        throw error;
      }
    }
  }

  prefetch(storage: SpillableStorage): void {
    if (storage.prefetched === "moving") return;
    storage.prefetched = "waiting";
    const wait = firstWait(this.#restore(storage, 0));
    if (wait === undefined) return;
    storage.prefetched = "moving";
    // Whatever stops it now, the buffer's next use will meet too, and can throw.
    this.#keepFetching(storage, wait).catch(() => {}).then(() => storage.prefetched &&= "waiting");
  }

  async #keepFetching(storage: SpillableStorage, wait: Fence[] | undefined): Promise<void> {
    const core = this.#core;
    while (wait !== undefined) {
      await whenOver(wait);
      await nextTurn();
      if (core.closed || core.asleep || storage.prefetched !== "moving") return;
      wait = firstWait(this.#restore(storage, 0));
    }
  }

  /**
   * Gives a buffer's pages frames: new ones while there is room, and then those of buffers that are farther than
   * `nearest`. With none of those left it gives up and returns false, unless the buffer is needed now.
   */
  *#restore(storage: SpillableStorage, nearest: number): Steps<boolean> {
    let victims: Victims | undefined;
    let restored = 0;
    try {
      for (const page of storage.pages) {
        while (page.frame === undefined && this.#all.has(storage)) {
          if (victims === undefined && !this.#hasRoom(page.bytes)) {
            // Pages that are on their way back cost no more copies.
            const { pager } = storage.mapping;
            pager.releases.poll();
            if (nearest < 0 && pager.retiringBytes >= page.bytes) {
              yield pager.releases.fences();
              pager.releases.poll();
            }
            this.#idleCache.take(storage.missingBytes);
            if (!this.#hasRoom(page.bytes)) victims = this.#victims(nearest, 0, (other) => other !== storage);
          }
          const victim = victims?.next(page.bytes, storage.mappedAt(page));
          if (!(yield* this.#restorePage(storage, page, victim, victims === undefined, nearest))) return false;
          if (++restored % PAGES_IN_TURN === 0) yield [];
        }
      }
    } finally {
      if (restored > 0) this.#swap.endCopies("back");
    }
    return true;
  }

  *#restorePage(
    storage: SpillableStorage,
    page: SpillPage,
    victim: Victim | undefined,
    hasRoom: boolean,
    nearest: number,
  ): Steps<boolean> {
    const needed = nearest < 0;
    // With both sides full, bytes that are on the host must still be within reach.
    const mustSwap = needed && hasCopy(page);
    if (victim === undefined && !hasRoom && !needed) return false;
    // Unmapping is not in stream order. In a cycle, this work was queued a whole round ago.
    const mapped = storage.mappedAt(page);
    const busy = mapped === undefined || mapped === victim?.page.frame?.page ? [] : page.lastWork;
    if (!busy.every(({ timeline, value }) => timeline.over(value))) yield [...busy];

    if (victim?.page.bytes === page.bytes) {
      const frame = yield* this.#evict(victim, mustSwap);
      this.#fill(storage, page, frame, victim.page.lastWork);
      return true;
    }
    if (victim !== undefined) {
      // The frame is of another size, so the driver has to have it back.
      this.#frames.release(yield* this.#evict(victim, mustSwap), victim.page.lastWork);
      yield [...victim.page.lastWork];
      this.#core.memory.pager!.releases.poll();
    }
    let frame = this.#frames.create(page.bytes);
    if (frame === undefined && victim !== undefined) return true;
    if (frame === undefined && !needed) return false;
    if (frame === undefined) {
      const take = () => (frame = this.#frames.create(page.bytes)) && NONE;
      this.#core.obtain(this.#request(storage, page.bytes, { missingBytes: () => page.bytes, take }));
    }
    // A handler may have freed the buffer, or used it.
    if (page.frame === undefined && this.#all.has(storage)) this.#fill(storage, page, frame!, []);
    else this.#frames.release(frame!, []);
    return true;
  }

  #hasRoom(bytes: number): boolean {
    const { reserve, resource, pager, totalBytes } = this.#core.memory;
    return bytes <= reserve.room - resource.cachedBytes && bytes + HEADROOM * totalBytes <= pager!.availableBytes();
  }

  *#evict(victim: Victim, evenUnpinned = false): Steps<Frame> {
    const { page } = victim;
    try {
      yield* this.#swap.findHostRoom(page);
    } catch (error) {
      if (!(evenUnpinned && error instanceof OutOfMemoryError)) throw error;
    }
    const frame = this.#swap.evict(victim);
    this.#missingBytes += page.bytes;
    return frame;
  }

  /** If it fails, the frame goes back to the system. */
  #fill(storage: SpillableStorage, page: SpillPage, frame: Frame, fences: readonly Fence[]): void {
    try {
      if (!storage.mapping.point(storage.address + page.offset, frame)) throw this.#core.explain(page.bytes);
      this.#swap.restore(storage, page, frame, fences);
      this.#missingBytes -= page.bytes;
    } catch (error) {
      this.#frames.release(frame, fences);
      throw error;
    }
  }

  /** `moreBytes` are about to go to the system. */
  #victims(nearest: number, moreBytes: number, wanted: (storage: SpillableStorage) => boolean): Victims {
    const candidates: Ranked[] = [];
    for (const storage of this.#all) {
      const distance = distanceOf(storage, this.#now, this.#all.size);
      if (storage.pins === 0 && distance > nearest && wanted(storage)) candidates.push({ storage, distance });
    }
    return new Victims(candidates, this.#missingBytes + moreBytes);
  }

  #sum(bytesOf: (storage: SpillableStorage) => number): number {
    let bytes = 0;
    for (const storage of this.#all) bytes += bytesOf(storage);
    return bytes;
  }

  get evictableBytes(): number {
    return this.#sum(({ pins, pageBytes, missingBytes }) => pins === 0 ? pageBytes - missingBytes : 0);
  }

  /** A request that may not wait can have only what needs no copy, and has no work queued. */
  #isEvictableFor({ waits }: Pick<Request, "waits">, storage: SpillableStorage): boolean {
    if (waits !== "never" || storage.pins > 0) return storage.pins === 0;
    return storage.pages.every(({ dirty }) => !dirty) &&
      storage.fences().every(({ timeline, value }) => timeline.over(value));
  }

  reclaimable({ request, eventualBytes, bytes }: Shortage): number {
    this.refusal = undefined;
    if (request.waking) return -Infinity;
    const resident = [...this.#all].filter((each) => this.#isEvictableFor(request, each)).flatMap(({ pages }) => pages)
      .filter(({ frame }) => frame !== undefined);
    let room = this.#swap.room;
    let all = eventualBytes;
    let withinLimit = eventualBytes;
    for (const page of resident) {
      if (page.dirty || hasCopy(page)) room -= page.usedBytes;
      all += page.bytes;
      if (room >= 0) withinLimit = all;
    }
    if (withinLimit < bytes && all >= bytes) {
      this.refusal = `Spilling would make room, but the spillLimit of ${formatSize(this.#swap.limit)} is too small.`;
    }
    return withinLimit;
  }

  reclaim(shortage: Shortage): boolean | Fence[] {
    const { request, eventualBytes } = shortage;
    const pager = this.#core.memory.pager!;
    const before = this.#missingBytes;
    if (request.waits === "promise" && pager.retiringBytes > 0 && eventualBytes >= shortage.bytes) {
      return pager.releases.fences();
    }
    // Where it is holes that stand in the way, only trying tells how much it takes.
    const steps = this.#giveUp(request, Math.max(1, shortage.bytes - (eventualBytes < Infinity ? eventualBytes : 0)));
    try {
      if (request.waits === "promise") return firstWait(steps) ?? this.#missingBytes > before;
      finish(steps);
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
      this.refusal = error.message;
    } finally {
      this.#idleCache.noteEviction(this.#missingBytes - before);
    }
    return this.#missingBytes > before;
  }

  /** Evicts `bytes` or more, and gives their frames to the system. */
  *#giveUp(request: Pick<Request, "waits">, bytes: number): Steps {
    const victims = this.#victims(-Infinity, bytes, (storage) => this.#isEvictableFor(request, storage));
    for (let victim = victims.next(); victim !== undefined && bytes > 0; victim = victims.next()) {
      this.#frames.release(yield* this.#evict(victim), victim.page.lastWork);
      bytes -= victim.page.bytes;
    }
  }

  evict(bytes: number): void {
    finish(this.#giveUp({ waits: "host" }, bytes));
  }

  get figures(): Spilling["figures"] {
    const { evictedBytes, restoredBytes } = this.#swap;
    const spilled = [...this.#all].filter(({ missingBytes }) => missingBytes > 0).map(({ record, pages }) => ({
      record,
      bytes: pages.reduce((sum, { frame, usedBytes }) => sum + (frame === undefined ? usedBytes : 0), 0),
    }));
    return { spilled, evictedBytes, restoredBytes, pinnedBytes: this.#swap.pinnedBytes };
  }

  trim(): void {
    this.#swap.trim();
  }

  close(): void {
    this.#all.clear();
    this.#swap.close();
  }
}
