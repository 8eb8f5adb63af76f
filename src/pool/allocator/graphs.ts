import type { GpuGraph, GraphStream } from "../../device/graph.ts";
import { type Block, listOf, NONE, stamp, TAKEN } from "../../heap/block.ts";
import { remove } from "../../heap/free_list.ts";
import type { Lane } from "../cache/lane.ts";
import type { Pending } from "../cache/pending.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { CaptureLayout } from "./capture_layout.ts";
import type { Placement, Request } from "./request.ts";
import { type SideUse, Temporaries } from "./temporaries.ts";

/** A buffer that may not outlive its capture. */
export interface Confined {
  readonly freed: boolean;
  describe(unlabelled: string): string;
  /** Frees it without a driver call. Its memory goes with the capture. */
  evict(): void;
}

export interface GraphParts {
  readonly pending: Pending;
  readonly arenas: Arenas;
  /** Hears of each run of a graph that uses the pool, and throws unless its memory is there. */
  launching(stream: GraphStream): void;
  /** Hears of each graph that used the pool, once it is closed. */
  closed(graph: GpuGraph): void;
}

interface Capture {
  readonly graph: GpuGraph;
  readonly temporaries: Temporaries;
  /** If the graph shares its memory. */
  readonly layout?: CaptureLayout;
  readonly confined: Confined[];
}

/** A pool's ties to graphs: which ones use its buffers, and what the current capture has freed and may reuse. */
export class Graphs {
  readonly #parts: GraphParts;
  /** The open graphs, each with the blocks that were its temporaries. */
  readonly #open = new Map<GpuGraph, Block[]>();
  #capture: Capture | undefined;

  constructor(parts: GraphParts) {
    this.#parts = parts;
  }

  track(graph: GpuGraph): void {
    if (this.#open.has(graph)) return;
    this.#open.set(graph, []);
    graph.onLaunch(this.#parts.launching);
    graph.onClose(() => {
      this.#open.delete(graph);
      this.#parts.closed(graph);
    });
  }

  /** Hears that a capture is about to begin whose temporaries go into graph memory. */
  beginInGraphMemory(graph: GpuGraph, layout: CaptureLayout): void {
    const confined: Confined[] = [];
    this.#capture = { graph, temporaries: layout.temporaries, layout, confined };
    this.track(graph);
    graph.checkAtEnd(() => {
      const live = confined.filter(({ freed }) => !freed);
      if (live.length === 0) return;
      const others = live.length > 1 ? ` and ${live.length - 1} more` : "";
      throw new TypeError(
        `The capture allocated ${live[0].describe("a buffer")}${others} and did not free it, ` +
          "but other graphs overwrite its memory. Allocate it beforehand, outside the capture.",
      );
    });
  }

  /** Where a request on a capturing stream goes, if that is into graph memory. */
  placementOf(lane: Lane, units: number): Placement | undefined {
    return this.usesGraphMemory(lane) ? this.#capture!.layout!.placementOf(lane, units) : undefined;
  }

  /** Whether a lane's stream is in a capture whose temporaries go into graph memory. */
  usesGraphMemory({ stream }: Lane): boolean {
    return this.#capture?.layout !== undefined && stream.graph === this.#capture.graph;
  }

  confine(buffer: Confined): void {
    this.#capture!.confined.push(buffer);
  }

  /** Keeps a block that a capturing stream has allocated and freed, for the capture to use again. */
  keepTemporary(lane: Lane, block: Block, uses: readonly SideUse[]): void {
    this.#capture ??= { graph: lane.stream.graph!, temporaries: new Temporaries(false), confined: [] };
    this.#capture.temporaries.keep(lane, block, uses);
  }

  reuseTemporary({ lane, size, units }: Request): Block {
    return lane.stream.graph === undefined ? NONE : this.#capture?.temporaries.take(lane, size, units) ?? NONE;
  }

  /** Makes a capturing stream wait for the side streams that hold temporaries. Returns whether there were any. */
  joinSideStreams(lane: Lane): boolean {
    return lane.stream.graph !== undefined && (this.#capture?.temporaries.join(lane) ?? false);
  }

  /** The freed temporaries of the current capture. */
  temporaries(): Block[] {
    return this.#capture?.temporaries.all().map(({ block }) => block) ?? [];
  }

  /** The blocks that open graphs hold only as temporaries, whose contents do not matter between runs. */
  scratch(): Block[] {
    return [...this.#open.values()].flat();
  }

  /** The bytes that open graphs, graph memory and the current capture hold, but for live buffers. */
  get heldBytes(): number {
    const { pending, arenas } = this.#parts;
    const { layout, temporaries } = this.#capture ?? {};
    const inCapture = layout === undefined ? temporaries?.bytes ?? 0 : -layout.liveBytes;
    return pending.graphBytes + arenas.graphBytes - arenas.spareBytes(({ graphsId }) => graphsId > 0) + inCapture;
  }

  /** Hands a finished capture's temporaries to its graph, to hold until it is closed. */
  endCapture(): void {
    if (this.#capture === undefined) return;
    const { graph, temporaries, layout, confined } = this.#capture;
    this.#capture = undefined;
    if (layout !== undefined) {
      for (const buffer of confined) if (!buffer.freed) buffer.evict();
      return layout.discard();
    }
    for (const { block, lane } of temporaries.all()) {
      if (listOf(block) !== TAKEN) remove(listOf(block), block);
      stamp(block, 0, 0);
      this.#open.get(graph)?.push(block);
      this.#parts.pending.add(block, lane, [], [graph]);
    }
    temporaries.discard();
  }

  revokeAll(): void {
    for (const graph of this.#open.keys()) graph.revoke("a pool whose buffers it uses was closed");
  }
}
