import { type Fence, whenOver } from "../device/timeline.ts";
import type { Block } from "../heap/block.ts";
import { partitionPoint } from "../util/search.ts";
import { nextTurn } from "../util/turn.ts";
import type { Allocator } from "./allocator.ts";
import type { Request } from "./request.ts";

/** The pool itself, or one of its budgets. Each has a queue of its own, so that none holds up another. */
export interface Tenant {
  /** Whether it has room for a request. Only a free of its own can change that. */
  admits(bytes: number): boolean;
}

export interface Claim<T> {
  readonly request: Request;
  readonly tenant: Tenant;
  readonly signal: AbortSignal | undefined;
  /** Makes the result from the block. */
  deliver(block: Block): T;
  /** Throws `OutOfMemoryError`, unless a handler has made room. */
  fail(): void;
}

interface Waiter extends Omit<Claim<void>, "signal"> {
  /** How often the queue has waited for the GPU on its behalf. */
  waits: number;
  reject(error: unknown): void;
}

/** Another pool or process may make room, and tells no one. */
const RETRY_MS = 100;
/** Others may go on freeing for ever. A pending block takes two waits to become idle, and then eviction has its turn. */
const MOST_WAITS = 2;

/** The queues behind `allocateAsync`. Each is first come, first served. */
export class Waiters {
  count = 0;
  readonly #allocator: Allocator;
  readonly #queues = new Map<Tenant, Set<Waiter>>();
  /** The first waiters that their tenants admit, the smallest last. If that one finds no room, none would. */
  readonly #heads: Waiter[] = [];
  readonly #listed = new Set<Waiter>();
  #scheduled = false;
  #awaitingWork = false;
  #paused = false;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(allocator: Allocator) {
    this.#allocator = allocator;
  }

  countFor(tenant: Tenant): number {
    return this.#queues.get(tenant)?.size ?? 0;
  }

  join<T>({ request, tenant, signal, deliver, fail }: Claim<T>): Promise<T> {
    const { promise, resolve, reject } = Promise.withResolvers<T>();
    const abort = () => waiter.reject(signal!.reason);
    const leave = (): void => {
      signal?.removeEventListener("abort", abort);
      this.#remove(waiter);
    };
    const waiter: Waiter = {
      request,
      tenant,
      fail,
      waits: 0,
      deliver(block): void {
        resolve(deliver(block));
        leave();
      },
      reject(error): void {
        reject(error);
        leave();
      },
    };
    signal?.addEventListener("abort", abort);
    this.#queues.set(tenant, (this.#queues.get(tenant) ?? new Set()).add(waiter));
    this.count++;
    this.wake(tenant);
    return promise;
  }

  #remove(waiter: Waiter): void {
    const queue = this.#queues.get(waiter.tenant);
    if (!queue?.delete(waiter)) return;
    this.#unlist(waiter);
    if (queue.size === 0) this.#queues.delete(waiter.tenant);
    this.count--;
    this.wake(waiter.tenant);
    if (this.count === 0) this.#rest();
  }

  #unlist(waiter: Waiter): void {
    if (this.#listed.delete(waiter)) this.#heads.splice(this.#heads.lastIndexOf(waiter), 1);
  }

  /** Serves the queues soon, but not inside the caller's `free()`. With a tenant, that one may have room again. */
  wake(tenant?: Tenant): void {
    const [head] = tenant && this.#queues.get(tenant) || [];
    if (head !== undefined && !this.#listed.has(head) && tenant!.admits(head.request.bytes)) {
      this.#listed.add(head);
      this.#heads.splice(partitionPoint(this.#heads, ({ request }) => request.units > head.request.units), 0, head);
    }
    if (this.#scheduled || this.#heads.length === 0) return;
    this.#scheduled = true;
    queueMicrotask(() => this.#serve());
  }

  /** While the pool sleeps, its waiters go on waiting. */
  set paused(paused: boolean) {
    this.#paused = paused;
    this.wake();
  }

  #serve(): void {
    // Still scheduled, so that a handler which frees only what it has just allocated starts no further round.
    while (this.#heads.length > 0 && !this.#paused) {
      const waiter = this.#heads.at(-1)!;
      try {
        if (!this.#try(waiter) && this.#heads.at(-1) === waiter) break;
      } catch (error) {
        waiter.reject(error);
      }
    }
    this.#scheduled = false;
    // The fast free wakes no one.
    if (this.#heads.length > 0) this.#allocator.memory.cache.setSlow("waiters", true);
    else this.#rest();
  }

  #rest(): void {
    clearTimeout(this.#timer);
    this.#allocator.memory.cache.setSlow("waiters", false);
  }

  /** Returns whether anything has changed. If not, it has arranged to be woken. */
  #try(waiter: Waiter): boolean {
    const { request, tenant } = waiter;
    const allocator = this.#allocator;
    const { reserve, cache } = allocator.memory;
    if (!tenant.admits(request.bytes)) {
      this.#unlist(waiter);
      return true;
    }
    request.overdue = waiter.waits >= MOST_WAITS;
    request.exact = false;
    const outcome = allocator.attempt(request);
    if (typeof outcome === "number") waiter.deliver(outcome);
    else if (outcome !== undefined) this.#awaitWork(waiter, outcome);
    // No other task holds anything that it could free.
    else if (!allocator.possible(request) || (cache.usage.units === 0 && allocator.captures.heldBytes === 0)) {
      waiter.fail();
      return true;
    } else if (reserve.gpuIsFull && allocator.neededBytes(request) <= reserve.limit) {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.wake(), RETRY_MS);
    }
    return typeof outcome === "number";
  }

  async #awaitWork(waiter: Waiter, fences: readonly Fence[]): Promise<void> {
    if (this.#awaitingWork) return;
    this.#awaitingWork = true;
    await (fences.length > 0 ? whenOver(fences) : nextTurn()).catch((error) => this.rejectAll(error));
    this.#awaitingWork = false;
    waiter.waits++;
    this.wake();
  }

  /** Fails the first waiters that can never be served, after the limit has fallen or a stream has closed. */
  review(): void {
    queueMicrotask(() => {
      for (const waiter of this.#paused ? [] : [...this.#heads]) {
        try {
          waiter.request.cache.stream.checkOpen();
          if (!this.#allocator.possible(waiter.request)) waiter.fail();
        } catch (error) {
          waiter.reject(error);
        }
      }
    });
    this.wake();
  }

  /** Rejects one tenant's waiters, or everyone's. */
  rejectAll(error: unknown, only?: Tenant): void {
    for (const queue of only === undefined ? this.#queues.values() : [this.#queues.get(only) ?? []]) {
      for (const waiter of queue) waiter.reject(error);
    }
  }
}
