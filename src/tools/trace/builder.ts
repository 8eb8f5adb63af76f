import { counted, formatCount } from "../../util/table.ts";
import { formatSize } from "../../util/size.ts";
import {
  Action,
  type Columns,
  MAX_EVENTS,
  type Origin,
  type RecordedEvent,
  type RecordedFailure,
  type Recording,
  RecordingError,
} from "../analysis/recording.ts";
import { Sites } from "./sites.ts";

function columns(length: number): Columns {
  return {
    action: new Uint8Array(length),
    address: new Float64Array(length),
    bytes: new Float64Array(length),
    rounding: new Float64Array(length),
    stream: new Int32Array(length),
    site: new Int32Array(length),
    time: new Float64Array(length),
    position: new Int32Array(length),
    slot: new Int32Array(length),
  };
}

const FIELDS = Object.keys(columns(0)) as (keyof Columns)[];
const MAX_STREAMS = 4096;
/** Files count microseconds, and one that has no time to give may write the largest integer instead. */
const MAX_SECONDS = Number.MAX_SAFE_INTEGER / 1e6;

class Events {
  length = 0;
  columns = columns(1024);

  push(event: RecordedEvent, slot = 0): number {
    if (this.length === this.columns.action.length) {
      const larger = columns(2 * this.length);
      for (const field of FIELDS) larger[field].set(this.columns[field]);
      this.columns = larger;
    }
    const c = this.columns;
    const i = this.length++;
    c.action[i] = event.action;
    c.address[i] = event.address;
    c.bytes[i] = event.bytes;
    c.rounding[i] = event.rounding ?? 0;
    c.stream[i] = event.stream;
    c.site[i] = event.site;
    c.time[i] = Math.abs(event.time) < MAX_SECONDS ? event.time : NaN;
    c.position[i] = event.position;
    c.slot[i] = slot;
    return i;
  }
}

const FREED = -1;

/** Makes a consistent recording from events as files have them: starting mid-run, or with frees missing. */
export class RecordingBuilder {
  readonly notes: string[] = [];
  readonly sites = new Sites();
  expandable = false;
  readonly #origin: Origin;
  /** What was there before the first event. It is found late, and goes first. */
  readonly #before = new Events();
  readonly #events = new Events();
  /** By address, the event that allocated it, or FREED. There are two, since a Map holds at most 2^24 keys. */
  readonly #seen = [new Map<number, number>(), new Map<number, number>()];
  readonly #streams = new Map<string, number>();
  readonly #failures: RecordedFailure[] = [];
  readonly #spareSlots: number[] = [];
  readonly #existing = { buffers: 0, bytes: 0 };
  #slots = 0;
  #repeatedFrees = 0;
  #missingFrees = 0;

  constructor(origin: Origin) {
    this.#origin = origin;
  }

  /** How many have been added, not counting what was there beforehand. */
  get events(): number {
    return this.#events.length;
  }

  stream(name: string): number {
    let id = this.#streams.get(name);
    if (id === undefined) this.#streams.set(name, id = this.#streams.size);
    if (id >= MAX_STREAMS) throw new RecordingError(`It has more than ${formatCount(MAX_STREAMS)} streams`);
    return id;
  }

  #mapFor(address: number): Map<number, number> {
    const [first, second] = this.#seen;
    return first.size < 2 ** 24 - 1 || first.has(address) ? first : second;
  }

  /** The site of the live buffer at an address, if an event allocated it. */
  siteAt(address: number): number | undefined {
    const event = this.#mapFor(address).get(address);
    return event === undefined || event === FREED ? undefined : this.#events.columns.site[event];
  }

  /** Adds a buffer or a segment that was there before the first event, and returns a buffer's slot. */
  addExisting(event: Omit<RecordedEvent, "time" | "position">): number {
    this.#checkRoom();
    let slot = 0;
    if (event.action === Action.allocate) {
      // A spare slot has been another buffer's while this one was live.
      slot = this.#slots++;
      this.#existing.buffers++;
      this.#existing.bytes += event.bytes;
    }
    this.#before.push({ ...event, time: NaN, position: 0 }, slot);
    return slot;
  }

  #checkRoom(): void {
    if (this.#events.length + this.#before.length < MAX_EVENTS) return;
    throw new RecordingError(`It has more than ${formatCount(MAX_EVENTS)} events`);
  }

  add(event: RecordedEvent, failure?: RecordedFailure): void {
    this.#checkRoom();
    if (event.action === Action.outOfMemory) this.#failures.push(failure ?? {});
    if (event.action !== Action.allocate && event.action !== Action.free) return void this.#events.push(event);
    // Empty buffers all have the null address, and take no memory.
    if (event.address === 0) return;
    const seen = this.#mapFor(event.address);
    const last = seen.get(event.address);
    const live = last !== undefined && last !== FREED;
    if (live) {
      const { bytes, site, slot } = this.#events.columns;
      this.#free({ ...event, action: Action.free, bytes: bytes[last], site: site[last] }, slot[last]);
    }
    if (event.action === Action.allocate) {
      if (live) this.#missingFrees++;
      seen.set(event.address, this.#events.push(event, this.#spareSlots.pop() ?? this.#slots++));
    } else {
      if (last === FREED) this.#repeatedFrees++;
      if (last === undefined) this.#free(event, this.addExisting({ ...event, action: Action.allocate }));
      seen.set(event.address, FREED);
    }
  }

  #free(event: RecordedEvent, slot: number): void {
    this.#events.push(event, slot);
    this.#spareSlots.push(slot);
  }

  finish(): Recording {
    const before = this.#before;
    const events = this.#events;
    const length = before.length + events.length;
    const all = columns(length);
    for (const field of FIELDS) {
      all[field].set(before.columns[field].subarray(0, before.length));
      all[field].set(events.columns[field].subarray(0, events.length), before.length);
    }
    const { buffers, bytes } = this.#existing;
    // A profiler trace gives only the total.
    const earlier = this.#origin === "profiler"
      ? formatSize(bytes)
      : `${counted(buffers, "buffer")} (${formatSize(bytes)})`;
    const notes = [
      ...this.notes,
      buffers && events.length &&
      `It starts mid-run. Counted as live from the start: ${earlier}.`,
      this.#missingFrees && `Allocations at an address that was still live, taken to free it: ${this.#missingFrees}.`,
      this.#repeatedFrees && `Frees of an address that was already free, left out: ${this.#repeatedFrees}.`,
    ].filter((note) => typeof note === "string");
    return {
      ...all,
      origin: this.#origin,
      expandable: this.expandable,
      length,
      slots: this.#slots,
      streams: [...this.#streams.keys()],
      sites: this.sites.all,
      failures: this.#failures,
      notes,
    };
  }
}
