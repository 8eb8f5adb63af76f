import type { GpuDevice } from "../../device/device.ts";
import { bytesOf, UNIT } from "../../heap/block.ts";
import { largestBlocks } from "../../heap/free_list.ts";
import type { Cache } from "../cache/cache.ts";
import type { Usage } from "../cache/usage.ts";
import type { Growth } from "../growth/growth.ts";
import type { Reserve } from "../growth/reserve.ts";
import type { Observers } from "../observe/observers.ts";
import type { Settings } from "../options.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import { diagnose } from "./diagnosis.ts";
import type { GraphMemory } from "./graph_memory.ts";
import type { Request } from "./request.ts";

export type ShortageHandler = (error: OutOfMemoryError) => boolean | void;

export interface ShortageParts {
  readonly device: GpuDevice;
  readonly settings: Settings;
  readonly usage: Usage;
  readonly cache: Cache;
  readonly reserve: Reserve;
  readonly growth: Growth;
  readonly graphs: GraphMemory;
  readonly observers: Observers;
  readonly onOutOfMemory: ShortageHandler | undefined;
  checkOpen(): void;
}

/** The sizes in one bin differ by 3% at most, and this many of the top one stand for all. */
const MOST_COMPARED = 64;

/** The end of a request that nothing could serve: its figures, the program's handler, and the error. */
export class Shortage {
  readonly #parts: ShortageParts;
  /** Whether `onOutOfMemory` is running, and so must not be called again. */
  #handling = false;

  constructor(parts: ShortageParts) {
    this.#parts = parts;
  }

  /** Throws `OutOfMemoryError`, unless `onOutOfMemory` asks for another try and has made some room for one. */
  giveUp(request: Request, mayRetry: boolean): void {
    const { observers, onOutOfMemory } = this.#parts, error = this.describe(request);
    observers.failed(error, request.lane.stream);
    if (onOutOfMemory === undefined || this.#handling) throw error;
    this.#handling = true;
    try {
      if (onOutOfMemory(error) !== true || !mayRetry) throw error;
    } finally {
      this.#handling = false;
    }
    this.#parts.checkOpen();
    const now = this.describe(request);
    const freed = now.liveBytes < error.liveBytes || now.pendingBytes < error.pendingBytes ||
      now.deviceFreeBytes > error.deviceFreeBytes;
    if (!freed) throw error;
  }

  describe(request: Omit<Request, "lane">): OutOfMemoryError {
    const { device, settings, usage, reserve, growth, graphs } = this.#parts;
    const { free, total } = device.memoryInfo(), { driver, pageBytes, releasesInCapture } = growth.facts();
    return diagnose({
      requestedBytes: request.bytes,
      roundedBytes: request.units * UNIT,
      liveBytes: usage.units * UNIT,
      pendingBytes: graphs.heldBytes,
      reservedBytes: reserve.bytes,
      footprintBytes: Math.max(reserve.bytes, driver?.reservedBytes ?? 0),
      largestFreeBlock: this.#largestUsableBytes(request),
      deviceFreeBytes: free,
      deviceTotalBytes: total,
      limit: reserve.limit,
      refusal: reserve.refusal,
      settings,
      pageBytes,
      simulated: device.simulated,
      capturing: device.context.capture !== undefined && !releasesInCapture,
    });
  }

  /** Holes in slabs are of no use to a large request, and nor is the part of a block that its guards would take. */
  #largestUsableBytes({ size, bytes, units }: Omit<Request, "lane">): number {
    const guardBytes = (units - Math.ceil(bytes / UNIT)) * UNIT;
    return this.#parts.cache.shelves()
      .flatMap((shelf) => size === "small" ? shelf.blocks(MOST_COMPARED) : largestBlocks(shelf.large, MOST_COMPARED))
      .reduce((most: number, block) => Math.max(most, bytesOf(block) - guardBytes), 0);
  }
}
