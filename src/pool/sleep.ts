// A sleeping pool keeps its addresses and all its blocks, and only the pages behind them go. So nothing that points
// into it has to be told. The pages are mapped and unmapped while other pages' copies run, which hides what that costs.
import { setAwake } from "../allocator/reclaimers.ts";
import type { Placement, Request } from "../allocator/request.ts";
import type { Resource } from "../device/context.ts";
import type { Driver } from "../device/driver.ts";
import type { GpuStream } from "../device/stream.ts";
import { type Fence, whenOver, whenReached } from "../device/timeline.ts";
import { NONE, UNIT } from "../heap/block.ts";
import type { BlockStorage } from "../storage/block_storage.ts";
import { MiB } from "../util/size.ts";
import { nextTurn } from "../util/turn.ts";
import type { Pager, Slot } from "../vm/mapping.ts";
import type { PoolCore } from "./core.ts";
import { HostImage } from "./host_image.ts";
import { keptSpans, reservedSpans } from "./sleep_contents.ts";

/** The event loop turns after each batch of pages, which is about a millisecond's work for the host or for the bus. */
const BATCH = { bytes: 64 * MiB, pages: 16 };
/** How many batches' copies are queued at a time. */
const MOST_QUEUED = 32;

/** The latest wake on each GPU. They take turns, since two at once could each take half of the room that either needs. */
const wakes = new WeakMap<Driver, Promise<unknown>[]>();

interface Saved {
  readonly image: HostImage;
  readonly discarded: readonly BlockStorage[];
  /** The slots whose bytes are only on the host. One stays here until a whole wake has succeeded. */
  readonly evicted: Set<Slot>;
}

export class Sleep implements Resource {
  readonly #core: PoolCore;
  readonly #pager: Pager;
  readonly #stream: GpuStream;
  /** The `sleep` or `wake` that is under way. */
  #transition: { readonly kind: "sleep" | "wake"; readonly done: Promise<void> } | undefined;
  #saved: Saved | undefined;

  constructor(core: PoolCore) {
    this.#core = core;
    this.#pager = core.memory.pager!;
    this.#stream = core.device.streams.create();
    core.parts.add(this);
  }

