import type { Context, Resource } from "./context.ts";
import type { Handle } from "./driver.ts";

const stopwatches = new WeakMap<Context, Stopwatch>();

/** A device's events that keep time. They cost more to record than the others, so only those who ask get one. */
export class Stopwatch implements Resource {
  readonly #context: Context;
  readonly #all = new Set<Handle>();
  readonly #spare: Handle[] = [];
  /** Closing an event is optional, and a timing loop makes thousands. */
  readonly #dropped = new FinalizationRegistry<Handle>((event) => this.#spare.push(event));

  private constructor(context: Context) {
    this.#context = context;
    context.resources.add(this);
  }

  static of(context: Context): Stopwatch {
    if (!stopwatches.has(context)) stopwatches.set(context, new Stopwatch(context));
    return stopwatches.get(context)!;
  }

  /** Records an event, which is on loan for as long as the result is held, or until it is given to `recycle`. */
  record(stream: Handle): Reading {
    return this.#context.call((driver) => {
      if (this.#spare.length === 0) this.#all.add(this.#spare[0] = driver.createEvent("timing"));
      driver.recordEvent(this.#spare.at(-1)!, stream);
      const reading = { event: this.#spare.pop()! };
      this.#dropped.register(reading, reading.event, reading);
      return reading;
    });
  }

  recycle(reading: Reading): void {
    if (this.#dropped.unregister(reading)) this.#spare.push(reading.event);
  }

  close(): void {
    for (const event of this.#all) {
      this.#context.release((driver) => driver.destroyEvent(event));
      this.#all.delete(event);
    }
    this.#spare.length = 0;
    this.#context.resources.delete(this);
    stopwatches.delete(this.#context);
  }
}

export interface Reading {
  readonly event: Handle;
}
