import type { Context } from "../../device/context.ts";
import type { Cache } from "../cache/cache.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Prospects } from "./prospects.ts";
import type { Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";

interface Waiter {
  readonly request: Request;
  /** Settles the promise and returns true if there is room. Never blocks. */
  attempt(): boolean;
  reject(error: unknown): void;
}

export interface WaiterParts {
  readonly context: Context;
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly prospects: Prospects;
  readonly shortage: Shortage;
}

const RETRY_MS = 100;

/** The queue behind `allocateAsync`: first come, first served. */
export class Waiters {
  readonly #parts: WaiterParts;
  readonly #queue = new Set<Waiter>();
  #scheduled = false;
  #timer: ReturnType<typeof setTimeout> | undefined;
  /** Counts wakings, so that a wait for the GPU that has been overtaken is ignored. */
  #round = 0;

  constructor(parts: WaiterParts) {
    this.#parts = parts;
  }

  get any(): boolean {
    return this.#queue.size > 0;
  }

  /** Resolves with the first result of `attempt`, which is tried in its turn whenever memory is freed. */
  join<T>(request: Request, attempt: () => T | undefined, signal?: AbortSignal): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const leave = () => {
      signal?.removeEventListener("abort", abort);
      this.#queue.delete(waiter);
      if (this.any) return;
      clearTimeout(this.#timer);
      this.#parts.cache.setCaution("waiters", false);
    };
    const waiter: Waiter = {
      request,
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
      this.#parts.cache.setCaution("waiters", true);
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
    const { usage, reserve, cache, prospects, shortage } = this.#parts, round = ++this.#round;
    clearTimeout(this.#timer);
    for (const waiter of this.#queue) {
      try {
        if (waiter.attempt()) {
          // What was left over of its block may be on a busy stream.
          settled = false;
          continue;
        }
        if (!settled && prospects.withinReach(waiter.request)) return void this.#settle(round);
        if (usage.units > 0 || cache.pending.graphBytes > 0) {
          // When it is the GPU that is full, another pool or process may make room, and tells no one.
          const gpuIsFull = reserve.ceiling < reserve.limit || reserve.refusal !== undefined;
          if (gpuIsFull && prospects.withinLimit(waiter.request)) this.#timer = setTimeout(() => this.wake(), RETRY_MS);
          return;
        }
        // No other task holds anything that it could free.
        shortage.giveUp(waiter.request, true);
        return this.wake();
      } catch (error) {
        waiter.reject(error);
      }
    }
  }

  async #settle(round: number): Promise<void> {
    const { cache, growth, context } = this.#parts;
    try {
      // Twice, because pending blocks come back to their own streams first.
      for (let pass = 0; pass < 2 && round === this.#round && this.any; pass++) {
        const fences = [...cache.fenceAll(), ...growth.fences()];
        await Promise.allSettled(fences.map(({ timeline, ticket }) => timeline.done(ticket)));
        if (this.any) context.checkHealthy();
      }
      // A free may have come since the fences were set, and have its waking still queued.
      if (round === this.#round && !this.#scheduled) this.#serve(true);
    } catch (error) {
      this.rejectAll(error);
    }
  }

  rejectAll(error: unknown): void {
    for (const waiter of this.#queue) waiter.reject(error);
  }
}