  async sleep(discard: readonly BlockStorage[], host: PoolCore): Promise<void> {
    this.#saved = { image: new HostImage(host), discarded: discard, evicted: new Set() };
    this.#setAsleep(true);
    await this.#run("sleep", async () => {
      try {
        await this.#fallAsleep(this.#saved!);
      } catch (error) {
        // If the pages that have gone cannot come back either, it stays asleep, and `wake` can be tried again.
        await this.#wakeInTurn().catch(() => {});
        throw error;
      }
    });
  }

  async wake(): Promise<void> {
    while (this.#transition?.kind === "sleep") await this.#transition.done.catch(() => {});
    if (this.#core.asleep) await (this.#transition?.done ?? this.#run("wake", () => this.#wakeInTurn()));
  }

  #run(kind: "sleep" | "wake", steps: () => Promise<void>): Promise<void> {
    // A waiter's handler may begin the next one before this has been seen to end.
    const done: Promise<void> = steps().finally(() => {
      if (this.#transition?.done === done) this.#transition = undefined;
    });
    this.#transition = { kind, done };
    return done;
  }

  #setAsleep(asleep: boolean): void {
    const core = this.#core;
    core.asleep = core.waiters.paused = asleep;
    core.memory.cache.setSlow("asleep", asleep);
    setAwake(core.memory, !asleep);
  }

  /** While the pages are away, changes to the reserve are only on paper, and `debug` has nothing to read. */
  #setAway(away: boolean): void {
    const core = this.#core;
    const { recorder, debug } = core;
    if (away === (core.sleepStream !== undefined)) return;
    core.sleepStream = away ? this.#stream : undefined;
    if (debug !== undefined) debug.absent = away;
    if (recorder.history === undefined) return;
    core.memory.reserve.onChange = away ? undefined : recorder.reserveChanged;
    for (const { address, bytes } of reservedSpans(core)) {
      recorder.reserveChanged(away ? "segment_unmap" : "segment_map", address, bytes);
    }
  }

  /** Waits for some work, and lets the event loop turn. After that anything may have been closed. */
  async #pause(...fences: Fence[]): Promise<void> {
    await whenReached(fences);
    await nextTurn();
    this.#checkOpen();
  }

  #checkOpen(): void {
    if (this.#core.closed) throw new TypeError("The pool was closed before sleep() or wake() had finished");
  }

  async #fallAsleep({ image, discarded, evicted }: Saved): Promise<void> {
    const core = this.#core;
    const stream = this.#stream;
    await this.#pause(...core.dependents.fences());
    core.debug?.letGo(true);
    core.debug?.findings.deliver();
    this.#checkOpen();
    core.memory.assumeIdle();

    const slots = inOrderOfLeaving([...this.#pager.mappings].flatMap((mapping) => mapping.allSlots()));
    this.#setAway(true);
    await image.reserve(slots.filter(({ owner }) => owner), keptSpans(core, discarded), () => this.#pause());

    const queued: { batch: Slot[]; copied: Fence }[] = [];
    const evictOldest = async (): Promise<void> => {
      const { batch, copied } = queued.shift()!;
      await this.#pause(copied);
      for (const slot of batch) {
        evicted.add(slot);
        this.#pager.unmap(slot);
      }
      this.#pager.releases.settle();
    };
    for (const batch of batchesOf(slots)) {
      image.copy(batch, "out", stream);
      if (queued.push({ batch, copied: stream.timeline.mark() }) === MOST_QUEUED) await evictOldest();
    }
    while (queued.length > 0) await evictOldest();
  }

  #wakeInTurn(): Promise<void> {
    const { driver, ordinal } = this.#core.device.context;
    const latest = wakes.get(driver) ?? [];
    const done = Promise.resolve(latest[ordinal]).then(() => this.#wakeUp());
    wakes.set(driver, latest);
    latest[ordinal] = done.catch(() => {});
    return done;
  }

  async #wakeUp(): Promise<void> {
    const core = this.#core;
    this.#checkOpen();
    const saved = this.#saved!;
    if (core.sleepStream !== undefined) await this.#pause(this.#stream.timeline.now());
    if (saved.evicted.size > 0) await this.#restore(saved);
    this.#saved = undefined;
    this.#setAway(false);
    this.#setAsleep(false);
    try {
      saved.image.discard();
      core.unpinStaging();
    } catch {
      // The pool is awake and whole. The host memory goes with the next `emptyCache` or close.
    }
  }

  /** Maps and fills the evicted pages, all or none. No copy may be running. */
  async #restore({ image, discarded, evicted }: Saved): Promise<void> {
    const core = this.#core;
    const pager = this.#pager;
    const stream = this.#stream;
    // This finishes the rollback of an earlier try. What is free, or was freed during the sleep, need not come back.
    core.memory.assumeIdle();
    core.memory.trimFinished(0);
    const bytes = ownedBytes([...evicted].filter(isCurrent));
    const queued: Fence[] = [];
    let missing = bytes;
    try {
      for (const batch of batchesOf(inOrderOfLeaving([...evicted].filter(isCurrent))).reverse()) {
        const batchBytes = ownedBytes(batch);
        await this.#obtain(bytes, {
          missingBytes: () => missing,
          take: () => missing <= pager.availableBytes() && pager.map(batch.filter(isCurrent)) ? NONE : undefined,
        });
        missing -= batchBytes;
        image.copy(batch.filter(isCurrent), "back", stream);
        await this.#pause(...queued.push(stream.timeline.mark()) === MOST_QUEUED ? [queued.shift()!] : []);
      }
      for (const storage of discarded) {
        const record = storage.freed ? undefined : core.recordOf(storage);
        if (record !== undefined) core.debug?.discarded(record, stream);
      }
      await this.#pause(stream.timeline.now());
    } catch (error) {
      await this.#rollBack([...evicted]).catch(() => {});
      throw error;
    }
  }

  /** Goes through the allocator, so that other pools' caches give way. `bytes` are those of the whole wake. */
  async #obtain(bytes: number, placement: Placement): Promise<void> {
    const core = this.#core;
    const cache = core.memory.cache.of(core.device.defaultStream);
    const request: Request = {
      cache,
      bytes,
      units: bytes / UNIT,
      size: "large",
      placement,
      waits: "promise",
      waking: true,
    };
    for (;;) {
      this.#pager.releases.settle();
      const outcome = core.allocator.attempt(request);
      if (outcome === NONE) return;
      if (!Array.isArray(outcome)) throw core.explain(request);
      await whenOver(outcome);
      this.#checkOpen();
    }
  }

  /** If the wait fails too, the release queue still has the step, and the next try runs it. */
  async #rollBack(slots: readonly Slot[]): Promise<void> {
    const { releases } = this.#pager;
    const copied = this.#stream.timeline.now();
    this.#checkOpen();
    releases.add([copied], () => slots.forEach((slot) => this.#pager.unmap(slot)));
    await this.#pause(copied);
    releases.poll();
  }

  /** No work is left. */
  close(): void {
    this.#saved?.image.discard();
    this.#saved = undefined;
    this.#core.asleep = false;
    this.#stream.close();
  }
}

function ownedBytes(slots: readonly Slot[]): number {
  return slots.reduce((sum, { owner, page }) => sum + (owner ? page.bytes : 0), 0);
}

/** Whether its mapping still has it. */
function isCurrent(slot: Slot): boolean {
  return slot.mapping.slotAt(slot.address) === slot;
}

/** Aliases go before their pages, and small pages first, since those take longer to unmap than to copy. */
function inOrderOfLeaving(slots: Slot[]): Slot[] {
  const rank = ({ owner, page }: Slot) => owner ? page.bytes : 0;
  return slots.sort((a, b) => rank(a) - rank(b));
}

function batchesOf(slots: readonly Slot[]): Slot[][] {
  const batches: Slot[][] = [];
  let bytes = Infinity;
  for (const slot of slots) {
    if (bytes >= BATCH.bytes || batches.at(-1)!.length === BATCH.pages) {
      batches.push([]);
      bytes = 0;
    }
    batches.at(-1)!.push(slot);
    bytes += slot.page.bytes;
  }
  return batches;
}
