// What a capture has allocated and freed, and may use again. Within a graph, only events order one stream after another.
import type { GpuStream } from "../../device/stream.ts";
import type { GpuEvent } from "../../device/event.ts";
import { type Block, bytesOf, NONE } from "../../heap/block.ts";
import { find } from "../../heap/free_list.ts";
import { carve } from "../../heap/heap.ts";
import type { Lane } from "../cache/lane.ts";
import { visitInTurn } from "../cache/rotation.ts";
import { Shelf, type SizeClass } from "../cache/shelf.ts";

/** How many blocks that are still in use a miss looks at. */
const MOST_UNJOINED = 64;

/** A side stream's last use of a temporary. */
export interface SideUse {
  readonly stream: GpuStream;
  /** That stream's clock at the time. */
  readonly time: number;
  /** Its position at the free, if another library may have used the buffer since. */
  readonly end?: GpuEvent;
}

interface Parked {
  readonly block: Block;
  readonly lane: Lane;
  readonly uses: readonly SideUse[];
}

export class Temporaries {
  /** Each lane's blocks that its stream may use again. */
  readonly #shelves = new Map<Lane, Shelf>();
  /** Each lane's clock when a block last went onto its shelf. */
  readonly #lastShelved = new Map<Lane, number>();
  /** The blocks that side streams have used, until those have been joined. */
  readonly #parked = new Set<Parked>();
  bytes = 0;
  readonly #confined: boolean;

  /** `confined` says that no buffer outlives the capture, so that blocks may pass from one stream to another. */
  constructor(confined: boolean) {
    this.#confined = confined;
  }

  shelfOf(lane: Lane): Shelf {
    if (!this.#shelves.has(lane)) this.#shelves.set(lane, new Shelf("graph"));
    return this.#shelves.get(lane)!;
  }

  keep(lane: Lane, block: Block, uses: readonly SideUse[]): void {
    this.bytes += bytesOf(block);
    if (uses.length === 0) {
      this.shelfOf(lane).put(block);
      this.#lastShelved.set(lane, lane.stream.clock);
    } else {
      const own = { stream: lane.stream, time: lane.stream.clock };
      this.#parked.add({ block, lane, uses: [...uses, own] });
    }
  }

  /** The best free block that `lane` may use, still on its shelf. */
  find(lane: Lane, size: SizeClass, units: number): Block {
    const shelf = this.shelfOf(lane);
    const block = find(shelf[size], units);
    if (block !== NONE) return block;
    this.#gatherJoined(lane, MOST_UNJOINED);
    return find(shelf[size], units);
  }

  take(lane: Lane, size: SizeClass, units: number): Block {
    const block = this.find(lane, size, units);
    if (block === NONE) return NONE;
    this.bytes -= bytesOf(carve(block, units));
    return block;
  }

  /** Moves to a lane's shelf the blocks whose users its stream has waited for. */
  #gatherJoined(lane: Lane, patience: number): void {
    const { stream } = lane;
    const shelf = this.shelfOf(lane);
    const took = () => this.#lastShelved.set(lane, stream.clock);
    visitInTurn(this.#parked, patience, ({ block, lane: home, uses }) => {
      if ((home !== lane && !this.#confined) || !uses.every((use) => stream.follows(use.stream, use.time))) {
        return false;
      }
      for (const { end } of uses) if (end !== undefined) stream.wait(end);
      shelf.put(block);
      took();
      return true;
    });
    for (const [other, time] of this.#confined ? this.#lastShelved : []) {
      const theirs = this.shelfOf(other);
      if (other === lane || theirs.empty || !stream.follows(other.stream, time)) continue;
      shelf.absorb(theirs);
      took();
    }
  }

  /** Joins the side streams that hold blocks which `lane` could have. Returns whether there were any. */
  join(lane: Lane): boolean {
    const { stream } = lane;
    const parked = [...this.#parked].filter((entry) => this.#confined || entry.lane === lane);
    const users = new Set(parked.flatMap(({ uses }) => uses.map((use) => use.stream)));
    for (const [other, shelf] of this.#confined ? this.#shelves : []) if (!shelf.empty) users.add(other.stream);
    users.delete(stream);
    for (const user of users) stream.wait(user.record());
    this.#gatherJoined(lane, Infinity);
    return users.size > 0;
  }

  /** Every block, with the lane that it goes back to. */
  all(): { block: Block; lane: Lane }[] {
    const shelved = [...this.#shelves].flatMap(([lane, shelf]) => shelf.blocks().map((block) => ({ block, lane })));
    return [...shelved, ...this.#parked];
  }

  /** Gives its rows back. */
  discard(): void {
    for (const shelf of this.#shelves.values()) shelf.discard();
  }
}
