import type { GpuGraph } from "../device/graph.ts";
import type { Block } from "../heap/block.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { Shelf, SIZE_CLASSES } from "./shelf.ts";

/** A pool's ties to graphs: which ones use its buffers, and what the current capture has freed and may reuse. */
export class GraphMemory {
  readonly #core: PoolCore;
  readonly #graphs = new Set<GpuGraph>();
  readonly #scratch = new Map<Lane, { graph: GpuGraph; shelf: Shelf }>();

  constructor(core: PoolCore) {
    this.#core = core;
  }

  track(graph: GpuGraph): void {
    if (this.#graphs.has(graph)) return;
    this.#graphs.add(graph);
    graph.onClose(() => {
      this.#graphs.delete(graph);
      if (graph.lastRun !== undefined) this.#core.noteVisitor(graph.lastRun.timeline);
      this.#core.waiters.wake();
    });
  }

  /** The shelf for blocks that a capturing stream has allocated and freed. */
  scratch(lane: Lane): Shelf {
    let found = this.#scratch.get(lane);
    if (found === undefined) {
      this.#scratch.set(lane, found = { graph: lane.stream.graph!, shelf: new Shelf() });
    }
    return found.shelf;
  }

  /** The scratch blocks of the current capture. */
  blocks(): Block[] {
    return [...this.#scratch.values()].flatMap(({ shelf }) => SIZE_CLASSES.flatMap((size) => shelf[size].blocks()));
  }

  /** Hands a finished capture's scratch blocks to its graph, to hold until it is closed. */
  seal(): void {
    const { cache } = this.#core;
    for (const [lane, { graph, shelf }] of this.#scratch) {
      for (const size of SIZE_CLASSES) {
        for (const block of shelf[size].blocks()) {
          shelf[size].remove(block);
          cache.pending.add(block, size, lane, [], [graph]);
        }
      }
    }
    this.#scratch.clear();
  }

  revokeAll(): void {
    for (const graph of this.#graphs) graph.revoke("a pool whose buffers it uses was closed");
  }
}
