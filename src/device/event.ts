import { checkNoMore, show } from "../util/check.ts";
import type { Event } from "./api.ts";
import type { Handle } from "./driver.ts";
import type { GpuGraph } from "./graph.ts";
import { type Reading, Stopwatch } from "./stopwatch.ts";
import type { Timeline } from "./timeline.ts";

/** A node of the graph being captured. */
interface Node {
  readonly graph: GpuGraph;
  readonly event: Handle;
  /** For each other stream, the time of its latest event that comes before this node. */
  readonly seen: ReadonlyMap<Timeline, number>;
}

/** A ticket on the stream's timeline, or a node. */
export type Position = number | Node;

export class GpuEvent implements Event {
  readonly timeline: Timeline;
  /** The stream's clock when this was recorded. */
  readonly time: number;
  readonly position: Position;
  /** If it was recorded with `timing`, until it is closed. */
  #reading: Reading | undefined;

  constructor(timeline: Timeline, time: number, position: Position, reading?: Reading) {
    this.#reading = reading;
    this.timeline = timeline;
    this.time = time;
    this.position = position;
  }

  #ticket(): number {
    if (typeof this.position === "number") return this.position;
    throw new TypeError("An event recorded during a capture can only be waited for by a stream in that capture");
  }

  query(): boolean {
    return this.timeline.reached(this.#ticket());
  }

  synchronize(): void {
    this.timeline.wait(this.#ticket());
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    await this.timeline.done(this.#ticket());
  }

  elapsedSince(start: Event): number {
    if (!(start instanceof GpuEvent)) throw new TypeError(`elapsedSince() takes an Event, not ${show(start)}`);
    const { context } = this.timeline;
    const from = start.#timed("The start");
    const to = this.#timed("The end");
    if (start.timeline.context !== context) throw new TypeError("The two events are of different Devices");
    start.synchronize();
    this.synchronize();
    return context.call((driver) => driver.elapsed(from.event, to.event));
  }

  #timed(which: string): Reading {
    if (this.#reading !== undefined) return this.#reading;
    throw new TypeError(`${which} has no time: it is closed, or was not recorded with { timing: true }`);
  }

  close(): void {
    const { context } = this.timeline;
    if (this.#reading !== undefined && !context.closed) Stopwatch.of(context).recycle(this.#reading);
    this.#reading = undefined;
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Event";
  }
}
