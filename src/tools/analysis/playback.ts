// Plays a recording's events once, and writes the allocation table.
import { roundDown, roundUp, USUAL_PAGE_BYTES } from "../../util/size.ts";
import {
  type AllocationTable,
  type Blocks,
  type FailedRequest,
  FOREVER,
  type Levels,
  Use,
} from "./allocation_table.ts";
import { Action, type Recording } from "./recording.ts";
import { Spans } from "./spans.ts";

/** Past this many separate ranges, an estimate would take time out of proportion, and stops growing. */
const MOST_ESTIMATED_SPANS = 20_000;

function newBlocks(rows: number): Blocks {
  return {
    address: new Float64Array(rows),
    bytes: new Float64Array(rows),
    since: new Int32Array(rows),
    until: new Int32Array(rows).fill(FOREVER),
    rounding: new Float64Array(rows),
    use: new Uint8Array(rows),
    site: new Int32Array(rows),
    stream: new Uint16Array(rows),
  };
}

function newLevels(rows: number): Levels {
  return {
    moment: new Int32Array(rows).map((_, row) => row),
    live: new Float64Array(rows),
    pending: new Float64Array(rows),
    graphs: new Float64Array(rows),
    reserved: new Float64Array(rows),
    seconds: new Float32Array(rows).fill(NaN),
  };
}

export class Playback {
  /** The peaks so far. The moment is the first at which that much was live. */
  readonly peaks = { peakLiveBytes: 0, peakMoment: 0, peakReservedBytes: 0 };
  readonly #recording: Recording;
  readonly #reserve: AllocationTable["reserve"];
  readonly #blocks: Blocks;
  readonly #levels: Levels;
  readonly #segments = new Spans();
  readonly #graphMemory = new Spans();
  readonly #failures: FailedRequest[] = [];
  /** The rows of `#blocks` that are open: live ones by slot, and held ones by address. */
  readonly #live: Int32Array;
  readonly #held = new Map<number, number>();
  /** The open rows that lie in graph memory. */
  readonly #inGraphMemory = new Set<number>();
  readonly #bytesByUse = new Float64Array(Object.keys(Use).length);
  #takenOfGraphMemory = 0;
  #reserveTotal = 0;
  #moment = 0;
  #rows = 0;
  #allocatedBytes = 0;

  constructor(recording: Recording) {
    const { action, position, length } = recording;
    const counts = new Int32Array(Object.keys(Action).length);
    let moments = 1;
    for (let i = 0; i < length; i++) {
      counts[action[i]]++;
      if (position[i] !== (i === 0 ? 0 : position[i - 1])) moments++;
    }
    // A snapshot has no segments if the program's first request failed, but its reserve is still exact.
    const isSnapshot = recording.origin === "gpupool" ||
      (recording.origin === "pytorch" && counts[Action.allocate] === 0);
    const hasSegments = isSnapshot || counts[Action.reserve] + counts[Action.map] > 0;
    this.#recording = recording;
    this.#reserve = hasSegments ? "segments" : counts[Action.reserveTotal] > 0 ? "total" : "estimate";
    this.#blocks = newBlocks(counts[Action.allocate] + counts[Action.holdForStream] + counts[Action.holdForGraph]);
    this.#levels = newLevels(moments);
    this.#live = new Int32Array(recording.slots);
  }

