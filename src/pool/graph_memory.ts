// Graphs that never run at the same time can have their temporaries at the same addresses. Each capture lays its own
// out from the start of one virtual range, which is therefore as large as the largest open graph needs.
import { GraphHeap } from "../allocator/graph_heap.ts";
import type { Dedicated } from "../allocator/memory.ts";
import type { GraphMemory } from "../device/api.ts";
import { ADMIT, type CaptureMemory, type GpuGraph } from "../device/graph.ts";
import { MAX_UNITS, UNIT } from "../heap/block.ts";
import { GraphUses } from "../storage/graph_uses.ts";
import { type Use, Uses } from "../storage/uses.ts";
import { roundDown, USUAL_PAGE_BYTES } from "../util/size.ts";
import type { PoolCore } from "./core.ts";

/** Every run writes to all of the memory, which is what makes its graphs take turns. */
const RUN: Use = { start: 0, end: 1, writes: true };

export class PoolGraphMemory implements GraphMemory, CaptureMemory {
  readonly #core: PoolCore;
  readonly #dedicated: Dedicated;
  readonly #uses = new Uses();
  /** Those of its open graphs. */
  readonly #heaps = new Set<GraphHeap>();
  #closed = false;

  constructor(core: PoolCore) {
    const { memory } = core;
    core.checkOpen();
    // Room for all that could be mapped, and for a request on top of that which fails.
    const most = Math.min(MAX_UNITS * UNIT, 2 * (memory.totalBytes + USUAL_PAGE_BYTES));
    const dedicated = memory.openDedicated(roundDown(most, USUAL_PAGE_BYTES), ++memory.graphMemories);
    if (dedicated === undefined) throw core.explain(0);
    this.#core = core;
    this.#dedicated = dedicated;
  }

  get byteLength(): number {
    return this.#dedicated.range.committedBytes;
  }

  [ADMIT](graph: GpuGraph): void {
    const core = this.#core;
    const { memory } = core;
    if (this.#closed) throw new TypeError("The graph memory is closed");
    core.checkOpen();
    memory.context.checkOwnsStream(graph.context, "The graph memory");
    // `cudaFree` is forbidden in a capture, so if the cache holds most of the room it has to go now.
    if (memory.resource.releaseBlocks && memory.reserve.measureRoom() < memory.eventualBytes()) memory.trim(0);

    const heap = core.allocator.captures.heap = new GraphHeap(this.#dedicated, (bytes) => {
      this.#setUsed(Math.max(bytes, this.#dedicated.usedBytes));
    });
    this.#heaps.add(heap);
    core.noteGraph(graph);
    GraphUses.of(graph).add(this.#uses, RUN);
    graph.listen({ captured: () => this.#checkAllFreed(), closed: () => this.#graphClosed(graph, heap) });
  }

  #checkAllFreed(): void {
    const [first, ...others] = this.#core.confined;
    if (first === undefined) return;
    throw new TypeError(
      `The capture allocated ${first.describe("a buffer")}${
        others.length > 0 ? ` and ${others.length} more` : ""
      } and ` +
        "did not free it, but other graphs overwrite its memory. Allocate it beforehand, outside the capture.",
    );
  }

  #setUsed(bytes: number): void {
    this.#core.allocator.captures.graphMemoryBytes += bytes - this.#dedicated.usedBytes;
    this.#dedicated.usedBytes = bytes;
  }

  #graphClosed(graph: GpuGraph, heap: GraphHeap): void {
    const core = this.#core;
    // A capture that could not begin has not been heard to end.
    if (core.allocator.captures.heap === heap && graph.context.capture === undefined) core.captureChanged();
    this.#heaps.delete(heap);
    if (!core.closed) heap.release(graph.fences());
    this.#shrink();
  }

  #shrink(): void {
    const core = this.#core;
    const { range, usedBytes } = this.#dedicated;
    const needed = [...this.#heaps].reduce((most, { bytes }) => Math.max(most, bytes), 0);
    const unused = this.#closed && this.#heaps.size === 0;
    if (core.closed || (needed === usedBytes && !unused)) return;
    const fences = core.withSleep(this.#uses.before(RUN));
    this.#setUsed(needed);
    if (unused) core.memory.closeDedicated(this.#dedicated, fences);
    else range.decommit(range.base + needed, range.boundaryAfter(range.base + usedBytes), fences);
    core.waiters.wake();
    core.collectPages();
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#shrink();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "GraphMemory";
  }
}
