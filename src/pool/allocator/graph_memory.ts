import type { GpuGraph } from "../../device/graph.ts";
import { type Block, listOf, NONE, stamp, totalBytes } from "../../heap/block.ts";
import { find, remove } from "../../heap/free_list.ts";
import { carve } from "../../heap/heap.ts";
import type { Lane } from "../cache/lane.ts";
import type { Pending } from "../cache/pending.ts";
import { Shelf } from "../cache/shelf.ts";
import type { Request } from "./request.ts";

/** A pool's ties to graphs: which ones use its buffers, and what the current capture has freed and may reuse. */
export class GraphMemory {
  readonly #pending: Pending;
  readonly #onClose: (graph: GpuGraph) => void;
  readonly #graphs = new Set<GpuGraph>();
  readonly #temporaries = new Map<Lane, { graph: GpuGraph; shelf: Shelf }>();

  /** `onClose` hears of each graph that used the pool, once it is closed. */
  constructor(pending: Pending, onClose: (graph: GpuGraph) => void) {
    this.#pending = pending;
    this.#onClose = onClose;
  }

  track(graph: GpuGraph): void {
    if (this.#graphs.has(graph)) return;
    this.#graphs.add(graph);
    graph.onClose(() => {
      this.#graphs.delete(graph);
      this.#onClose(graph);
    });
  }

  /** Keeps a block that a capturing stream has allocated and freed, for that stream to use again in the capture. */
  keepTemporary(lane: Lane, block: Block): void {
    if (!this.#temporaries.has(lane)) {
      this.#temporaries.set(lane, { graph: lane.stream.graph!, shelf: new Shelf("graph") });
    }
    this.#temporaries.get(lane)!.shelf.put(block);
  }

  reuseTemporary({ lane, size, units }: Request): Block {
    const list = this.#temporaries.get(lane)?.shelf[size];
    const block = list === undefined ? NONE : find(list, units);
    return block === NONE ? NONE : carve(block, units);
  }

  /** The freed temporaries of the current capture. */
  temporaries(): Block[] {
    return [...this.#temporaries.values()].flatMap(({ shelf }) => shelf.blocks());
  }

  /** The freed bytes that open graphs and the current capture hold. */
  get heldBytes(): number {
    return this.#pending.graphBytes + (this.#temporaries.size > 0 ? totalBytes(this.temporaries()) : 0);
  }

  /** Hands a finished capture's temporaries to its graph, to hold until it is closed. */
  endCapture(): void {
    for (const [lane, { graph, shelf }] of this.#temporaries) {
      for (const block of shelf.blocks()) {
        remove(listOf(block), block);
        stamp(block, 0, 0);
        this.#pending.add(block, lane, [], [graph]);
      }
      shelf.discard();
    }
    this.#temporaries.clear();
  }

  revokeAll(): void {
    for (const graph of this.#graphs) graph.revoke("a pool whose buffers it uses was closed");
  }
}
