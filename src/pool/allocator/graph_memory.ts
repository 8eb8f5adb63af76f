// Graphs that never run at the same time can have their temporaries at the same addresses. Each capture lays its own
// out from the start of one arena, which is therefore as large as the largest of them needs.
import type { GraphMemory } from "../../device/api.ts";
import { ADMIT, type CaptureMemory, type GpuGraph, type GraphStream } from "../../device/graph.ts";
import type { Arena } from "../growth/pages/arena.ts";

/** What graph memory needs of its pool. */
export interface MemoryOwner {
  /** Gives the capture a `CaptureLayout`, or throws if the pool cannot serve it. */
  beginCapture(graph: GpuGraph): void;
  /** Hears that the arena has pages to give back. */
  shrunk(): void;
}

export class PoolGraphMemory implements GraphMemory, CaptureMemory {
  readonly #owner: MemoryOwner;
  readonly #arena: Arena;
  #openGraphs = 0;
  #lastStream: GraphStream | undefined;
  #closed = false;

  constructor(arena: Arena, owner: MemoryOwner) {
    this.#owner = owner;
    this.#arena = arena;
  }

  get byteLength(): number {
    return this.#arena.bytes;
  }

  [ADMIT](graph: GpuGraph): void {
    if (this.#closed) throw new TypeError("The graph memory is closed");
    const arena = this.#arena;
    const bytesBefore = arena.bytes;
    this.#owner.beginCapture(graph);
    const loans = arena.loans!;
    this.#openGraphs++;
    graph.onLaunch((stream) => this.#takeTurn(stream));
    graph.onClose(() => {
      this.#openGraphs--;
      arena.closeLoans(loans, graph.lastRun);
      if (!graph.captured) arena.shrink(bytesBefore);
      this.#release();
    });
  }

  /** Launches on one stream are in order already, so only a change of stream costs an event. */
  #takeTurn(stream: GraphStream): void {
    const last = this.#lastStream;
    if (last !== undefined && last !== stream) stream.follow(last.timeline.fence());
    this.#lastStream = stream;
  }

  #release(): void {
    if (this.#closed && this.#openGraphs === 0) this.#arena.close(this.#lastStream?.timeline);
    this.#owner.shrunk();
  }

  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#release();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "GraphMemory";
  }
}
