// How a promise learns that GPU work has finished: by polling. A host callback never fires after a fault, and a thread
// that sleeps in the driver takes 100 to 500 µs to wake.
import { nap } from "../util/turn.ts";
import type { Context } from "./context.ts";

/** At first a stream is polled on every turn of the event loop. */
const EAGER_MS = 0.25;
/** After that the thread naps between turns, which frees the core. Linux makes even the shortest nap about 60 µs. */
const NAP_MS = 0.001;
/** Past this a timer takes over, which adds up to 2 ms. On Windows the shortest nap would be longer than that. */
const NAPPING_MS = globalThis.Deno?.build.os === "windows" ? EAGER_MS : 100;

/** What a watch needs of a stream's timeline. */
export interface Progress {
  readonly context: Context;
  reached(value: number): boolean;
}

interface Waiter {
  readonly value: number;
  resolve(): void;
  reject(error: unknown): void;
}

/** The promises that wait for one stream. */
export class Watch {
  /** The watches that are polled on the next turn. They share one nap, however many they are. */
  static readonly #due = new Set<Watch>();

  readonly #progress: Progress;
  /** In the order of their fence values. */
  readonly #waiters: Waiter[] = [];
  /** When the first waiter became so. */
  #since = 0;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(progress: Progress) {
    this.#progress = progress;
  }

  until(value: number): Promise<void> {
    return new Promise((resolve, reject) => {
      const at = this.#waiters.findLastIndex((waiter) => waiter.value <= value) + 1;
      this.#waiters.splice(at, 0, { value, resolve, reject });
      if (at > 0) return;
      this.#since = performance.now();
      clearTimeout(this.#timer);
      this.#poll();
    });
  }

  rejectAll(error: unknown): void {
    for (const waiter of this.#waiters.splice(0)) waiter.reject(error);
    clearTimeout(this.#timer);
  }

  #poll(): void {
    const waiters = this.#waiters;
    const { fault } = this.#progress.context;
    const before = waiters.length;
    try {
      if (fault !== undefined) throw fault;
      while (waiters.length > 0 && this.#progress.reached(waiters[0].value)) waiters.shift()!.resolve();
    } catch (error) {
      this.rejectAll(error);
    }
    if (waiters.length === 0) return;
    if (waiters.length < before) this.#since = performance.now();
    if (performance.now() - this.#since > NAPPING_MS) this.#timer = setTimeout(() => this.#poll());
    else if (!Watch.#due.has(this) && Watch.#due.add(this).size === 1) setImmediate(Watch.#turn);
  }

  static #turn(): void {
    const due = [...Watch.#due];
    const eagerSince = performance.now() - EAGER_MS;
    Watch.#due.clear();
    if (due.every((watch) => watch.#since < eagerSince)) nap(NAP_MS);
    for (const watch of due) watch.#poll();
  }
}
