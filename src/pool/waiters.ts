import { UNIT } from "../heap/block.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { giveUp } from "./request.ts";

interface Waiter {
  readonly lane: Lane;
  readonly bytes: number;
  /** Settles the promise and returns true if there is room. Never blocks. */
  attempt(): boolean;
  reject(error: unknown): void;
}

const RETRY_MS = 100;

/** The queue behind `allocateAsync`: first come, first served. */
export class Waiters {
  readonly #core: PoolCore;
  readonly #queue = new Set<Waiter>();
  #scheduled = false;
  #timer: ReturnType<typeof setTimeout> | undefined;
  /** Counts wakings, so that a wait for the GPU that has been overtaken is ignored. */
  #round = 0;

  constructor(core: PoolCore) {
    this.#core = core;
  }

  get any(): boolean {
    return this.#queue.size > 0;
  }

  /** Resolves with the first result of `attempt`, which is tried in its turn whenever memory is freed. */
  join<T>(lane: Lane, bytes: number, attempt: () => T | undefined, signal?: AbortSignal): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const leave = () => {
      signal?.removeEventListener("abort", abort);
      this.#queue.delete(waiter);
      if (this.any) return;
      clearTimeout(this.#timer);
      this.#core.refresh();
    };
    const waiter: Waiter = {
      lane,
      bytes,
      attempt() {
        const result = attempt();
        if (result === undefined) return false;
        leave();
        resolve(result);
        return true;
      },
      reject(error) {
        leave();
        reject(error);
      },
    };
    const abort = () => {
      waiter.reject(signal!.reason);
      this.wake();
    };
    signal?.addEventListener("abort", abort);
    this.#queue.add(waiter);
    if (this.#queue.size === 1) {
      this.#core.refresh();
      this.wake();
    }
    return promise;
  }

  /** Serves the queue soon, but not inside the caller's `free()`. */
  wake(): void {
    if (this.#scheduled || !this.any) return;
    this.#scheduled = true;
    queueMicrotask(() => {
      this.#scheduled = false;
      this.#serve(false);
    });
  }

  /** `settled` says that all freed memory has just become idle, so that only another free can help. */
  #serve(settled: boolean): void {
    const { usage, reserve, cache } = this.#core, round = ++this.#round;
    clearTimeout(this.#timer);
    for (const waiter of this.#queue) {
      try {
        if (settled) cache.collectAll();
        if (waiter.attempt()) {
          // What was left over of its block may be on a busy stream.
          settled = false;
          continue;
        }
        if (usage.units * UNIT + waiter.bytes > reserve.limit) return;
        if (!settled) return void this.#settle(round);
        if (usage.units > 0 || cache.pending.bytes > 0) {
          // When it is the GPU that is full, another pool or process may make room, and tells no one.
          if (waiter.bytes <= reserve.room) this.#timer = setTimeout(() => this.wake(), RETRY_MS);
          return;
        }
        // No other task holds anything that it could free.
        giveUp(waiter.lane, waiter.bytes, true);
        return this.wake();
      } catch (error) {
        waiter.reject(error);
      }
    }
  }

  async #settle(round: number): Promise<void> {
    const { cache, context } = this.#core;
    try {
      // Twice, because pending blocks come back to their own streams first.
      for (let pass = 0; pass < 2 && round === this.#round && this.any; pass++) {
        await Promise.allSettled(cache.fenceAll().map(({ timeline, ticket }) => timeline.done(ticket)));
        if (this.any) context.checkHealthy();
      }
      if (round === this.#round) this.#serve(true);
    } catch (error) {
      this.rejectAll(error);
    }
  }

  rejectAll(error: unknown): void {
    for (const waiter of this.#queue) waiter.reject(error);
  }
}
