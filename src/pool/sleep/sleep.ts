// A sleeping pool keeps its addresses and all its blocks, and only the pages behind them go. So nothing that points
// into it has to be told. The pages are mapped and unmapped while other pages' copies run, which hides what that costs.
import type { GpuDevice } from "../../device/device.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Work } from "../../device/context.ts";
import { UNIT } from "../../heap/block.ts";
import { MiB } from "../../util/size.ts";
import { nextTurn } from "../../util/turn.ts";
import type { Graphs } from "../allocator/graphs.ts";
import type { Shortage } from "../allocator/shortage.ts";
import { releaseFinished, type TrimParts } from "../allocator/trim.ts";
import type { Lifetime } from "../buffer/lifetime.ts";
import type { Slot } from "../growth/pages/mapping.ts";
import { keptSpans, reservedSpans } from "./contents.ts";
import { type HostMemory, Image } from "./image.ts";

/** The event loop turns after each batch of pages, which is about a millisecond's work for the host or for the bus. */
const BATCH = { bytes: 64 * MiB, pages: 16 };
/** How many batches' copies are queued at a time. */
const MOST_QUEUED = 32;

const NO_ROOM = Symbol("no room");

export interface SleepParts extends TrimParts {
  readonly device: GpuDevice;
  readonly graphs: Graphs;
  readonly shortage: Shortage;
  /** The streams that may be using the pool's memory. */
  work(): Work[];
  /** `asleep` is true from the call of `sleep` until `wake` has succeeded. */
  readonly state: { readonly closed: boolean; asleep: boolean };
  wakeWaiters(): void;
}

export class Sleep {
  readonly #parts: SleepParts;
  /** The `sleep` or `wake` that is under way. */
  #transition: { readonly kind: "sleep" | "wake"; readonly done: Promise<void> } | undefined;
  /** From when pages begin to go until they are all back. */
  #saved: { image: Image; discarded: readonly Lifetime[] } | undefined;
  #stream: GpuStream | undefined;

  constructor(parts: SleepParts) {
    this.#parts = parts;
  }

