import { checkNoMore, show } from "../util/check.ts";
import type { Event } from "./api.ts";
import { type Reading, Stopwatch } from "./stopwatch.ts";
import type { Fence } from "./timeline.ts";

/** A fence, as a program holds it. */
export class GpuEvent implements Event {
  readonly fence: Fence;
  /** If it was recorded with `timing`, until it is closed. */
  #reading: Reading | undefined;

  constructor(fence: Fence, reading?: Reading) {
    this.fence = fence;
    this.#reading = reading;
  }

  #forHost(): Fence {
    if (!this.fence.timeline.captured) return this.fence;
    throw new TypeError("An event recorded during a capture can only be waited for by a stream in that capture");
  }

  query(): boolean {
    const { timeline, value } = this.#forHost();
    return timeline.reached(value);
  }

  synchronize(): void {
    const { timeline, value } = this.#forHost();
    timeline.wait(value);
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    const { timeline, value } = this.#forHost();
    await timeline.done(value);
  }

  elapsedSince(start: Event): number {
    if (!(start instanceof GpuEvent)) throw new TypeError(`elapsedSince() takes an Event, not ${show(start)}`);
    const { context } = this.fence.timeline;
    const from = start.#timed("The start");
    const to = this.#timed("The end");
    if (start.fence.timeline.context !== context) throw new TypeError("The two events are of different Devices");
    context.checkHealthy();
    start.synchronize();
    this.synchronize();
    Stopwatch.of(context).collect();
    context.checkHealthy();
    return to.milliseconds! - from.milliseconds!;
  }

  #timed(which: string): Reading {
    if (this.#reading !== undefined) return this.#reading;
    throw new TypeError(`${which} has no time: it is closed, or was not recorded with { timing: true }`);
  }

  close(): void {
    this.#reading = undefined;
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Event";
  }
}
