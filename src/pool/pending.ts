import type { GpuGraph } from "../device/graph.ts";
import type { Fence, Timeline } from "../device/timeline.ts";
import type { Block } from "../heap/block.ts";
import type { Heap } from "../heap/heap.ts";
import type { Lane } from "./lane.ts";
import type { SizeClass } from "./shelf.ts";

interface Entry {
  readonly block: Block;
  readonly size: SizeClass;
  readonly lane: Lane;
  readonly fences: Fence[];
  openGraphs: number;
  /** Fences not yet seen to pass. */
  outstanding: number;
}

/** With more entries than this, each new one looks for finished ones, so that events do not pile up between misses. */
const BACKLOG = 64;

/** Freed blocks that other streams or graphs still use. Each returns to its own lane when they are done. */
export class Pending {
  bytes = 0;
  readonly #heap: Heap;
  readonly #onRelease: (block: Block) => void;
  readonly #entries = new Set<Entry>();
  /** In ticket order, so that polling stops at the first unfinished one. */
  readonly #queues = new Map<Timeline, { ticket: number; entry: Entry }[]>();

  /** `onRelease` hears of each block as it stops being pending. */
  constructor(heap: Heap, onRelease: (block: Block) => void) {
    this.#onRelease = onRelease;
    this.#heap = heap;
  }

  get backlogged(): boolean {
    return this.#entries.size > BACKLOG;
  }

  add(block: Block, size: SizeClass, lane: Lane, fences: readonly Fence[], graphs: readonly GpuGraph[]): void {
    const open = graphs.filter((graph) => !graph.closed);
    const entry: Entry = { block, size, lane, fences: [], openGraphs: open.length, outstanding: 0 };
    this.#entries.add(entry);
    this.bytes += block.bytes;
    for (const fence of fences) this.#waitFor(entry, fence);
    for (const graph of open) {
      graph.onClose(() => {
        entry.openGraphs--;
        if (graph.lastRun !== undefined) this.#waitFor(entry, graph.lastRun);
        this.#finishIfDone(entry);
      });
    }
    this.#finishIfDone(entry);
  }

  #waitFor(entry: Entry, fence: Fence): void {
    const { timeline, ticket } = fence, queue = this.#queues.get(timeline) ?? [];
    this.#queues.set(timeline, queue);
    queue.splice(queue.findLastIndex((item) => item.ticket <= ticket) + 1, 0, { ticket, entry });
    entry.fences.push(fence);
    entry.outstanding++;
  }

  #finishIfDone(entry: Entry): void {
    if (entry.outstanding > 0 || entry.openGraphs > 0 || !this.#remove(entry)) return;
    this.#heap.put(entry.lane.recent[entry.size], entry.block);
  }

  #remove(entry: Entry): boolean {
    if (!this.#entries.delete(entry)) return false;
    this.bytes -= entry.block.bytes;
    this.#onRelease(entry.block);
    return true;
  }

  /** Takes back every block whose users have finished. */
  poll(): void {
    for (const [timeline, queue] of this.#queues) {
      let passed = 0;
      if (timeline.over(queue.at(-1)!.ticket)) passed = queue.length;
      else while (passed < queue.length - 1 && timeline.over(queue[passed].ticket)) passed++;
      for (const { entry } of queue.splice(0, passed)) {
        entry.outstanding--;
        this.#finishIfDone(entry);
      }
      if (queue.length === 0) this.#queues.delete(timeline);
    }
  }

  /** What has to pass for every block that no open graph holds to come back. */
  fences(): Fence[] {
    return [...this.#queues].map(([timeline, queue]) => ({ timeline, ticket: queue.at(-1)!.ticket }));
  }

  /** Takes the smallest block that holds a request, by making `lane`'s stream wait for its users. */
  borrow(lane: Lane, size: SizeClass, units: number): Block | null {
    const heap = this.#heap;
    let best: Entry | undefined;
    for (const entry of this.#entries) {
      const has = entry.block.units;
      if (entry.size !== size || entry.openGraphs > 0 || has < units) continue;
      if (entry.block.region.leastRequest <= units && (!best || has < best.block.units)) best = entry;
    }
    if (best === undefined) return null;
    for (const fence of best.fences) lane.stream.follow(fence);
    if (best.lane !== lane) lane.stream.follow(best.lane.stream.timeline.fence());
    this.#remove(best);
    return heap.carve(heap.put(lane.recent[size], best.block), units);
  }

  blocks(): Block[] {
    return [...this.#entries].map((entry) => entry.block);
  }

  clear(): void {
    this.#entries.clear();
    this.#queues.clear();
    this.bytes = 0;
  }
}
