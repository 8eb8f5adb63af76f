import type { Context } from "../device/context.ts";
import type { GpuGraph, GraphListener } from "../device/graph.ts";
import type { Fence, Timeline } from "../device/timeline.ts";
import { SweptSet } from "../util/swept_set.ts";

/** The graphs and streams that may be using an owner's memory, which it has to see off before that goes. */
export class Dependents {
  readonly #context: Context;
  readonly #listener: GraphListener;
  readonly #graphs = new Set<GpuGraph>();
  /** Other devices' streams. */
  readonly #visitors = new SweptSet<Timeline>((timeline) => timeline.ended && timeline.over(timeline.nextValue));

  /** `listener` hears of the launch and the close of each graph. */
  constructor(context: Context, listener: GraphListener = {}) {
    this.#context = context;
    this.#listener = listener;
  }

  addGraph(graph: GpuGraph): void {
    if (this.#graphs.has(graph)) return;
    this.#graphs.add(graph);
    graph.listen({
      launching: (stream) => {
        this.#listener.launching?.(stream);
        this.addStream(stream.timeline);
      },
      closed: () => {
        this.#graphs.delete(graph);
        this.#listener.closed?.();
      },
    });
  }

  addStream(timeline: Timeline): void {
    if (timeline.context !== this.#context) this.#visitors.add(timeline);
  }

  /** The end of all that is queued on its own device, and on the other devices' streams. */
  fences(): Fence[] {
    return [...this.#context.timelines as Set<Timeline>, ...this.#visitors].map((timeline) => timeline.now());
  }

  /** Closes the graphs, and waits for the streams. */
  finish(): void {
    const context = this.#context;
    for (const graph of this.#graphs) graph.revoke("a pool whose buffers it uses was closed");
    context.ignoringFault(() => context.drain());
    for (const timeline of this.#visitors) context.ignoringFault(() => timeline.finish());
  }
}
