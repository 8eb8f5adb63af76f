import { checkNoMore } from "../check.ts";
import type { Event } from "./api.ts";
import type { Handle } from "./driver.ts";
import type { GpuGraph } from "./graph.ts";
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

  constructor(timeline: Timeline, time: number, position: Position) {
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

  close(): void {}

  [Symbol.dispose](): void {}

  get [Symbol.toStringTag](): string {
    return "Event";
  }
}