  run(): AllocationTable {
    const { origin, expandable, position, time, length, sites, streams } = this.#recording;
    const firstTime = time.find((seconds) => !Number.isNaN(seconds)) ?? NaN;
    for (let i = 0; i < length; i++) {
      if (position[i] !== (i === 0 ? 0 : position[i - 1])) {
        this.#noteLevels();
        this.#segments.now = this.#graphMemory.now = ++this.#moment;
        this.#levels.seconds[this.#moment] = time[i] - firstTime;
      }
      this.#apply(i);
    }
    this.#noteLevels();
    for (const failure of this.#failures) failure.laterBytes += this.#allocatedBytes;
    return {
      origin,
      reserve: this.#reserve,
      expandable,
      lastMoment: this.#moment,
      blocks: this.#blocks,
      segments: this.#segments.history(),
      graphMemory: this.#graphMemory.history(),
      levels: this.#levels,
      failures: this.#failures,
      sites,
      streams,
    };
  }

  #noteLevels(): void {
    const { live, pending, graphs, reserved } = this.#levels;
    const bytes = this.#bytesByUse;
    const at = this.#moment;
    live[at] = bytes[Use.live];
    pending[at] = bytes[Use.pending];
    graphs[at] = bytes[Use.graph] + Math.max(0, this.#graphMemory.bytes - this.#takenOfGraphMemory);
    reserved[at] = this.#reserve === "total" ? this.#reserveTotal : this.#segments.bytes;
    const { peaks } = this;
    if (live[at] > peaks.peakLiveBytes) peaks.peakMoment = at;
    peaks.peakLiveBytes = live[peaks.peakMoment];
    peaks.peakReservedBytes = Math.max(peaks.peakReservedBytes, reserved[at]);
  }

  #apply(event: number): void {
    const recording = this.#recording;
    const action = recording.action[event];
    const address = recording.address[event];
    const bytes = recording.bytes[event];
    switch (action) {
      case Action.allocate:
        this.#allocatedBytes += bytes;
        this.#live[recording.slot[event]] = this.#open(event, Use.live);
        if (this.#reserve !== "segments") this.#estimate(address, bytes);
        return;
      case Action.free:
        return this.#close(this.#live[recording.slot[event]]);
      case Action.holdForStream:
        return void this.#held.set(address, this.#open(event, Use.pending));
      case Action.holdForGraph:
        return void this.#held.set(address, this.#open(event, Use.graph));
      case Action.reuse:
        return this.#endHold(address);
      case Action.reserve:
      case Action.map:
        return this.#segments.add(address, bytes, action === Action.map);
      case Action.dedicate:
        return this.#graphMemory.add(address, bytes, true);
      case Action.release:
        this.#segments.remove(address, bytes);
        return this.#graphMemory.remove(address, bytes);
      case Action.reserveTotal:
        return void (this.#reserveTotal = bytes);
      case Action.outOfMemory:
        return this.#fail(event);
    }
  }

  #open(event: number, use: number): number {
    const recording = this.#recording;
    const blocks = this.#blocks;
    const row = this.#rows++;
    const address = blocks.address[row] = recording.address[event];
    if (this.#held.size > 0) this.#endHold(address);
    blocks.bytes[row] = recording.bytes[event];
    blocks.rounding[row] = recording.rounding[event];
    blocks.site[row] = recording.site[event];
    blocks.stream[row] = recording.stream[event];
    blocks.since[row] = this.#moment;
    blocks.use[row] = use;
    this.#bytesByUse[use] += blocks.bytes[row];
    if (this.#graphMemory.covers(address)) {
      this.#inGraphMemory.add(row);
      this.#takenOfGraphMemory += blocks.bytes[row] + blocks.rounding[row];
    }
    return row;
  }

  #close(row: number): void {
    const { until, use, bytes, rounding } = this.#blocks;
    until[row] = this.#moment;
    this.#bytesByUse[use[row]] -= bytes[row];
    if (this.#inGraphMemory.delete(row)) this.#takenOfGraphMemory -= bytes[row] + rounding[row];
  }

  #endHold(address: number): void {
    const row = this.#held.get(address);
    if (row !== undefined) this.#close(row);
    this.#held.delete(address);
  }

  #estimate(address: number, bytes: number): void {
    const spans = this.#segments;
    if (address < 0 || spans.list.length > MOST_ESTIMATED_SPANS || spans.covers(address, bytes)) return;
    const start = roundDown(address, USUAL_PAGE_BYTES);
    spans.add(start, roundUp(address + bytes, USUAL_PAGE_BYTES) - start, true);
  }

  #fail(event: number): void {
    const { failures, bytes, site } = this.#recording;
    this.#failures.push({
      ...failures[this.#failures.length],
      moment: this.#moment,
      bytes: bytes[event],
      site: site[event],
      peakLiveBytes: this.peaks.peakLiveBytes,
      peakReservedBytes: this.peaks.peakReservedBytes,
      // The recording's total is added once it is known.
      laterBytes: -this.#allocatedBytes,
    });
  }
}
