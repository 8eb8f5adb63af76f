import type { GpuGraph } from "../../device/graph.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Fence, Timeline } from "../../device/timeline.ts";
import { SweptSet } from "../../util/swept_set.ts";
import type { FreedUsers } from "../allocator/free.ts";
import type { SideUse } from "../allocator/temporaries.ts";

function isOver(stream: GpuStream): boolean {
  return stream.closed && stream.timeline.idle();
}

function hasRunOut({ closed, lastRun }: GpuGraph): boolean {
  return closed && (lastRun?.timeline.reached(lastRun.ticket) ?? true);
}

/**
 * Who uses a buffer besides its own stream. Most buffers have none, and no such object. A long-lived one meets many
 * short-lived streams and graphs, and forgets those that are over.
 */
export class Users implements FreedUsers {
  readonly streams = new SweptSet<GpuStream>(isOver);
  readonly graphs = new SweptSet<GpuGraph>(hasRunOut);
  temporaryOf: GpuGraph | undefined;
  /** Whether it is a temporary in graph memory, which nothing outside its capture may touch. */
  confined = false;
  shared = false;
  /** Whether its address was read in a capture, so that it may be used without the pool's knowing. */
  exposed = false;
  /** For a temporary, each side stream's clock when that last used it. */
  #sideUses: Map<GpuStream, number> | undefined;

  /** Notes a use on another stream than its own. */
  noteSideUse(stream: GpuStream): void {
    if (stream.graph !== this.temporaryOf) this.temporaryOf = undefined;
    else if (stream.graph !== undefined) (this.#sideUses ??= new Map()).set(stream, stream.clock);
  }

  sideUses(): SideUse[] {
    return [...this.#sideUses ?? []].map(([stream, time]) => ({
      stream,
      time,
      end: this.exposed ? stream.record() : undefined,
    }));
  }

  /** Marks the end of the work that the streams and closed graphs have queued. A faulted GPU runs nothing more. */
  fences(): Fence[] {
    return this.#fences(() => true);
  }

  unfinishedFences(): Fence[] {
    return this.#fences((timeline) => !timeline.idle());
  }

  #fences(wanted: (timeline: Timeline) => boolean): Fence[] {
    const fences = [...this.graphs].flatMap((graph) => graph.lastRun ?? []);
    for (const { context, timeline } of this.streams) {
      context.ignoringFault(() => wanted(timeline) && fences.push(timeline.fence()));
    }
    return fences;
  }

  /** Like `fences`, for the host to touch the bytes: open graphs count too, as far as they have been launched. */
  fencesForHost(): Fence[] {
    return [...this.fences(), ...[...this.graphs].flatMap((graph) => graph.closed ? [] : graph.runsSoFar() ?? [])];
  }
}
