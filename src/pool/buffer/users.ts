import type { GpuGraph } from "../../device/graph.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Fence } from "../../device/timeline.ts";
import { SweptSet } from "../../swept_set.ts";
import type { FreedUsers } from "../allocator/free.ts";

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

  /** Marks the end of the work that the streams and closed graphs have queued. A faulted GPU runs nothing more. */
  fences(): Fence[] {
    const fences = [...this.graphs].flatMap((graph) => graph.lastRun ?? []);
    for (const { context, timeline } of this.streams) context.ignoringFault(() => fences.push(timeline.fence()));
    return fences;
  }

  /** Like `fences`, for the host to touch the bytes: open graphs count too, as far as they have been launched. */
  fencesForHost(): Fence[] {
    return [...this.fences(), ...[...this.graphs].flatMap((graph) => graph.closed ? [] : graph.runsSoFar() ?? [])];
  }
}