  async sleep(discard: readonly Lifetime[], memory: HostMemory): Promise<void> {
    this.#stream ??= this.#parts.device.createStream();
    this.#setAsleep(true);
    await this.#run("sleep", async () => {
      try {
        await this.#fallAsleep(discard, memory);
      } catch (error) {
        // If the pages that have gone cannot come back either, it stays asleep, and `wake` can be tried again.
        await this.#wakeUp().catch(() => {});
        throw error;
      }
    });
  }

  async wake(): Promise<void> {
    while (this.#transition?.kind === "sleep") await this.#transition.done.catch(() => {});
    if (this.#parts.state.asleep) await (this.#transition?.done ?? this.#run("wake", () => this.#wakeUp()));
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
    this.#parts.state.asleep = asleep;
    this.#parts.cache.setCaution("asleep", asleep);
    this.#parts.wakeWaiters();
  }

  /** Lets the event loop turn, after which anything may have been closed. */
  async #pause(until?: Promise<unknown>): Promise<void> {
    await until;
    await nextTurn();
    this.#checkOpen();
  }

  #checkOpen(): void {
    if (this.#parts.state.closed) throw new TypeError("The pool was closed before sleep() or wake() had finished");
  }

  async #fallAsleep(discard: readonly Lifetime[], memory: HostMemory): Promise<void> {
    const { cache, slabs, growth, arenas, graphs, observers } = this.#parts;
    const stream = this.#stream!;
    await this.#pause(Promise.all(this.#parts.work().map((work) => work.drained())));
    observers.letGo(true);
    observers.report();
    this.#checkOpen();
    cache.assumeIdle();
    arenas.assumeIdle();
    arenas.collect({ patience: Infinity });
    slabs.dissolveEmpty();

    const spans = keptSpans(growth, arenas, new Set([...discard.map(({ block }) => block), ...graphs.scratch()]));
    const slots = this.#slots();
    const image = new Image();
    this.#saved = { image, discarded: discard };
    arenas.frozen = true;
    observers.fallAsleep(reservedSpans(growth, arenas));
    await image.reserve(memory, slots.filter(({ owner }) => owner), spans, () => this.#pause());

    const queued: { batch: Slot[]; ticket: number }[] = [];
    const unmapOldest = async (): Promise<void> => {
      const { batch, ticket } = queued.shift()!;
      await this.#pause(stream.timeline.done(ticket));
      if (image.lost) throw new TypeError("The PinnedPool given to sleep() was closed before that had finished");
      arenas.pager.unmap(batch);
    };
    for (const batch of batchesOf(slots)) {
      image.copy(batch, "out", stream);
      if (queued.push({ batch, ticket: stream.timeline.mark() }) === MOST_QUEUED) await unmapOldest();
    }
    while (queued.length > 0) await unmapOldest();
  }

  /**
   * In the order in which they go: second mappings before their pages, and small pages first, since those take longer
   * to unmap than to copy.
   */
  #slots(): Slot[] {
    const rank = ({ owner, page }: Slot) => owner ? page.bytes : 0;
    return this.#parts.arenas.pager.slots().sort((a, b) => rank(a) - rank(b));
  }

  async #wakeUp(): Promise<void> {
    this.#checkOpen();
    const { growth, arenas, observers } = this.#parts;
    if (this.#saved !== undefined) {
      const { image, discarded } = this.#saved;
      await this.#restore(image, discarded);
      this.#saved = undefined;
      arenas.frozen = false;
      observers.wakeUp(reservedSpans(growth, arenas));
      this.#setAsleep(false);
      image.discard();
    } else this.#setAsleep(false);
  }

  /** Maps and fills the pages that are missing, all or none. */
  async #restore(image: Image, discarded: readonly Lifetime[]): Promise<void> {
    const { arenas, observers } = this.#parts;
    const { pager } = arenas;
    const stream = this.#stream!;
    const { timeline } = stream;
    await this.#pause(timeline.drained());
    if (pager.slots().every(({ mapped }) => mapped)) return;
    this.#dropFreed();
    const slots = this.#slots().filter(({ mapped }) => !mapped);
    const tickets: number[] = [];
    const bytes = slots.reduce((sum, { owner, page }) => sum + (owner ? page.bytes : 0), 0);
    if (image.lost && bytes > 0) {
      throw new TypeError("Cannot wake the pool: the PinnedPool that held its contents was closed");
    }
    if (bytes > pager.availableBytes()) throw this.#noRoom(bytes);
    try {
      for (const batch of batchesOf(slots).reverse()) {
        if (!pager.map(batch)) throw NO_ROOM;
        image.copy(batch, "back", stream);
        await this.#pause(tickets.push(timeline.mark()) === MOST_QUEUED ? timeline.done(tickets.shift()!) : undefined);
      }
      await this.#pause(timeline.drained());
      observers.discarded(discarded.map(({ block }) => block));
    } catch (error) {
      await this.#pause(timeline.drained());
      pager.unmap(slots);
      throw error === NO_ROOM ? this.#noRoom(bytes) : error;
    }
  }

  /** What is free, or was freed during the sleep, need not come back. Its streams may be busy, but not with it. */
  #dropFreed(): void {
    const { cache, arenas } = this.#parts;
    cache.assumeIdle();
    arenas.assumeIdle();
    arenas.frozen = false;
    try {
      releaseFinished(this.#parts, 0);
    } finally {
      arenas.frozen = true;
    }
  }

  #noRoom(bytes: number): Error {
    return this.#parts.shortage.describeWake({ bytes, units: bytes / UNIT, size: "large" });
  }

  /** No work is left. */
  close(): void {
    this.#saved?.image.discard();
    this.#saved = undefined;
    this.#parts.state.asleep = false;
    this.#stream?.close();
  }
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
