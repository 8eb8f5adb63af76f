import { Access } from "../device/arguments.ts";
import type { GpuGraph } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";

/** Where a capture has put a buffer: in memory of its own, over one of its earlier temporaries, or in graph memory. */
export type Birthplace = "fresh" | "recycled" | "graph memory";

/** What may be done with a buffer that was allocated in a capture. */
export class CaptureBirth {
  readonly graph: GpuGraph;
  readonly place: Birthplace;
  /** The capture's streams that have used it. */
  readonly streams = new Set<GpuStream>();
  /** Whether anything but that capture has used it. If not, a free in the capture makes it a temporary. */
  escaped = false;
  /** Whether the graph may write to it. */
  written = false;
  /** Whether the graph's first use replaces all its bytes, so that what they were before a run cannot matter. */
  #overwrittenFirst: boolean | undefined;

  constructor(graph: GpuGraph, place: Birthplace) {
    this.graph = graph;
    this.place = place;
  }

  /** Notes a use, of all the buffer if `whole`. Returns why that cannot give the right bytes, if it cannot. */
  admit(stream: GpuStream, access: Access, whole: boolean): string | undefined {
    if (stream.graph === this.graph) {
      this.streams.add(stream);
      this.#overwrittenFirst ??= access === Access.overwrite && whole;
      this.written ||= access !== Access.read;
      return undefined;
    }
    if (this.place === "graph memory") {
      return "on a stream outside its capture: it is in graph memory. Make that stream wait for an event of the " +
        "capturing one first.";
    }
    if (this.place === "recycled" && this.#feedsGraph(stream, access)) {
      return "as an input of the graph that allocated it: each run overwrites it with an earlier temporary. Allocate " +
        'it before the capture, or declare it "const buffer" if a kernel only reads it.';
    }
    this.escaped = true;
    return undefined;
  }

  /** A kernel's "buffer" does not say which way the bytes go. One that comes after the graph is taken to consume them. */
  #feedsGraph(stream: GpuStream, access: Access): boolean {
    const { closed, lastRun } = this.graph;
    if (closed || access === Access.read || this.#overwrittenFirst) return false;
    return access === Access.overwrite || !this.written || (lastRun === undefined && stream.graph === undefined);
  }
}
