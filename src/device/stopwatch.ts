import type { Context, Resource } from "./context.ts";
import type { Handle } from "./driver.ts";
import { ReleaseQueue } from "./release_queue.ts";
import type { Timeline } from "./timeline.ts";

/** When the GPU passed a timing event, in milliseconds from the device's first. It is set once that has happened. */
export interface Reading {
  milliseconds?: number;
}

/** With more timing events out than this, each new one looks for those that have passed. */
const BACKLOG = 32;

const stopwatches = new WeakMap<Context, Stopwatch>();

/**
 * A device's events that keep time, which cost more to record than the others. One that has passed is turned into a
 * number and used again, so a program need never close them.
 */
export class Stopwatch implements Resource {
  readonly #context: Context;
  readonly #running: ReleaseQueue;
  readonly #all = new Set<Handle>();
  readonly #spare: Handle[] = [];
  /** Each reading is measured from the one before, since CUDA's 32-bit result is precise only over short spans. */
  #latest: { event: Handle; milliseconds: number } | undefined;

  private constructor(context: Context) {
    this.#context = context;
    this.#running = new ReleaseQueue(context);
    context.resources.add(this);
  }

  static of(context: Context): Stopwatch {
    if (!stopwatches.has(context)) stopwatches.set(context, new Stopwatch(context));
    return stopwatches.get(context)!;
  }

  /** Records a timing event, which has passed when the stream's next ordinary event has. */
  record(stream: Handle, timeline: Timeline): Reading {
    if (this.#running.size > BACKLOG) this.collect();
    const event = this.#context.call((driver) => {
      if (this.#spare.length === 0) this.#all.add(this.#spare[0] = driver.createEvent("timing"));
      driver.recordEvent(this.#spare.at(-1)!, stream);
      return this.#spare.pop()!;
    });
    const reading: Reading = {};
    this.#running.add([timeline.now()], () => reading.milliseconds = this.#read(event));
    return reading;
  }

  #read(event: Handle): number {
    const latest = this.#latest;
    const milliseconds = latest === undefined
      ? 0
      : latest.milliseconds + this.#context.call((driver) => driver.elapsed(latest.event, event));
    if (latest !== undefined) this.#spare.push(latest.event);
    this.#latest = { event, milliseconds };
    return milliseconds;
  }

  /** Sets the readings of the events that have passed. */
  collect(): void {
    this.#running.poll({ closing: true });
  }

  close(): void {
    for (const event of this.#all) {
      this.#context.release((driver) => driver.destroyEvent(event));
      this.#all.delete(event);
    }
    this.#context.resources.delete(this);
    stopwatches.delete(this.#context);
  }
}
