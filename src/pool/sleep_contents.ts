// Which of a pool's bytes have to survive its sleep.
import type { Dedicated } from "../allocator/memory.ts";
import { type Block, bytesOf, totalBytes } from "../heap/block.ts";
import { addressOf } from "../heap/region.ts";
import { FreeLists, poolRegionOf } from "../resources/free_lists.ts";
import type { DeviceBuffer } from "../storage/api.ts";
import type { BlockStorage } from "../storage/block_storage.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import { show } from "../util/check.ts";
import type { Span } from "../vm/reserve.ts";
import type { PoolCore } from "./core.ts";
import { PiecewiseStorage } from "./piecewise.ts";
import { Tokens } from "./shared.ts";

/** Checks that a pool can sleep, and returns the storages of the buffers to `discard`. */
export function checkSleep(core: PoolCore, discard: Iterable<DeviceBuffer>): BlockStorage[] {
  const { backend } = core.settings;
  core.checkOpen();
  if (backend !== "expandable") throw new TypeError(`sleep() needs backend: "expandable", not ${show(backend)}`);
  core.device.context.checkNotCapturing("put a pool to sleep");
  if (core.borrowed) {
    throw new TypeError("Cannot sleep while another library has a tensor over one of the pool's buffers");
  }
  if (core.transfers > 0) throw new TypeError("Cannot sleep while a file is being loaded or saved; await that first");
  const shared = core.parts.values().find((part) => part instanceof Tokens);
  if (shared !== undefined) {
    throw new TypeError(
      `Cannot sleep while ${shared.storage.describe("a buffer")} from allocateShared() is live: others would keep ` +
        "its old pages. Free it, or allocate it from another pool.",
    );
  }
  if (typeof discard !== "object" || discard?.[Symbol.iterator] === undefined) {
    throw new TypeError(`discard must be a list of buffers, not ${show(discard)}`);
  }
  return Array.from(discard, (buffer) => {
    if (!(buffer instanceof PoolBuffer)) throw new TypeError(`discard takes buffers, not ${show(buffer)}`);
    const view = PoolBuffer.viewOf(buffer);
    view.checkLive();
    if (!view.whole) throw new TypeError(`discard takes whole buffers, not a subarray (${view})`);
    if (view.storage.owner !== core) throw new TypeError(`Cannot discard ${view.describe()}: it is another pool's`);
    return view.storage as BlockStorage;
  });
}

function spanOf(block: Block): Span {
  return { address: addressOf(block), bytes: bytesOf(block) };
}

/** An aliased allocation's bytes are those of the blocks whose pages it has. */
function homeOf(block: Block): readonly Block[] {
  const { parents } = poolRegionOf(block);
  return parents.length > 0 ? parents : [block];
}

/** All that is neither free, discarded nor a graph's scratch, at its pages' home. A slab is kept whole or not at all. */
export function keptSpans(
  { memory, allocator, recorder, guardBytes }: PoolCore,
  discarded: readonly BlockStorage[],
): Span[] {
  const unwanted = new Set(
    discarded.filter(({ freed }) => !freed).flatMap((storage) =>
      storage instanceof PiecewiseStorage ? [...storage.pieces.keys()] : storage.address - guardBytes
    ),
  );
  function isKept(block: Block): boolean {
    const slab = poolRegionOf(block).children.get(block);
    if (slab !== undefined) return slab.blocks().some(isKept);
    return !FreeLists.holding(block) && !unwanted.has(addressOf(block)) && !allocator.captures.scratch.has(block);
  }
  function keptIn({ graphsId, range, usedBytes, piecewise }: Dedicated): Span[] {
    if (!piecewise) return graphsId === 0 && usedBytes > 0 ? [{ address: range.base, bytes: usedBytes }] : [];
    return range.allSlots().flatMap(({ address }) => recorder.records.get(address) ?? []);
  }
  return [
    ...memory.resource.layout().flat().filter(isKept).flatMap(homeOf).map(spanOf),
    ...[...memory.dedicated].flatMap(keptIn).filter(({ address }) => !unwanted.has(address)),
  ];
}

/** The reserve, as a snapshot's segments show it. */
export function reservedSpans({ memory }: PoolCore): Span[] {
  return [
    ...memory.resource.layout().map((stretch) => ({ address: addressOf(stretch[0]), bytes: totalBytes(stretch) })),
    ...[...memory.dedicated].flatMap(({ range }) => range.committedSpans()),
  ];
}
