import type { Context } from "./context.ts";

/** Takes back the first half of a two-call action whose second half fails, even if taking it back fails at first. */
export class Rollbacks {
  readonly #context: Context;
  readonly #owed: (() => void)[] = [];

  constructor(context: Context) {
    this.#context = context;
  }

  /** Runs the second half. If it throws, `undo` runs now or at a later `settle`. */
  attempt(rest: () => void, undo: () => void): void {
    try {
      rest();
    } catch (error) {
      this.#owed.push(undo);
      this.settle();
      throw error;
    }
  }

  /** Finishes the rollbacks. Call it before using or releasing anything that one may involve. */
  settle(): void {
    for (; this.#owed.length > 0; this.#owed.shift()) this.#context.release(this.#owed[0]);
  }
}
