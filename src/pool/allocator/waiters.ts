import type { Context } from "../../device/context.ts";
import type { Cache } from "../cache/cache.ts";
import type { Lane } from "../cache/lane.ts";
import type { Usage } from "../cache/usage.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Graphs } from "./graphs.ts";
import type { Prospects } from "./prospects.ts";
import type { Request } from "./request.ts";
import type { Shortage } from "./shortage.ts";

/** What the queues need of a tenant. Each has a queue of its own, so that none holds up another. */
export interface QueuedTenant {
  /** Whether it has room for a request. */
  admits(bytes: number): boolean;
}

export interface Claim<T> {
  readonly request: Request;
  readonly tenant: QueuedTenant;
  /** The result, if there is room. Never blocks. */
  attempt(): T | undefined;
  readonly signal: AbortSignal | undefined;
}

interface Waiter {
  readonly request: Request;
  /** The round after which it joined. */
  readonly since: number;
  /** Settles the promise and returns true if there is room. */
  attempt(): boolean;
  reject(error: unknown): void;
}

export interface WaiterParts {
  readonly context: Context;
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly graphs: Graphs;
  readonly prospects: Prospects;
  readonly shortage: Shortage;
  readonly state: { readonly asleep: boolean };
}

/** What the head of a queue is waiting for. Only a free of the tenant's own makes room under its cap. */
type Obstacle = "nothing" | "its cap" | "queued work" | "a free" | "the GPU";

const RETRY_MS = 100;

/** The queues behind `allocateAsync`. Each is first come, first served. */
export class Waiters {
  count = 0;
  readonly #parts: WaiterParts;
  readonly #queues = new Map<QueuedTenant, Set<Waiter>>();
  #scheduled = false;
  #timer: ReturnType<typeof setTimeout> | undefined;
  /** Counts how often the queues have been served. */
  #round = 0;
  /** Whether it is waiting for the work that uses freed memory, and the round in which the last such wait began. */
  #settling = false;
  #waitedSince = 0;
  /** For each stream, the least request that has failed in this round. A larger one is not worth trying. */
  readonly #failed = new Map<Lane, { request: Request; obstacle: Obstacle }>();
  /** Whether all freed memory has just become idle, so that only another free can help. */
  #settled = false;
  /** Whether this round has changed anything, which may help a queue that it had passed already. */
  #progress = false;

  constructor(parts: WaiterParts) {
    this.#parts = parts;
  }

  countFor(tenant: QueuedTenant): number {
    return this.#queues.get(tenant)?.size ?? 0;
  }

  /** Resolves with the first result of `attempt`, which is tried in its turn whenever memory is freed. */
  join<T>({ request, tenant, attempt, signal }: Claim<T>): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const queue = this.#queues.get(tenant) ?? new Set();
    const leave = () => {
      if (!queue.delete(waiter)) return;
      this.#progress = true;
      signal?.removeEventListener("abort", abort);
      if (queue.size === 0) this.#queues.delete(tenant);
      if (--this.count > 0) return;
      clearTimeout(this.#timer);
      this.#parts.cache.setCaution("waiters", false);
    };
    const waiter: Waiter = {
      request,
      since: this.#round,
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
    this.#queues.set(tenant, queue.add(waiter));
    this.count++;
    if (queue.size > 1) return promise;
    // A handler may call this in the middle of a round.
    this.#progress = true;
    this.wake();
    return promise;
  }

  /** Serves the queues soon, but not inside the caller's `free()`. */
  wake(): void {
    if (this.#scheduled || this.count === 0) return;
    this.#scheduled = true;
    queueMicrotask(() => {
      this.#scheduled = false;
      this.#serve(false);
    });
  }

  #serve(settled: boolean): void {
    const round = ++this.#round;
    const obstacles = new Set<Obstacle>();
    clearTimeout(this.#timer);
    this.#settled = settled;
    this.#progress = false;
    // A handler that frees only what it has just allocated must not start round after round.
    this.#scheduled = true;
    for (const [tenant, queue] of [...this.#queues]) obstacles.add(this.#serveQueue(tenant, queue));
    this.#scheduled = false;
    this.#failed.clear();
    if (this.count === 0) return;
    // The plain free wakes no one.
    this.#parts.cache.setCaution("waiters", [...obstacles].some((each) => each !== "nothing" && each !== "its cap"));
    if (this.#progress) this.wake();
    else if (obstacles.has("queued work")) this.#settle(round);
    // Another pool or process may make room, and tells no one.
    else if (obstacles.has("the GPU")) this.#timer = setTimeout(() => this.wake(), RETRY_MS);
  }

  #serveQueue(tenant: QueuedTenant, queue: Set<Waiter>): Obstacle {
    while (queue.size > 0 && !this.#parts.state.asleep) {
      const [waiter] = queue;
      try {
        if (!tenant.admits(waiter.request.bytes)) return "its cap";
        const obstacle = this.#try(waiter);
        if (obstacle !== "nothing") return obstacle;
      } catch (error) {
        waiter.reject(error);
      }
      // What was left over of its block, or what a handler has freed, may be on a busy stream.
      this.#settled = false;
      this.#progress = true;
      this.#failed.clear();
    }
    return "nothing";
  }

  #try(waiter: Waiter): Obstacle {
    const { request } = waiter;
    const { lane, size, units } = request;
    const least = this.#failed.get(lane);
    const hopeless = least?.request.size === size && least.request.units <= units;
    if (hopeless && this.#parts.prospects.possible(request)) return least.obstacle;
    const obstacle = waiter.attempt() ? "nothing" : this.#obstacleTo(waiter);
    this.#failed.set(lane, { request, obstacle });
    return obstacle;
  }

  /** Why a request has just failed. It is "nothing" if a handler has made room. Throws if waiting is of no use. */
  #obstacleTo({ request, since }: Waiter): Obstacle {
    const { usage, reserve, graphs, prospects, shortage } = this.#parts;
    const workMayHelp = !this.#settled && prospects.withinReach(request);
    // Others may go on freeing for ever, so it waits for the GPU only once before it asks for an eviction.
    if ((!workMayHelp || since < this.#waitedSince) && shortage.relieve(request, { mayBlock: false })) return "nothing";
    if (workMayHelp) return "queued work";
    if (prospects.possible(request) && (usage.units > 0 || graphs.heldBytes > 0)) {
      return reserve.gpuIsFull && prospects.withinLimit(request) ? "the GPU" : "a free";
    }
    // No other task holds anything that it could free.
    shortage.giveUp(request, true);
    return "nothing";
  }

  async #settle(round: number): Promise<void> {
    const { cache, prospects, context } = this.#parts;
    if (this.#settling) return;
    this.#settling = true;
    try {
      // Twice, because pending blocks come back to their own streams first.
      for (let pass = 0; pass < 2 && this.count > 0; pass++) {
        const fences = [...cache.fenceAll(), ...prospects.fences()];
        await Promise.all(fences.map(({ timeline, ticket }) => timeline.whenOver(ticket)));
        if (this.count > 0) context.checkHealthy();
      }
    } catch (error) {
      this.rejectAll(error);
    }
    this.#settling = false;
    this.#waitedSince = round;
    // A free may have come since the fences were set, even if its waking is still queued.
    if (!this.#scheduled) this.#serve(round === this.#round);
  }

  /** Rejects one tenant's waiters, or everyone's. */
  rejectAll(error: unknown, only?: QueuedTenant): void {
    for (const [tenant, queue] of this.#queues) {
      if (tenant === (only ?? tenant)) { for (const waiter of queue) waiter.reject(error); }
    }
  }
}
