// Graphs that never run at the same time can have their temporaries at the same addresses. Each capture lays its own
// out from the start of one arena, which is therefore as large as the largest of them needs.
import type { GraphMemory } from "../../device/api.ts";
import { ADMIT, type CaptureMemory, type GpuGraph, type GraphStream } from "../../device/graph.ts";
import { type Block, leftOf, listOf, NONE, offsetOf, TAKEN, UNIT, unitsOf } from "../../heap/block.ts";
import { carve, coalesce, split } from "../../heap/heap.ts";
import type { Lane } from "../cache/lane.ts";
import { type Arena, ArenaRegion } from "../growth/pages/arena.ts";
import type { Placement } from "./request.ts";
import { Temporaries } from "./temporaries.ts";

/** What shared memory needs of its pool. */
export interface MemoryOwner {
  /** Gives the capture a `Layout`, or throws if the pool cannot serve it. */
  beginCapture(graph: GpuGraph): void;
  /** Hears that the arena has pages to give back. */
  shrunk(): void;
}

export class SharedGraphMemory implements GraphMemory, CaptureMemory {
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
    const bytesBefore = this.#arena.bytes;
    this.#owner.beginCapture(graph);
    this.#openGraphs++;
    graph.onLaunch((stream) => this.#takeTurn(stream));
    graph.onClose(() => {
      this.#openGraphs--;
      if (!graph.captured) this.#arena.shrink(bytesBefore);
      if (!graph.captured || this.#closed) this.#release();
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

/** Where one capture's temporaries lie in the arena: in the best hole, or else above all that went before. */
export class Layout {
  readonly temporaries = new Temporaries(true);
  readonly #region: ArenaRegion;
  /** The addresses that the capture has not reached. */
  #top: Block;

  /** The arena has addresses for `units`. */
  constructor(arena: Arena, units: number) {
    const region = this.#region = new ArenaRegion(arena, units);
    region.watched = false;
    this.#top = region.first;
    arena.blocksInUse = () => region.blocks().filter((block) => listOf(block) === TAKEN && block !== this.#top);
  }

  /** The bytes of its live buffers. */
  get liveBytes(): number {
    return offsetOf(this.#top) * UNIT - this.temporaries.bytes;
  }

  placementOf(lane: Lane, units: number): Placement {
    const { temporaries } = this;
    return {
      arena: this.#region.arena,
      end: () => {
        const rise = temporaries.find(lane, "large", units) === NONE ? this.#rise(lane, units) : 0;
        return (offsetOf(this.#top) + rise) * UNIT;
      },
      take: () => temporaries.take(lane, "large", units) || this.#takeTop(lane, units),
    };
  }

  /** How far the top has to rise for a request, which begins in the hole below it if there is one. */
  #rise(lane: Lane, units: number): number {
    const below = leftOf(this.#top);
    return listOf(below) === this.temporaries.shelfOf(lane).large ? Math.max(0, units - unitsOf(below)) : units;
  }

  #takeTop(lane: Lane, units: number): Block {
    const rise = this.#rise(lane, units), piece = this.#top;
    this.temporaries.bytes -= (units - rise) * UNIT;
    if (rise === 0) return carve(leftOf(piece), units);
    this.#top = split(piece, rise);
    return carve(coalesce(this.temporaries.shelfOf(lane).large, piece), units);
  }

  /** Gives its rows back. */
  discard(): void {
    this.#region.arena.blocksInUse = () => [];
    this.temporaries.discard();
    this.#region.discard();
  }
}
