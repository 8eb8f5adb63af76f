// A snapshot gives the state at the end, and the events that led to it. Going through those from last to first finds
// the state at the start, and what an event does not say about itself.
import { Action, MAX_EVENTS, type RecordedEvent, RecordingError } from "../../analysis/recording.ts";
import { Spans } from "../../analysis/spans.ts";
import { partitionPoint } from "../../../util/search.ts";
import { formatCount } from "../../../util/table.ts";
import { field, list, whole } from "../fields.ts";

const ACTIONS = new Map<unknown, RecordedEvent["action"]>([
  ["alloc", Action.allocate],
  ["free_requested", Action.free],
  ["free", Action.free],
  ["free_completed", Action.reuse],
  ["segment_alloc", Action.reserve],
  ["segment_map", Action.map],
  ["segment_free", Action.release],
  ["segment_unmap", Action.release],
  ["oom", Action.outOfMemory],
]);

/** A block that is not free, with the records that describe it. */
export interface TakenBlock {
  readonly address: number;
  readonly size: number;
  /** The block itself, or for a hold that has ended, the event that ended it. */
  readonly record: unknown;
  /** Only for a block of the final state. */
  readonly segment?: unknown;
}

function isPrivatePool(id: unknown): boolean {
  return Array.isArray(id) && id.some((part) => part !== 0);
}

export class ReverseReplay {
  /** The reserve at the start, and the part of it that was for graphs. */
  readonly reserve = new Spans();
  readonly graphMemory = new Spans();
  /** Whether any of the reserve is ever made of pages. */
  readonly paged: boolean;
  /** By address, the buffers that were live throughout. */
  readonly alwaysLive = new Map<number, TakenBlock>();
  /** What was freed before the start, and still held then. */
  readonly heldAtStart: TakenBlock[];
  /** By the index of an allocation, the size of its block, if that is still live at the end. */
  readonly blockSizes = new Map<number, number>();
  /** By the index of a free, what it leaves held. */
  readonly holds = new Map<number, TakenBlock[]>();
  /** The indexes of the events that end such a hold. */
  readonly reuses = new Set<number>();
  /** The indexes of the events that reserve memory for graphs. */
  readonly dedications = new Set<number>();
  readonly trace: readonly unknown[];
  /** Some writers record only the completion of each free. */
  readonly #onlyCompletions: boolean;
  /** The blocks that are held at the end, in address order, and those of them whose free has been found. */
  readonly #heldAtEnd: TakenBlock[] = [];
  readonly #found = new Set<TakenBlock>();
  /** By address, the holds whose end has been undone, and whose free has not yet been. */
  readonly #ended = new Map<number, TakenBlock>();

  constructor(segments: readonly unknown[], trace: readonly unknown[]) {
    if (trace.length > MAX_EVENTS) throw new RecordingError(`It has more than ${formatCount(MAX_EVENTS)} events`);
    const has = (action: number) => trace.some((event) => ACTIONS.get(field(event, "action")) === action);
    this.trace = trace;
    this.#onlyCompletions = !has(Action.free);
    this.paged = segments.some((segment) => field(segment, "is_expandable") === true) || has(Action.map);
    this.#readEnd(segments);
    for (let index = trace.length - 1; index >= 0; index--) this.#undo(index);
    this.heldAtStart = [...this.#heldAtEnd.filter((held) => !this.#found.has(held)), ...this.#ended.values()];
  }

  actionAt(index: number): RecordedEvent["action"] | undefined {
    const action = ACTIONS.get(field(this.trace[index], "action"));
    return action === Action.reuse && this.#onlyCompletions ? Action.free : action;
  }

  #readEnd(segments: readonly unknown[]): void {
    let blocks = 0;
    segments.forEach((segment, index) => {
      const where = `segment ${index + 1}`;
      const bytes = whole(segment, "total_size", where);
      let address = whole(segment, "address", where);
      this.reserve.add(address, bytes, field(segment, "is_expandable") === true);
      if (isPrivatePool(field(segment, "segment_pool_id"))) this.graphMemory.add(address, bytes, true);
      for (const block of list(segment, "blocks")) {
        // A pickle can share one list of blocks among all its segments.
        if (++blocks > MAX_EVENTS) throw new RecordingError("It repeats its lists too often to be a real snapshot");
        const size = whole(block, "size", `a block of ${where}`);
        const state = String(field(block, "state"));
        const taken = { address, size: field(segment, "is_dedicated") === true ? bytes : size, record: block, segment };
        if (state === "active_allocated") this.alwaysLive.set(address, taken);
        else if (state.startsWith("active_")) this.#heldAtEnd.push(taken);
        address += size;
      }
    });
    this.#heldAtEnd.sort((a, b) => a.address - b.address);
  }

  #undo(index: number): void {
    const action = this.actionAt(index);
    const event = this.trace[index];
    if (action === undefined || action === Action.outOfMemory) return;
    const where = `event ${index + 1}`;
    const address = whole(event, "addr", where);
    const size = whole(event, "size", where);
    if (action === Action.allocate) {
      const live = this.alwaysLive.get(address);
      if (live !== undefined) this.blockSizes.set(index, live.size);
      this.alwaysLive.delete(address);
      this.#ended.delete(address);
    } else if (action === Action.free) this.#undoFree(index, address, size);
    else if (action === Action.reuse) {
      if (this.actionAt(index - 1) === Action.free && field(this.trace[index - 1], "addr") === address) return;
      this.reuses.add(index);
      this.#ended.set(address, { address, size, record: event });
    } else if (action === Action.release) this.reserve.add(address, size, this.paged);
    else {
      if (this.graphMemory.covers(address) || isPrivatePool(field(event, "pool_id"))) this.dedications.add(index);
      this.reserve.remove(address, size);
      // Before a segment was reserved, its addresses may have been another pool's. A range of pages stays one pool's.
      if (action === Action.reserve) this.graphMemory.remove(address, size);
    }
  }

  #undoFree(index: number, address: number, size: number): void {
    const held: TakenBlock[] = [];
    const ended = this.#ended.get(address);
    const atEnd = this.#heldAtEnd;
    if (ended !== undefined) held.push(ended);
    this.#ended.delete(address);
    this.alwaysLive.delete(address);
    // A graph's temporaries are merged, so a block dates from the last free of any part of it.
    let next = partitionPoint(atEnd, (block) => block.address + block.size <= address);
    for (; next < atEnd.length && atEnd[next].address < address + size; next++) {
      if (!this.#found.has(atEnd[next])) held.push(atEnd[next]);
      this.#found.add(atEnd[next]);
    }
    if (held.length > 0) this.holds.set(index, held);
  }
}
