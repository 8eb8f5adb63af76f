// A pool's side of graph capture: what the present capture has freed and may use again, and what open graphs hold.
import type { GpuGraph } from "../device/graph.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, bytesOf, listOf, NONE, stamp, TAKEN, UNIT } from "../heap/block.ts";
import { find, remove } from "../heap/free_list.ts";
import { splitOff } from "../heap/heap.ts";
import { FreeLists } from "../resources/free_lists.ts";
import { visitInTurn } from "../util/rotation.ts";
import type { GraphHeap } from "./graph_heap.ts";
import type { PoolMemory } from "./memory.ts";
import type { Placement, Request } from "./request.ts";
import type { StreamCache } from "./stream_cache.ts";

/** How many blocks that side streams still use a miss looks at. */
const MOST_UNJOINED = 64;

/** A freed temporary that a side stream has used, until that stream has been joined. */
interface Parked {
  readonly block: Block;
  readonly home: StreamCache;
  readonly fences: readonly Fence[];
}

export class Captures {
  /** The present capture's heap, if its temporaries go into graph memory. */
  heap: GraphHeap | undefined;
  /** Freed buffers and temporaries that graphs hold, outside graph memory. */
  freedBytes = 0;
  /** The pages of graph memory that are not on their way back. */
  graphMemoryBytes = 0;
  /** The temporaries of finished captures, whose contents do not matter between runs. */
  readonly scratch = new Set<Block>();
  readonly #memory: PoolMemory;
  #graph: GpuGraph | undefined;
  /** Each stream's freed temporaries, and its branch's position at the latest of those frees. */
  readonly #freed = new Map<StreamCache, { lists: FreeLists; fence: Fence }>();
  readonly #parked = new Set<Parked>();

  constructor(memory: PoolMemory) {
    this.#memory = memory;
  }

  /** The bytes that graphs, graph memory and the present capture hold, but for live buffers. */
  get heldBytes(): number {
    return this.freedBytes + this.graphMemoryBytes - (this.heap?.liveBytes ?? 0);
  }

  /** Keeps a block that a capturing stream has allocated and freed. `fences` are its uses in the capture. */
  keep(block: Block, home: StreamCache, fences: readonly Fence[]): void {
    const { current, graph } = home.stream;
    this.#graph = graph;
    if (this.heap === undefined) this.freedBytes += bytesOf(block);
    else this.heap.liveBytes -= bytesOf(block);
    if (fences.every((fence) => current.follows(fence))) this.#put(block, home);
    else this.#parked.add({ block, home, fences: [...fences, current.now()] });
  }

  #put(block: Block, cache: StreamCache): void {
    const lists = this.#listsOf(cache);
    this.#freed.get(cache)!.fence = cache.stream.current.now();
    lists.put(block);
  }

  #listsOf(cache: StreamCache): FreeLists {
    if (!this.#freed.has(cache)) {
      this.#freed.set(cache, { lists: new FreeLists("graph"), fence: cache.stream.current.now() });
    }
    return this.#freed.get(cache)!.lists;
  }

  /** The lists whose users a stream has waited for, its own first. Within a graph, only events order the streams. */
  #usableBy(cache: StreamCache, patience = MOST_UNJOINED): FreeLists[] {
    const { current } = cache.stream;
    visitInTurn(this.#parked, patience, ({ block, fences }) => {
      const joined = fences.every((fence) => current.follows(fence));
      if (joined) this.#put(block, cache);
      return joined;
    });
    const others = [...this.#freed].filter(([other, { fence }]) => other !== cache && current.follows(fence));
    return [this.#listsOf(cache), ...others.map(([, { lists }]) => lists)];
  }

  #takeFrom(usable: readonly FreeLists[], { size, units }: Pick<Request, "size" | "units">): Block {
    const block = usable.reduce((found, lists) => found || find(lists[size], units), NONE);
    return block === NONE ? NONE : splitOff(block, units);
  }

  /** A freed temporary for a request on a capturing stream. */
  reuse(request: Request): Block {
    const reusing = request.cache.stream.graph !== undefined && this.#graph !== undefined;
    const block = reusing ? this.#takeFrom(this.#usableBy(request.cache), request) : NONE;
    this.freedBytes -= bytesOf(block);
    request.recycled = block !== NONE;
    return block;
  }

  /** Where a request on a capturing stream goes, if that is into graph memory. */
  placementOf(cache: StreamCache, units: number): Placement | undefined {
    const { heap } = this;
    if (heap === undefined || cache.stream.graph === undefined) return undefined;
    return {
      missingBytes: () => heap.missingBytes(units),
      take: () => {
        const usable = this.#usableBy(cache);
        const block = this.#takeFrom(usable, { size: "large", units }) || heap.place(usable, units);
        // What is left of a hole may have moved into this stream's lists from another's.
        this.#freed.get(cache)!.fence = cache.stream.current.now();
        if (block !== NONE) heap.liveBytes += units * UNIT;
        return block || undefined;
      },
    };
  }

  /** Makes a capturing stream wait for the side streams that hold temporaries. Returns whether there were any. */
  joinSideStreams(cache: StreamCache): boolean {
    const { stream } = cache;
    if (stream.graph === undefined) return false;
    const listed = [...this.#freed.values()].flatMap(({ lists, fence }) => lists.empty ? [] : fence);
    const parked = this.#parked.size;
    const waits = [...this.#parked].flatMap(({ fences }) => fences).concat(listed).filter((each) =>
      stream.follow(each)
    );
    this.#usableBy(cache, Infinity);
    return waits.length > 0 || parked > 0;
  }

  #temporaries(): { block: Block; home: StreamCache }[] {
    const listed = [...this.#freed].flatMap(([home, { lists }]) => lists.blocks().map((block) => ({ block, home })));
    return [...listed, ...this.#parked];
  }

  /** The freed temporaries of the present capture. */
  temporaries(): Block[] {
    return this.#temporaries().map(({ block }) => block);
  }

  /** Hands a finished capture's temporaries to its graph, to hold until it is closed. */
  end(): void {
    const graph = this.#graph;
    const held = this.heap === undefined ? this.#temporaries() : [];
    for (const { block } of held) {
      if (listOf(block) !== TAKEN) remove(listOf(block), block);
      stamp(block, 0, 0);
      this.scratch.add(block);
    }
    this.heap?.finish();
    for (const { lists } of this.#freed.values()) lists.discard();
    this.#freed.clear();
    this.#parked.clear();
    this.heap = this.#graph = undefined;
    if (held.length === 0) return;
    const closed = (): void => {
      for (const { block, home } of held) {
        this.scratch.delete(block);
        this.freedBytes -= bytesOf(block);
        this.#memory.cache.release(block, home, graph!.fences());
      }
    };
    if (graph!.closed) closed();
    else graph!.listen({ closed });
  }
}
