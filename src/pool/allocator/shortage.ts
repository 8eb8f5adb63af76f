import type { GpuDevice } from "../../device/device.ts";
import { bytesOf, UNIT } from "../../heap/block.ts";
import { largestBlocks } from "../../heap/free_list.ts";
import type { Cache } from "../cache/cache.ts";
import { MOST_COMPARED } from "../cache/shelf.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import type { Settings } from "../options.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import { diagnose, type Figures } from "./diagnosis.ts";
import type { Graphs } from "./graphs.ts";
import type { Prospects } from "./prospects.ts";
import type { Request } from "./request.ts";

/** The program's own ways of making room. */
export interface Handlers {
  readonly onPressure?: (bytes: number) => void;
  readonly onOutOfMemory?: (error: OutOfMemoryError) => boolean | void;
}

export interface ShortageParts {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly arenas: Arenas;
  readonly graphs: Graphs;
  readonly prospects: Prospects;
  readonly observers: Observers;
  readonly handlers: Handlers;
  checkOpen(): void;
}

/** Looking for ended Workers goes through all the process's descriptors, and may take this share of the time. */
const SEARCH_SHARE = 0.05;

/** The end of a request that nothing could serve: the program's handlers, the figures, and the error. */
export class Shortage {
  /** How many requests have failed. */
  failures = 0;
  readonly #parts: ShortageParts;
  /** A handler is not called for the requests that it makes itself. */
  readonly #running = new Set<keyof Handlers>();
  #nextSearch = 0;

  constructor(parts: ShortageParts) {
    this.#parts = parts;
  }

  /**
   * Takes back what ended Workers have left, or else asks `onPressure` to evict, unless neither could be enough. Returns
   * whether that has made some room.
   */
  relieve(request: Request, { mayBlock }: { mayBlock: boolean }): boolean {
    const { reserve, prospects, handlers: { onPressure } } = this.#parts;
    if (!prospects.possible(request)) return false;
    if (reserve.ceiling < reserve.limit && prospects.withinLimit(request) && this.#reclaimFromWorkers(mayBlock)) {
      return true;
    }
    if (onPressure === undefined) return false;
    return this.#makesRoom("onPressure", () => {
      onPressure(prospects.shortfall(request));
      return true;
    });
  }

  /** A request that may block is about to fail. The others are tried again and again, and search only now and then. */
  #reclaimFromWorkers(mayBlock: boolean): boolean {
    const { context } = this.#parts.device;
    const began = performance.now();
    if (context.capture !== undefined || (!mayBlock && began < this.#nextSearch)) return false;
    if (context.driver.reclaimFromWorkers({ wait: mayBlock })) return true;
    this.#nextSearch = began + (performance.now() - began) / SEARCH_SHARE;
    return false;
  }

  /** Throws `OutOfMemoryError`, unless `onOutOfMemory` asks for another try and has made some room for one. */
  giveUp(request: Request, mayRetry: boolean): void {
    const { observers, handlers: { onOutOfMemory } } = this.#parts;
    const error = this.describe(request);
    observers.failed(error, request.lane.stream);
    if (onOutOfMemory && this.#makesRoom("onOutOfMemory", () => onOutOfMemory(error) === true && mayRetry)) return;
    this.failures++;
    throw error;
  }

  /** Runs a handler, whose `call` says whether another try is wanted. Without progress, that would never end. */
  #makesRoom(handler: keyof Handlers, call: () => boolean): boolean {
    if (this.#running.has(handler)) return false;
    const { gpuIsFull } = this.#parts.reserve;
    const before = this.#measuresOfRoom(gpuIsFull);
    this.#running.add(handler);
    try {
      if (!call()) return false;
    } finally {
      this.#running.delete(handler);
    }
    this.#parts.checkOpen();
    return this.#measuresOfRoom(gpuIsFull).some((now, i) => now > before[i]);
  }

  /** Each rises when there is more room. What other processes free is no progress while it is the limit that binds. */
  #measuresOfRoom(gpuIsFull: boolean): number[] {
    const { device, usage, graphs, reserve } = this.#parts;
    return [-usage.units, -graphs.heldBytes, reserve.limit, gpuIsFull ? device.memoryInfo().free : 0];
  }

  describe(request: Omit<Request, "lane">): OutOfMemoryError {
    return diagnose(this.#figures(request));
  }

  /** For a sleeping pool, all of whose memory is the request. */
  describeWake(request: Omit<Request, "lane">): OutOfMemoryError {
    return diagnose({
      ...this.#figures(request),
      liveBytes: 0,
      pendingBytes: 0,
      slackBytes: 0,
      largestFreeBlock: 0,
      asleep: true,
    });
  }

  #figures(request: Omit<Request, "lane">): Figures {
    const { device, settings, usage, reserve, growth, arenas, graphs, prospects } = this.#parts;
    const { free, total } = device.memoryInfo();
    const { driver, pageBytes, releasesInCapture } = growth.facts();
    return {
      requestedBytes: request.bytes,
      roundedBytes: prospects.addedBytes(request),
      liveBytes: usage.units * UNIT,
      pendingBytes: graphs.heldBytes,
      reservedBytes: reserve.bytes,
      footprintBytes: Math.max(reserve.bytes, (driver?.reservedBytes ?? 0) + arenas.bytes),
      largestFreeBlock: request.placement === undefined ? this.#largestUsableBytes(request) : 0,
      deviceFreeBytes: free,
      deviceTotalBytes: total,
      limit: reserve.limit,
      refusal: reserve.refusal,
      settings,
      pageBytes,
      simulated: device.simulated,
      capturing: device.context.capture !== undefined && !releasesInCapture,
      slackBytes: arenas.slackBytes(),
      graphMemoryBytes: arenas.graphBytes,
      inArena: request.placement !== undefined,
      asleep: false,
    };
  }

  /** Holes in slabs are of no use to a large request, and nor is the part of a block that its guards would take. */
  #largestUsableBytes({ size, bytes, units }: Omit<Request, "lane">): number {
    const guardBytes = (units - Math.ceil(bytes / UNIT)) * UNIT;
    return this.#parts.cache.shelves()
      .flatMap((shelf) => size === "small" ? shelf.blocks(MOST_COMPARED) : largestBlocks(shelf.large, MOST_COMPARED))
      .reduce((most: number, block) => Math.max(most, bytesOf(block) - guardBytes), 0);
  }
}
