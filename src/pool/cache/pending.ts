import type { GpuGraph } from "../../device/graph.ts";
import type { Fence, Timeline } from "../../device/timeline.ts";
import { type Block, bytesOf, unitsOf } from "../../heap/block.ts";
import type { Lane } from "./lane.ts";
import { visitInTurn } from "./rotation.ts";
import { poolRegionOf, type SizeClass } from "./shelf.ts";

interface Entry {
  readonly block: Block;
  readonly lane: Lane;
  readonly fences: Fence[];
  openGraphs: number;
  /** Fences not yet seen to pass. */
  outstanding: number;
}

/** In ticket order, so that polling stops at the first unfinished one. */
type Queue = { ticket: number; entry: Entry }[];

/** With more entries than this, each new one looks for finished ones, so that events do not pile up between misses. */
const BACKLOG = 64;

/** Freed blocks that other streams or graphs still use. Each returns to its own lane when they are done. */
export class Pending {
  bytes = 0;
  /** The part of `bytes` that open graphs hold, which no wait brings back. */
  graphBytes = 0;
  readonly #shelve: (block: Block, lane: Lane) => void;
  readonly #heldByGraphs = new Set<Entry>();
  readonly #awaitingStreams = new Set<Entry>();
  readonly #queues = new Map<Timeline, Queue>();
  readonly #timelines = new Set<Timeline>();

  /** `shelve` gets each block as it stops being pending. */
  constructor(shelve: (block: Block, lane: Lane) => void) {
    this.#shelve = shelve;
  }

  get backlogged(): boolean {
    return this.#awaitingStreams.size > BACKLOG;
  }

  add(block: Block, lane: Lane, fences: readonly Fence[], graphs: Iterable<GpuGraph>): void {
    const open = [...graphs].filter((graph) => !graph.closed);
    const entry: Entry = { block, lane, fences: [], openGraphs: open.length, outstanding: 0 };
    this.bytes += bytesOf(block);
    for (const fence of fences) this.#waitFor(entry, fence);
    if (open.length === 0) return this.#awaitStreams(entry);
    this.#heldByGraphs.add(entry);
    this.graphBytes += bytesOf(block);
    for (const graph of open) graph.onClose(() => this.#graphClosed(entry, graph));
  }

  #graphClosed(entry: Entry, { lastRun }: GpuGraph): void {
    if (!this.#heldByGraphs.has(entry)) return;
    if (lastRun !== undefined) this.#waitFor(entry, lastRun);
    if (--entry.openGraphs > 0) return;
    this.#heldByGraphs.delete(entry);
    this.graphBytes -= bytesOf(entry.block);
    this.#awaitStreams(entry);
  }

  #awaitStreams(entry: Entry): void {
    this.#awaitingStreams.add(entry);
    if (entry.outstanding === 0) this.#finish(entry, entry.lane);
  }

  #waitFor(entry: Entry, fence: Fence): void {
    const { timeline, ticket } = fence;
    const queue = this.#queues.get(timeline) ?? [];
    this.#queues.set(timeline, queue);
    this.#timelines.add(timeline);
    queue.splice(queue.findLastIndex((item) => item.ticket <= ticket) + 1, 0, { ticket, entry });
    entry.fences.push(fence);
    entry.outstanding++;
  }

  #finish(entry: Entry, lane: Lane): void {
    if (!this.#awaitingStreams.delete(entry)) return;
    this.bytes -= bytesOf(entry.block);
    this.#shelve(entry.block, lane);
  }

  /** Takes back the blocks whose users have finished, and gives up after meeting `patience` busy streams. */
  poll(patience = Infinity): void {
    visitInTurn(this.#timelines, patience, (timeline) => {
      const queue = this.#queues.get(timeline)!;
      for (const { entry } of queue.splice(0, countPassed(queue, (ticket) => timeline.over(ticket)))) {
        if (--entry.outstanding === 0) this.#finish(entry, entry.lane);
      }
      return queue.length === 0 && this.#queues.delete(timeline);
    });
  }

  /** Takes back every block that no open graph holds, whatever its fences say. */
  finishAll(): void {
    for (const entry of this.#awaitingStreams) this.#finish(entry, entry.lane);
  }

  /** The blocks that `poll` would take back now. */
  finishedBlocks(): Block[] {
    const passed = new Map<Entry, number>();
    for (const [timeline, queue] of this.#queues) {
      for (const { entry } of queue.slice(0, countPassed(queue, (ticket) => timeline.peek(ticket)))) {
        passed.set(entry, (passed.get(entry) ?? 0) + 1);
      }
    }
    return [...passed].flatMap(([entry, fences]) =>
      fences === entry.outstanding && this.#awaitingStreams.has(entry) ? entry.block : []
    );
  }

  /** What has to pass for every block that no open graph holds to come back. */
  fences(): Fence[] {
    return [...this.#queues].flatMap(([timeline, queue]) => {
      const last = queue.findLast(({ entry }) => this.#awaitingStreams.has(entry));
      return last === undefined ? [] : { timeline, ticket: last.ticket };
    });
  }

  /** Gives `lane` the smallest block that could serve a request, by making its stream wait for the block's users. */
  handOver(lane: Lane, size: SizeClass, units: number): boolean {
    let best: Entry | undefined;
    for (const entry of this.#awaitingStreams) {
      const region = poolRegionOf(entry.block);
      const serves = unitsOf(entry.block) >= units && region.reusable && (size === "small" || region.size === "large");
      if (serves && (best === undefined || unitsOf(entry.block) < unitsOf(best.block))) best = entry;
    }
    if (best === undefined) return false;
    for (const fence of best.fences) lane.stream.follow(fence);
    if (best.lane !== lane) lane.stream.follow(best.lane.stream.timeline.fence());
    this.#finish(best, lane);
    return true;
  }

  blocksAwaitingStreams(): Block[] {
    return [...this.#awaitingStreams].map((entry) => entry.block);
  }

  blocks(): Block[] {
    return [...this.#heldByGraphs, ...this.#awaitingStreams].map((entry) => entry.block);
  }

  clear(): void {
    for (const all of [this.#heldByGraphs, this.#awaitingStreams, this.#queues, this.#timelines]) all.clear();
    this.bytes = this.graphBytes = 0;
  }
}

function countPassed(queue: Queue, hasPassed: (ticket: number) => boolean): number {
  if (hasPassed(queue.at(-1)!.ticket)) return queue.length;
  let passed = 0;
  while (passed < queue.length - 1 && hasPassed(queue[passed].ticket)) passed++;
  return passed;
}
