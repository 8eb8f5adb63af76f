import { MiB, roundUp } from "../size.ts";
import { Action, type Recording } from "./recording.ts";
import { Spans } from "./spans.ts";

const STEP = 2 * MiB;
/** Past this many separate ranges, an estimate would take time out of proportion, and stops growing. */
const MOST_ESTIMATED_SPANS = 20_000;

/** A recording's state, event by event. */
export class Playback {
  /** A log has no segments, so the address ranges that it has touched stand in for them. */
  readonly estimated: boolean;
  readonly spans = new Spans();
  liveBytes = 0;
  /** How many events have been applied. */
  done = 0;
  readonly #recording: Recording;
  /** By slot, the event that allocated the live buffer there, or -1. */
  readonly #live: Int32Array;

  constructor(recording: Recording) {
    this.#recording = recording;
    this.#live = new Int32Array(recording.slots).fill(-1);
    this.estimated = !recording.action.some((action) => action === Action.reserve || action === Action.map);
  }

  /** Applies the next event. Returns the range, as [start, bytes], if that added one to an estimate. */
  step(): [number, number] | undefined {
    const r = this.#recording, i = this.done++, action = r.action[i], address = r.address[i], bytes = r.bytes[i];
    if (action === Action.reserve || action === Action.map) this.spans.add(address, bytes, action === Action.map);
    else if (action === Action.release) this.spans.remove(address, bytes);
    else if (action !== Action.outOfMemory) {
      this.#live[r.slot[i]] = action === Action.allocate ? i : -1;
      this.liveBytes += action === Action.allocate ? bytes : -bytes;
    }
    if (!this.estimated || action !== Action.allocate || this.spans.list.length > MOST_ESTIMATED_SPANS) return;
    const span = this.spans.list[this.spans.find(address)];
    if (span !== undefined && span[0] <= address && address + bytes <= span[1]) return;
    const start = Math.floor(address / STEP) * STEP, length = roundUp(address + bytes, STEP) - start;
    this.spans.add(start, length, true);
    return [start, length];
  }

  runTo(done: number): this {
    while (this.done < done) this.step();
    return this;
  }

  /** The events that allocated the live buffers. */
  liveEvents(): Int32Array {
    return this.#live.filter((event) => event >= 0);
  }

  largestHole(): number {
    const { address, bytes } = this.#recording, live = this.liveEvents().sort((a, b) => address[a] - address[b]);
    let largest = 0, next = 0;
    for (let [at, end] of this.spans.list) {
      for (; next < live.length && address[live[next]] < end; next++) {
        largest = Math.max(largest, address[live[next]] - at);
        at = Math.max(at, address[live[next]] + bytes[live[next]]);
      }
      largest = Math.max(largest, end - at);
    }
    return largest;
  }
}
