import { Access } from "../device/arguments.ts";
import type { GpuGraph } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";

/** Where a capture has put a buffer: in memory of its own, over one of its earlier temporaries, or in graph memory. */
export type Birthplace = "fresh" | "recycled" | "graph memory";

/** What has been done with a buffer that was allocated in a capture. */
export class CaptureBirth {
  readonly graph: GpuGraph;
  readonly place: Birthplace;
  /** The capture's streams that have used it. */
  readonly streams = new Set<GpuStream>();
  /** Whether anything but that capture has used it. If not, a free in the capture makes it a temporary. */
  escaped = false;
  /** Hears, once, that something outside the capture is about to write bytes which the graph may read. */
  onInput: (() => void) | undefined;
  /** Whether the graph's first use replaces all its bytes, so that what they were before a run cannot matter. */
  #overwrittenFirst: boolean | undefined;

  constructor(graph: GpuGraph, place: Birthplace) {
    this.graph = graph;
    this.place = place;
  }

  /** Notes a use, of all the buffer if `whole`. Returns false if that stream may not use it. */
  admit(stream: GpuStream, access: Access, whole: boolean): boolean {
    if (stream.graph === this.graph) {
      this.streams.add(stream);
      this.#overwrittenFirst ??= access === Access.overwrite && whole;
      return true;
    }
    if (this.place === "graph memory") return false;
    this.escaped = true;
    if (access !== Access.read && !this.#overwrittenFirst) {
      this.onInput?.();
      this.onInput = undefined;
    }
    return true;
  }
}
