// The calls that rest on virtual memory: their checks, and the parts that each is given.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { checkInteger, checkOptions, show } from "../util/check.ts";
import type { GraphMemory, Stream } from "../device/api.ts";
import { MAX_UNITS, UNIT } from "../heap/block.ts";
import { roundDown } from "../util/size.ts";
import { CaptureLayout } from "./allocator/capture_layout.ts";
import { allocateInArena } from "./allocator/dedicated.ts";
import { PoolGraphMemory } from "./allocator/graph_memory.ts";
import type { ResizeParts } from "./allocator/resize.ts";
import type { Assembly } from "./assembly.ts";
import { PoolBuffer } from "./buffer/buffer.ts";
import { Lifetime } from "./buffer/lifetime.ts";
import { ResizablePoolBuffer } from "./buffer/resizable.ts";
import { SharedLifetime, SharedPoolBuffer } from "./buffer/shared.ts";
import { poolRegionOf } from "./cache/shelf.ts";
import type { ArenaRegion } from "./growth/pages/arena.ts";
import type { DeviceBuffer, ResizableBuffer, ResizableOptions, SharedBuffer } from "./types.ts";

function checkOnGpu(parts: Assembly, method: string): void {
  parts.checkOpen();
  if (parts.settings.backend === "pinned") throw new TypeError(`${method} is for GPU memory, not for a PinnedPool`);
}

export function newResizable(parts: Assembly, bytes: number, options: ResizableOptions): ResizableBuffer {
  checkOnGpu(parts, "allocateResizable()");
  checkOptions("allocateResizable()", options, ["maxByteLength", "stream"]);
  const { usage, arenas, observers, allocator, shortage, waiters, guardBytes } = parts;
  const lane = parts.laneFor(options.stream);
  const maxByteLength = checkInteger("maxByteLength", options.maxByteLength, 0, MAX_UNITS * UNIT - 2 * guardBytes);
  if (checkInteger("The size in bytes", bytes) > maxByteLength) {
    throw new RangeError(`Cannot allocate ${bytes} bytes with a maxByteLength of ${maxByteLength}`);
  }
  if (parts.graphs.usesGraphMemory(lane)) {
    throw new TypeError("A resizable buffer cannot be in graph memory. Allocate it beforehand, outside the capture.");
  }
  const resizeParts: ResizeParts = {
    usage,
    arenas,
    observers,
    allocator,
    shortage,
    guardBytes,
    defaultLane: () => parts.laneFor(undefined),
    wakeWaiters: () => waiters.wake(),
  };
  const block = allocateInArena(resizeParts, lane, bytes, maxByteLength);
  const extras = { pool: parts.owner, parts: resizeParts, maxByteLength };
  return parts.deliver(new ResizablePoolBuffer(lane, block, bytes, extras), block);
}

export function newShared(parts: Assembly, bytes: number, stream: Stream | undefined): SharedBuffer {
  checkOnGpu(parts, "allocateShared()");
  const { context } = parts.device;
  const { ordinal } = context;
  const lane = parts.laneFor(stream);
  context.checkNotCapturing("allocate a shared buffer");
  context.driver.exchange.checkAvailable();
  if (!context.supports("sharing")) {
    throw new CudaError(C.cudaErrorNotSupported, `GPU ${ordinal} or its driver cannot pass memory to another process`);
  }
  parts.possibleRequest(lane, bytes);
  const create = (pageBytes: number) => context.call((driver) => driver.createPage(ordinal, pageBytes, true));
  const block = allocateInArena(parts, lane, bytes, bytes, { create });
  const buffer = new SharedPoolBuffer(lane, new SharedLifetime(parts.owner, lane, block, bytes, parts.shared));
  // Whoever opens it can read the whole page, and the driver may have given it another buffer's bytes.
  const { base, bytes: pageBytes } = (poolRegionOf(block) as ArenaRegion).arena;
  return parts.deliver(buffer, block, {
    prepare: () => context.call((driver) => driver.fill(base, 0, pageBytes, lane.stream.handle)),
  });
}

export function newGraphMemory(parts: Assembly): GraphMemory {
  checkOnGpu(parts, "graphMemory()");
  const { device, kind, arenas, graphs, shortage, waiters } = parts;
  // Room for all that could be mapped, and for a request on top of that which fails.
  const { granularity } = arenas.pager;
  const most = Math.min(MAX_UNITS * UNIT, 2 * (kind.totalBytes + granularity));
  const arena = arenas.open(roundDown(most, granularity), "graphs");
  if (arena === undefined) throw shortage.describe({ bytes: 0, units: 0, size: "large" });
  return new PoolGraphMemory(arena, {
    beginCapture(graph): void {
      parts.checkOpen();
      device.context.checkOwnsStream(graph.context, "The graph memory");
      graphs.beginInGraphMemory(graph, new CaptureLayout(arena));
    },
    shrunk(): void {
      waiters.wake();
      arenas.collect({ closing: true });
    },
  });
}

/** Checks the pool and the `discard` of `sleep()`, and returns those buffers' lifetimes. */
export function checkSleep(parts: Assembly, discard: Iterable<DeviceBuffer>): Lifetime[] {
  checkOnGpu(parts, "sleep()");
  const { backend } = parts.settings;
  if (backend !== "expandable") throw new TypeError(`sleep() needs backend: "expandable", not ${show(backend)}`);
  parts.device.context.checkNotCapturing("put a pool to sleep");
  const [shared] = parts.shared;
  if (shared !== undefined) {
    throw new TypeError(
      `Cannot sleep while ${shared.describe("a buffer")} from allocateShared() is live: others would keep its old ` +
        "pages. Free it, or allocate it from another pool.",
    );
  }
  if (typeof discard !== "object" || discard?.[Symbol.iterator] === undefined) {
    throw new TypeError(`discard must be a list of buffers, not ${show(discard)}`);
  }
  return Array.from(discard, (buffer) => {
    if (!(buffer instanceof PoolBuffer)) throw new TypeError(`discard takes buffers, not ${show(buffer)}`);
    const extent = PoolBuffer.extentOf(buffer);
    extent.checkLive();
    if (!(extent instanceof Lifetime)) throw new TypeError(`discard takes whole buffers, not a subarray (${extent})`);
    if (extent.lane.owner !== parts.kind) {
      throw new TypeError(`Cannot discard ${extent.describe()}: it is another pool's`);
    }
    return extent;
  });
}
