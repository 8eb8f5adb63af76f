import type { GpuGraph } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";

/** Who uses a buffer besides its own stream. Most buffers have none, and no such object. */
export class Users {
  streams: GpuStream[] = [];
  graphs: GpuGraph[] = [];
  /** The capture that allocated it, while only its own stream has used it. That capture may reuse the memory. */
  scratchOf: GpuGraph | undefined;

  addStream(stream: GpuStream): void {
    if (this.streams.includes(stream)) return;
    // A long-lived buffer meets many short-lived streams and graphs, and must not remember them all.
    this.streams = [...this.streams.filter((old) => !(old.closed && old.timeline.idle())), stream];
  }

  addGraph(graph: GpuGraph): void {
    if (this.graphs.includes(graph)) return;
    const over = ({ closed, lastRun }: GpuGraph) => closed && (lastRun?.timeline.reached(lastRun.ticket) ?? true);
    this.graphs = [...this.graphs.filter((old) => !over(old)), graph];
  }

  /** Like `fences`, for the host to touch the bytes: open graphs count too, as far as they have been launched. */
  fencesForHost(): Fence[] {
    return [...this.fences(), ...this.graphs.flatMap((graph) => graph.closed ? [] : graph.runsSoFar() ?? [])];
  }

  /** Marks the end of the work that the streams and closed graphs have queued. A faulted GPU runs nothing more. */
  fences(): Fence[] {
    const fences = this.graphs.flatMap((graph) => graph.lastRun ?? []);
    for (const { context, timeline } of this.streams) context.ignoringFault(() => fences.push(timeline.fence()));
    return fences;
  }
}
