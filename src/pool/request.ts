// Every allocation that is not a cache hit, from checking it to giving up on it.
import { checkInteger } from "../check.ts";
import { type Block, MAX_UNITS, totalBytes, UNIT } from "../heap/block.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { outOfMemory, type OutOfMemoryError } from "./out_of_memory.ts";
import { place } from "./placement.ts";
import { sizeClassOf } from "./shelf.ts";

export type ShortageHandler = (error: OutOfMemoryError) => boolean | void;

/**
 * Throws for a request that is misuse, or that no amount of freeing could serve. Repeat it after a user's callback,
 * which may have closed something.
 */
export function checkRequest(lane: Lane, bytes: number): void {
  const { core } = lane;
  core.checkOpen();
  lane.stream.checkOpen();
  checkInteger("The size in bytes", bytes);
  if (core.unitsFor(bytes) * UNIT > core.capacity) giveUp(lane, bytes, false);
  checkInteger("The size of one buffer", bytes, 0, (MAX_UNITS - core.unitsFor(1) + 1) * UNIT);
}

/** A live block for a checked request (null for an empty one), or undefined. Never blocks, but in `debug` mode. */
export function tryTake(lane: Lane, bytes: number): Block | null | undefined {
  const { heap, usage, graphs, guards, recorder, capacity } = lane.core;
  const size = sizeClassOf(bytes), units = lane.core.unitsFor(bytes);
  if (units === 0) {
    usage.add(0, 0);
    return null;
  }
  let block = lane.stream.graph === undefined ? null : heap.take(graphs.scratch(lane)[size], units);
  if (block === null && (usage.units + units) * UNIT <= capacity) block = place(lane, size, units);
  if (block === null && guards !== undefined) {
    guards.evict();
    guards.deliver();
    checkRequest(lane, bytes);
    block = place(lane, size, units);
  }
  if (block === null) return undefined;
  lane.hand(block, bytes, units);
  recorder.allocated(block, bytes, lane.stream);
  return block;
}

export function take(lane: Lane, bytes: number): Block | null {
  const { core } = lane;
  for (;;) {
    checkRequest(lane, bytes);
    let block = tryTake(lane, bytes);
    if (block !== undefined) return block;
    core.cache.drain();
    block = tryTake(lane, bytes);
    if (block !== undefined) return block;
    // The error should describe a pool that holds only what it must, and other programs may use the rest.
    if (core.context.capture === undefined) core.emptyCache(true);
    checkRequest(lane, bytes);
    block = tryTake(lane, bytes);
    if (block !== undefined) return block;
    giveUp(lane, bytes, true);
  }
}

/** Throws `OutOfMemoryError`, unless `onOutOfMemory` asks for another try and has made some room for one. */
export function giveUp(lane: Lane, bytes: number, mayRetry: boolean): void {
  const { core } = lane, error = describeShortage(core, bytes), { onOutOfMemory } = core;
  core.recorder.failed(error, lane.stream);
  if (onOutOfMemory === undefined || core.handlingShortage) throw error;
  core.handlingShortage = true;
  try {
    if (onOutOfMemory(error) !== true || !mayRetry) throw error;
  } finally {
    core.handlingShortage = false;
  }
  core.checkOpen();
  const now = describeShortage(core, bytes);
  const freed = now.liveBytes < error.liveBytes || now.pendingBytes < error.pendingBytes ||
    now.deviceFreeBytes > error.deviceFreeBytes;
  if (!freed) throw error;
}

export function describeShortage(core: PoolCore, bytes: number): OutOfMemoryError {
  const { device, reserve, backend, cache } = core, { free, total } = device.memoryInfo();
  return outOfMemory({
    requestedBytes: bytes,
    roundedBytes: core.unitsFor(bytes) * UNIT,
    liveBytes: core.usage.units * UNIT,
    pendingBytes: cache.pending.bytes + totalBytes(core.graphs.blocks()),
    reservedBytes: reserve.bytes,
    footprintBytes: Math.max(reserve.bytes, backend.reserve?.()?.reservedBytes ?? 0),
    largestFreeBlock: cache.largestFreeBytes(),
    deviceFreeBytes: free,
    deviceTotalBytes: total,
    limit: reserve.limit,
    settings: core.settings,
    pageBytes: backend.pager && backend.granularity,
    simulated: device.simulated,
    capturing: core.context.capture !== undefined && !backend.releasesInCapture,
  });
}
