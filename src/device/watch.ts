// How a promise learns that GPU work has finished. A host callback would never fire after a fault.
import type { Context } from "./context.ts";
import type { Handle } from "./driver.ts";

/** Short work is polled between turns of the event loop for this long, since waking a thread takes a good part of it. */
const EAGER_POLL_MS = 0.25;

/** What a watch needs of a stream's timeline. */
export interface Progress {
  readonly context: Context;
  reached(ticket: number): boolean;
  /** The event of a ticket that has not been reached. */
  eventOf(ticket: number): Handle;
}

interface Waiter {
  readonly ticket: number;
  resolve(): void;
  reject(error: unknown): void;
}

/** The promises that wait for one stream. Only the earliest is looked after at a time. */
export class Watch {
  readonly #progress: Progress;
  /** In ticket order. */
  readonly #waiters: Waiter[] = [];
  /** Counts the waiters that went to the front, each of which starts a new round of polling and ends the last. */
  #round = 0;

  constructor(progress: Progress) {
    this.#progress = progress;
  }

  until(ticket: number): Promise<void> {
    return new Promise((resolve, reject) => {
      const at = this.#waiters.findLastIndex((waiter) => waiter.ticket <= ticket) + 1;
      this.#waiters.splice(at, 0, { ticket, resolve, reject });
      if (at === 0) this.#poll(++this.#round, performance.now() + EAGER_POLL_MS);
    });
  }

  /** `slept` is the ticket that a thread has just waited for. */
  #poll(round: number, eagerUntil: number, slept = 0): void {
    if (round !== this.#round || !this.#settleFinished()) return;
    if (performance.now() < eagerUntil) return void setImmediate(() => this.#poll(round, eagerUntil));
    const { context } = this.#progress, { ticket } = this.#waiters[0];
    // A timer takes up to 2 ms. It is for when no thread is to be had, or one came back too soon.
    const sleeping = ticket === slept ? undefined : context.sleepOn(this.#progress.eventOf(ticket));
    if (sleeping === undefined) setTimeout(() => this.#poll(round, 0));
    else sleeping.then(() => this.#poll(round, 0, ticket));
  }

  /** Returns whether any waiter is left. */
  #settleFinished(): boolean {
    const waiters = this.#waiters, { fault } = this.#progress.context;
    try {
      if (fault !== undefined) throw fault;
      while (waiters.length > 0 && this.#progress.reached(waiters[0].ticket)) waiters.shift()!.resolve();
    } catch (error) {
      for (const waiter of waiters.splice(0)) waiter.reject(error);
    }
    return waiters.length > 0;
  }
}
