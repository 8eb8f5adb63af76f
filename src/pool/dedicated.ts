// A resizable or a shared buffer has a virtual range of its own.
import type { Placement } from "../allocator/request.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import { NONE, UNIT, unitsFor } from "../heap/block.ts";
import type { StorageOptions } from "../storage/storage.ts";
import type { PageSource } from "../vm/mapping.ts";
import type { VirtualRange } from "../vm/virtual_range.ts";
import { DedicatedStorage, type PoolRequest } from "./buffers.ts";
import type { PoolCore } from "./core.ts";

/** The pages for the first `bytes` of a range. `check` throws if a handler has made them pointless. */
export function pagesFor(range: VirtualRange, bytes: number, check?: () => void): Placement {
  const end = range.base + bytes;
  return {
    wholeUnits: unitsFor(bytes),
    missingBytes: () => range.missingBytes(range.base, end),
    take(): typeof NONE | undefined {
      check?.();
      return range.commit(range.base, end) ? NONE : undefined;
    },
  };
}

interface DedicatedOptions extends Pick<StorageOptions, "shared"> {
  readonly mostBytes: number;
  readonly source?: PageSource;
}

/** A storage that is counted as live, in a new range. The caller has yet to announce it. */
export function allocateDedicated(core: PoolCore, given: PoolRequest, options: DedicatedOptions): DedicatedStorage {
  const { memory, guardBytes } = core;
  const { bytes, cache } = given;
  const { mostBytes, source, shared } = options;
  const units = unitsFor(bytes + 2 * guardBytes);
  if (!core.allocator.possible(given)) core.giveUp(given);
  const dedicated = memory.openDedicated(mostBytes + 2 * guardBytes, 0, source);
  if (dedicated === undefined) throw core.explain(given);
  const { range } = dedicated;
  // Even an empty shared buffer needs a page to pass on.
  const placement = pagesFor(range, Math.max(units * UNIT, source === undefined ? 0 : 1));
  const request: PoolRequest = { ...given, units, size: "large", placement };
  try {
    core.obtain(request);
  } catch (error) {
    if (!core.closed) memory.closeDedicated(dedicated, core.withSleep([]));
    core.collectPages();
    throw error;
  }
  core.allocator.count(request, NONE);
  dedicated.usedBytes = units * UNIT;
  const address = range.base + guardBytes;
  const storage = new DedicatedStorage(cache as StreamCache, NONE, {
    owner: core,
    stream: cache.stream,
    address,
    bytes,
    shared,
  });
  storage.dedicated = dedicated;
  // Its pages are unmapped by the host, which has to wait for all that its stream has queued.
  storage.exposed = true;
  return storage;
}
