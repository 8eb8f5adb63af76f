import { NONE } from "../heap/block.ts";
import { formatSize } from "../util/size.ts";
import type { PoolCore } from "./core.ts";

/** The reserve that would be left if all the work finished, and all that is free went back. */
function leastReserve({ memory, debug }: PoolCore): number {
  const withheld = [...debug?.quarantine ?? []];
  const blocks = withheld.flatMap(([, { block }]) => block === NONE ? [] : block);
  const starts = new Set(withheld.map(([{ address }]) => address));
  const ranges = [...memory.dedicated].flatMap(({ range }) => starts.has(range.base) ? range.committedBytes : []);
  const pages = ranges.reduce((sum, bytes) => sum + bytes, memory.pager?.retiringBytes ?? 0);
  return memory.reserve.bytes - pages - memory.releasableBytes([...memory.cache.pending.keys(), ...blocks]);
}

/** Brings the reserve down to a new limit. If it cannot, it throws before it has released anything. */
function trimToLimit(core: PoolCore, limit: number): void {
  const { reserve, pager } = core.memory;
  pager?.releases.settle();
  const withoutSpilling = leastReserve(core);
  const least = withoutSpilling - (core.spilling?.evictableBytes ?? 0);
  if (least <= limit && withoutSpilling > limit) core.spilling!.evict(withoutSpilling - limit);
  if (least <= limit) core.trim(limit);
  if (reserve.bytes <= limit) return;
  const floor = least > limit ? least : reserve.bytes;
  throw new RangeError(
    `Cannot lower the limit to ${formatSize(limit)} (${limit} bytes): live buffers and graphs keep ` +
      `${formatSize(floor)} (${floor} bytes) reserved`,
  );
}

export function setLimit(core: PoolCore, given: number): void {
  const { memory, settings } = core;
  const limit = memory.roundLimit(given);
  core.checkOpen();
  if (limit < memory.reserve.bytes) {
    memory.context.checkNotCapturing("lower the limit under the reserve");
    trimToLimit(core, limit);
  }
  memory.setLimit(limit);
  settings.limit = given;
  settings.fromEnvironment = settings.fromEnvironment?.filter((key) => key !== "limit");
  core.waiters.review();
  core.debug?.findings.deliver();
}
