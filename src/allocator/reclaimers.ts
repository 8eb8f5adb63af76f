// What a request that has found no room is tried against, and the reclaimers that lie outside its own pool.
import { C } from "../../ffi/constants.ts";
import { hasCode } from "../../ffi/errors.ts";
import type { Driver } from "../device/driver.ts";
import type { Fence } from "../device/timeline.ts";
import type { Block } from "../heap/block.ts";
import { POOL_STEP_BYTES, roundUp } from "../util/size.ts";
import type { PoolMemory } from "./memory.ts";
import type { Request } from "./request.ts";

/** A request that has found no room. */
export class Shortage {
  readonly request: Request;
  /** By how much the limit or the GPU falls short of it. It is 0 if the driver has refused although there was room. */
  readonly bytes: number;
  readonly #memory: PoolMemory;
  #eventualBytes: number | undefined;

  constructor(memory: PoolMemory, request: Request) {
    this.request = request;
    this.bytes = Math.max(0, memory.addedBytes(request) - memory.reserve.measureRoom());
    this.#memory = memory;
  }

  /** What its own pool could give once queued work has finished. */
  get eventualBytes(): number {
    return this.#eventualBytes ??= this.#memory.eventualBytes(this.request);
  }

  /** The most that it would gain if others gave the GPU `bytes` back. It is -Infinity if that is not what it lacks. */
  withGpuBytes(bytes: () => number): number {
    const { limit, ceiling, refusal } = this.#memory.reserve;
    if (ceiling >= limit || refusal?.what === "addresses") return -Infinity;
    return this.eventualBytes + Math.min(limit - ceiling, bytes());
  }
}

/** One way of making room. */
export interface Reclaimer {
  /**
   * The most that it could give, with the cheaper ones before it. It is passed over if that is less than the shortage,
   * so that nothing is given up, or waited for, in vain. Without this it is always tried.
   */
  reclaimable?(shortage: Shortage): number;
  /** The work that has to finish first. */
  fences?(shortage: Shortage): Fence[];
  /** Returns whether it has made some room, or else the very block for the request; or for a promise, what to await. */
  reclaim(shortage: Shortage): boolean | Block | Fence[];
}

/** For requests that are tried again and again, a slow search that finds nothing may take this share of the time. */
const SEARCH_SHARE = 0.01;

/** Returns a way to run such a search. A request that is about to throw always gets one. */
function nowAndThen(): (request: Request, search: () => boolean) => boolean {
  let next = 0;
  return ({ waits }, search) => {
    const began = performance.now();
    if (waits !== "host" && began < next) return false;
    if (search()) return true;
    next = began + (performance.now() - began) / SEARCH_SHARE;
    return false;
  };
}

function canCreatePage({ context, cache: { releases } }: PoolMemory, bytes: number): boolean {
  try {
    const page = context.call((driver) => driver.createPage(context.ordinal, bytes));
    releases.add([], () => context.call((driver) => driver.releasePage(page)));
  } catch (error) {
    if (hasCode(error, C.cudaErrorMemoryAllocation)) return false;
    throw error;
  }
  return releases.settle();
}

/**
 * The driver's free figure is only an estimate. One page that is `moreBytes` larger shows whether the GPU has that much.
 * Unlike a memory pool, the driver refuses that in milliseconds.
 */
export function findUnreportedMemory(memory: PoolMemory, moreBytes: number): boolean {
  const { context, reserve, totalBytes } = memory;
  if (moreBytes <= 0 || reserve.ceiling + moreBytes > reserve.limit) return false;
  if (!context.driver.refusesExcess(context.ordinal) || !context.supports("pages")) return false;
  const free = context.freeBytes();
  const wanted = roundUp(free + moreBytes, POOL_STEP_BYTES);
  if (wanted + reserve.bytes > totalBytes || !canCreatePage(memory, wanted)) return false;
  context.unreportedBytes += wanted - free;
  return true;
}

/** It comes before anything dearer is given up for the sake of the free figure. */
export function unreportedMemory(memory: PoolMemory): Reclaimer {
  const search = nowAndThen();
  return {
    reclaim({ request, bytes }): boolean {
      if (memory.reserve.refusal === undefined) return search(request, () => findUnreportedMemory(memory, bytes));
      memory.context.unreportedBytes = 0;
      return false;
    },
  };
}

/** This thread's pools of GPU memory that are open and awake. */
const pools = new WeakMap<Driver, Set<PoolMemory>>();

export function setAwake(memory: PoolMemory, awake: boolean): void {
  const { driver } = memory.context;
  if (!pools.has(driver)) pools.set(driver, new Set());
  if (awake) pools.get(driver)!.add(memory);
  else pools.get(driver)!.delete(memory);
}

/** The caches of this thread's other pools on the same GPU: first what is idle, and then what their work still uses. */
export function otherPools(memory: PoolMemory): Reclaimer[] {
  const { context, reserve } = memory;
  function others({ request }: Shortage): PoolMemory[] {
    const all = [...pools.get(context.driver) ?? []];
    const sameGpu = all.filter((other) => other !== memory && other.context.ordinal === context.ordinal);
    const mayBlock = request.waits !== "never" && sameGpu.concat(memory).every((each) => !each.context.capture);
    return sameGpu.filter((other) => mayBlock || !other.resource.releaseBlocks);
  }
  function reclaimable(shortage: Shortage): number {
    const spare = (other: PoolMemory) => other.eventualBytes() + other.resource.cachedBytes;
    return shortage.withGpuBytes(() => others(shortage).reduce((sum, other) => sum + spare(other), 0));
  }
  function reclaim(shortage: Shortage): boolean {
    return others(shortage).some((other) => {
      const held = () => other.reserve.bytes + other.resource.cachedBytes;
      const before = held();
      // The driver's own waste is not known. If it has refused although there was room, all that is idle goes.
      const wanted = reserve.refusal === undefined && shortage.bytes > 0 ? shortage.bytes : Infinity;
      other.trimFinished(Math.max(0, other.reserve.bytes - wanted));
      return held() < before;
    });
  }
  const fences = (shortage: Shortage) => others(shortage).flatMap((other) => other.fences());
  return [{ reclaimable, reclaim }, { reclaimable, fences, reclaim }];
}

/** An `onFree` that is waiting for its work may free memory, of this pool or of another library. */
export function deferredFrees({ context }: PoolMemory): Reclaimer {
  return {
    fences: () => context.capture === undefined ? context.deferredFrees?.fences() as Fence[] ?? [] : [],
    reclaim: ({ request }) => request.waits !== "never" && (context.deferredFrees?.collect() ?? false),
  };
}

/** What Workers that have ended have left on the GPU. Looking for them goes through all the process's descriptors. */
export function endedWorkers({ context, totalBytes }: PoolMemory): Reclaimer {
  const search = nowAndThen();
  return {
    reclaimable: (shortage) => shortage.withGpuBytes(() => totalBytes),
    reclaim: ({ request }) =>
      context.capture === undefined &&
      search(request, () => context.driver.reclaimFromWorkers({ wait: request.waits === "host" })),
  };
}
