import type { Device } from "../../pool/api.ts";
import type { PoolStats } from "../../observe/stats_format.ts";
import { MemoryPool, type MemoryPoolOptions } from "../../pool/pool.ts";
import { KiB, MiB, roundUp } from "../../util/size.ts";
import { median } from "../../util/timing.ts";
import type { Replay, Shortfall } from "./replay.ts";

/** Warm passes go on for this many operations or milliseconds, since V8 takes a while to compile the pool. */
const WARM = { leastPasses: 7, mostPasses: 1000, operations: 2_000_000, milliseconds: 2000 };
/** A limit is tried with this many passes over one pool. The first alone would hide fragmentation. */
const FIT_PASSES = 6;
/** The search for the least limit stops within this share of it. */
const FIT_TOLERANCE = 0.001;

export interface Measurement {
  /** After the first pass. */
  readonly cold: PoolStats;
  readonly firstPassMs: number;
  /** Medians and means over the further passes, if the first completed. */
  readonly warm?: {
    readonly nsPerOp: number;
    readonly backendCallsPerPass: number;
    readonly stats: PoolStats;
  };
  /** `pass` counts from 1. */
  readonly shortfall?: Shortfall & { readonly pass: number };
}

function isWarm(times: number[], operations: number, milliseconds: number): boolean {
  const enough = times.length * operations >= WARM.operations || times.reduce((a, b) => a + b, 0) >= milliseconds;
  return times.length >= (enough ? WARM.leastPasses : WARM.mostPasses);
}

/** Times a first pass on a new pool, then more until the pool is warm. */
export function measure(
  device: Device,
  pool: MemoryPool,
  replay: Replay,
  milliseconds = WARM.milliseconds,
): Measurement {
  const times: number[] = [];
  let cold: PoolStats | undefined;
  for (let pass = 1; !isWarm(times.slice(1), replay.operations, milliseconds); pass++) {
    const start = performance.now();
    const shortfall = replay.pass(pool);
    times.push(performance.now() - start);
    device.synchronize();
    cold ??= pool.stats();
    if (shortfall !== undefined) return { cold, firstPassMs: times[0], shortfall: { ...shortfall, pass } };
  }
  const stats = pool.stats();
  const nsPerOp = median(times.slice(1)) * 1e6 / replay.operations;
  const backendCallsPerPass = (stats.backendCalls - cold!.backendCalls) / (times.length - 1);
  return { cold: cold!, firstPassMs: times[0], warm: { nsPerOp, backendCallsPerPass, stats } };
}

/** The least room from `peak` up to `most` for which `fits`, or undefined. Assumes that more room fits too. */
export function leastRoom(
  peak: number,
  most: number,
  fits: (room: number) => boolean,
  tolerance = FIT_TOLERANCE,
): number | undefined {
  if (peak > most) return undefined;
  let low = peak;
  let high = Math.min(most, Math.ceil(peak * 1.01));
  while (!fits(high)) {
    if (high >= most) return undefined;
    [low, high] = [high, Math.min(most, high + 2 * (high - peak) + 256)];
  }
  while (high - low > Math.max(1, tolerance * high)) {
    const middle = Math.ceil((low + high) / 2);
    if (fits(middle)) high = middle;
    else low = middle;
  }
  return high;
}

export function completes(pool: MemoryPool, replay: Replay, passes = FIT_PASSES): boolean {
  while (passes-- > 0) if (replay.pass(pool) !== undefined) return false;
  return true;
}

/** The largest unit that is within the search's tolerance. A limit is a whole number of it, so it prints exactly. */
export function limitUnit(bytes: number): number {
  return [MiB, KiB].find((unit) => unit <= FIT_TOLERANCE * bytes) ?? 1;
}

/** The least `limit` under which `measure` completes on a new pool. */
export function leastLimit(device: Device, options: MemoryPoolOptions, replay: Replay): number | undefined {
  const { free } = device.memoryInfo();
  const whole = (bytes: number) => roundUp(bytes, limitUnit(bytes));
  const under = (limit: number, succeeds: (pool: MemoryPool) => boolean): boolean => {
    using pool = new MemoryPool(device, { ...options, limit, initialSize: 0 });
    return succeeds(pool);
  };
  const found = leastRoom(
    replay.peakRequestedBytes,
    free,
    (room) => under(whole(room), (pool) => completes(pool, replay)),
  );
  if (found === undefined) return undefined;
  // A late pass may need a little more, so the limit is confirmed over more passes than a replay will run.
  const lasts = (pool: MemoryPool) => measure(device, pool, replay, 3 * WARM.milliseconds).shortfall === undefined;
  let limit = whole(found);
  for (let step = FIT_TOLERANCE * limit; limit <= whole(free); step *= 2) {
    if (under(limit, lasts)) return limit;
    limit = whole(limit + step + 1);
  }
  return undefined;
}
