import type { Stream } from "../../device/api.ts";
import type { Device } from "../../pool/api.ts";
import type { DeviceBuffer } from "../../storage/api.ts";
import { OutOfMemoryError } from "../../allocator/out_of_memory.ts";
import type { MemoryPool } from "../../pool/pool.ts";
import { Action, type Recording } from "../analysis/recording.ts";

/** Where a pass ran out of memory. */
export interface Shortfall {
  /** Counts allocations and frees from 1. */
  readonly operation: number;
  /** As `Recording.position`. */
  readonly position: number;
  readonly requestedBytes: number;
  /** A `RangeError` is for a request that the device could hold, but no one buffer can. */
  readonly error: OutOfMemoryError | RangeError;
}

const FREE = -1;
/** A free that the recording has on another stream than the allocation. */
const FREE_ELSEWHERE = -2;

/** Runs a recording's allocations and frees through a pool's public API, with a stream for each of its streams. */
export class Replay implements Disposable {
  /** The recording's allocations and frees, and a free for each buffer that it leaves live. */
  readonly operations: number;
  readonly peakRequestedBytes: number;
  readonly #sizes: Float64Array;
  readonly #slots: Int32Array;
  readonly #streamIds: Uint16Array;
  readonly #positions: Int32Array;
  readonly #streams: Stream[];
  readonly #mostLive: number;
  #next = 0;

  /** The failed requests whose events are `retried` are made too, and freed at once. */
  constructor(device: Device, recording: Recording, retried: ReadonlySet<number> = new Set()) {
    const { action, bytes, slot, stream, position, slots: spareSlot } = recording;
    const most = recording.length + recording.slots + retried.size;
    this.#sizes = new Float64Array(most).fill(FREE);
    this.#slots = new Int32Array(most);
    this.#streamIds = new Uint16Array(most);
    this.#positions = new Int32Array(most);
    const streamOf = new Int32Array(recording.slots).fill(-1);
    let count = 0;
    let live = 0;
    let peak = 0;
    const add = (event: number, size: number, at: number): void => {
      this.#sizes[count] = size;
      this.#slots[count] = at;
      this.#streamIds[count] = stream[event];
      this.#positions[count++] = position[event];
    };
    for (let i = 0; i < recording.length; i++) {
      if (action[i] === Action.outOfMemory && retried.has(i)) {
        for (const size of [bytes[i], FREE]) add(i, size, spareSlot);
        peak = Math.max(peak, live + bytes[i]);
      }
      if (action[i] !== Action.allocate && action[i] !== Action.free) continue;
      const allocates = action[i] === Action.allocate;
      add(i, allocates ? bytes[i] : streamOf[slot[i]] === stream[i] ? FREE : FREE_ELSEWHERE, slot[i]);
      streamOf[slot[i]] = allocates ? stream[i] : -1;
      peak = Math.max(peak, live += allocates ? bytes[i] : -bytes[i]);
    }
    streamOf.forEach((id, leftOver) => id >= 0 && (this.#slots[count++] = leftOver));
    this.operations = count;
    this.peakRequestedBytes = peak;
    this.#mostLive = spareSlot + 1;
    this.#streams = recording.streams.map(() => device.createStream());
  }

  /** Runs every operation once. Whatever happens, no buffer stays live. `onProgress` hears how many have run. */
  pass(pool: MemoryPool, onProgress?: (operations: number) => void): Shortfall | undefined {
    // A new array each time: storing into an old one costs the garbage collector more than a cache hit costs the pool.
    const buffers = new Array<DeviceBuffer | undefined>(this.#mostLive).fill(undefined);
    try {
      // In pieces, so that V8 compiles the loop as a whole function rather than replacing it while it runs.
      for (this.#next = 0; this.#next < this.operations;) {
        this.#run(pool, buffers, Math.min(this.operations, this.#next + 256));
        onProgress?.(this.#next);
      }
    } catch (error) {
      for (const buffer of buffers) buffer?.[Symbol.dispose]();
      if (!(error instanceof OutOfMemoryError || error instanceof RangeError)) throw error;
      const at = this.#next;
      return { operation: at + 1, position: this.#positions[at], requestedBytes: this.#sizes[at], error };
    }
  }

  #run(pool: MemoryPool, buffers: (DeviceBuffer | undefined)[], end: number): void {
    const sizes = this.#sizes;
    const slots = this.#slots;
    const ids = this.#streamIds;
    const streams = this.#streams;
    for (let i = this.#next; i < end; this.#next = ++i) {
      const size = sizes[i];
      if (size >= 0) buffers[slots[i]] = pool.allocate(size, streams[ids[i]]);
      else {
        const buffer = buffers[slots[i]]!;
        if (size === FREE_ELSEWHERE) buffer.recordStream(streams[ids[i]]);
        buffer.free();
      }
    }
  }

  [Symbol.dispose](): void {
    for (const stream of this.#streams) stream.close();
  }
}
