import type { Allocator } from "../allocator/allocator.ts";
import type { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import type { Reclaimer, Shortage } from "../allocator/reclaimers.ts";
import type { Streams } from "../device/stream.ts";

/** The program's own ways of making room. */
export interface Callbacks {
  readonly onPressure?: (bytes: number) => void;
  readonly onOutOfMemory?: (error: OutOfMemoryError) => boolean | void;
}

/** Calls those, as the last reclaimer and as a request fails. */
export class Handlers implements Reclaimer {
  /** How many requests have failed. */
  failures = 0;
  readonly #allocator: Allocator;
  readonly #streams: Streams;
  readonly #callbacks: Callbacks;
  /** A handler is not called for the requests that it makes itself. */
  readonly #running = new Set<keyof Callbacks>();

  constructor(allocator: Allocator, streams: Streams, callbacks: Callbacks) {
    this.#allocator = allocator;
    this.#streams = streams;
    this.#callbacks = callbacks;
  }

  get running(): boolean {
    return this.#running.size > 0;
  }

  reclaim({ request }: Shortage): boolean {
    const { onPressure } = this.#callbacks;
    const { evictable, memory, memory: { reserve } } = this.#allocator;
    if (onPressure === undefined || request.waits === "never" || request.waking) return false;
    // Whatever it freed would stay in segments, which a capture cannot give back.
    if (request.placement !== undefined && memory.resource.releaseBlocks && memory.context.capture) return false;
    const excess = this.#allocator.neededBytes(request) - (evictable?.evictableBytes ?? 0) - reserve.ceiling;
    return this.#makesRoom("onPressure", () => {
      // With no excess, it is holes that stand in the way.
      onPressure(excess > 0 ? excess : memory.addedBytes(request));
      return true;
    });
  }

  /** Throws the error, unless `onOutOfMemory` asks for another try and has made some room for one. */
  fail(error: OutOfMemoryError, mayRetry: boolean): void {
    const { onOutOfMemory } = this.#callbacks;
    if (onOutOfMemory && this.#makesRoom("onOutOfMemory", () => onOutOfMemory(error) === true && mayRetry)) return;
    this.failures++;
    throw error;
  }

  /** Runs a handler, whose `call` says whether another try is wanted. Without progress, that would never end. */
  #makesRoom(handler: keyof Callbacks, call: () => boolean): boolean {
    if (this.#running.has(handler)) return false;
    const { memory } = this.#allocator;
    const { gpuIsFull } = memory.reserve;
    const { capturing } = this.#streams;
    const before = this.#measuresOfRoom(gpuIsFull);
    this.#running.add(handler);
    // A handler's own work is no part of a capture that it interrupts.
    this.#streams.capturing = undefined;
    try {
      if (!call()) return false;
    } finally {
      this.#streams.capturing = capturing;
      this.#running.delete(handler);
    }
    memory.cache.owner.checkUsable();
    return this.#measuresOfRoom(gpuIsFull).some((now, i) => now > before[i]);
  }

  /** Each rises when there is more room. What other processes free is no progress while it is the limit that binds. */
  #measuresOfRoom(gpuIsFull: boolean): number[] {
    const { captures, evictable, memory: { cache, reserve, context } } = this.#allocator;
    const free = gpuIsFull ? context.freeBytes() : 0;
    return [-cache.usage.units, -captures.heldBytes, reserve.limit, free, evictable?.evictableBytes ?? 0];
  }
}
