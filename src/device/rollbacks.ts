import type { Context } from "./context.ts";

/** Takes back the first half of a two-call action whose second half fails, even if taking it back fails at first. */
export class Rollbacks {
  readonly #context: Context;
  readonly #owed = new Set<() => void>();

  constructor(context: Context) {
    this.#context = context;
  }

  /** Runs the second half. If it throws, `undo` runs now or at a later `settle`. */
  attempt(rest: () => void, undo: () => void): void {
    try {
      rest();
    } catch (error) {
      this.owe(undo);
      this.settle();
      throw error;
    }
  }

  /** Queues a step for `settle`, which takes them in order. */
  owe(undo: () => void): void {
    this.#owed.add(undo);
  }

  /** Finishes the rollbacks. Call it before using or releasing anything that one may involve. */
  settle(): void {
    for (const step of this.#owed) {
      this.#context.release(step);
      this.#owed.delete(step);
    }
  }
}
