import type { Device } from "../device/api.ts";
import type { PoolStats } from "../insight/stats.ts";
import type { MemoryPoolOptions } from "../pool/api.ts";
import { MemoryPool } from "../pool/pool.ts";
import { median } from "../timing.ts";
import type { Replay, Shortfall } from "./replay.ts";

const WARM_PASSES = 21;
/** The search for the least limit stops within this share of it. */
const FIT_TOLERANCE = 0.001;

export interface Measurement {
  /** After the first pass. */
  readonly cold: PoolStats;
  readonly firstPassMs: number;
  /** Over the further passes, if the first completed. */
  readonly warm?: { readonly nsPerOp: number; readonly backendCallsPerPass: number; readonly stats: PoolStats };
  /** `pass` counts from 1. */
  readonly shortfall?: Shortfall & { readonly pass: number };
}

/** Times a first pass on a new pool, then the median of 21 more. */
export function measure(device: Device, pool: MemoryPool, replay: Replay): Measurement {
  const times: number[] = [];
  let cold: PoolStats | undefined;
  for (let pass = 1; pass <= 1 + WARM_PASSES; pass++) {
    const start = performance.now(), shortfall = replay.pass(pool);
    times.push(performance.now() - start);
    device.synchronize();
    cold ??= pool.stats();
    if (shortfall !== undefined) return { cold, firstPassMs: times[0], shortfall: { ...shortfall, pass } };
  }
  const stats = pool.stats(), nsPerOp = median(times.slice(1)) * 1e6 / replay.operations;
  const backendCallsPerPass = (stats.backendCalls - cold!.backendCalls) / WARM_PASSES;
  return { cold: cold!, firstPassMs: times[0], warm: { nsPerOp, backendCallsPerPass, stats } };
}

/** The least room from `peak` up to `most` for which `fits`, or undefined. It takes more room never to hurt. */
export function leastRoom(peak: number, most: number, fits: (room: number) => boolean): number | undefined {
  let low = peak, high = Math.min(most, Math.ceil(peak * 1.01));
  while (!fits(high)) {
    if (high >= most) return undefined;
    [low, high] = [high, Math.min(most, high + 2 * (high - peak) + 256)];
  }
  while (high - low > Math.max(1, FIT_TOLERANCE * high)) {
    const middle = Math.ceil((low + high) / 2);
    if (fits(middle)) high = middle;
    else low = middle;
  }
  return high;
}

/** The least `limit` under which a pass on a new pool completes. */
export function leastLimit(device: Device, options: MemoryPoolOptions, replay: Replay): number | undefined {
  return leastRoom(replay.peakRequestedBytes, device.memoryInfo().free, (limit) => {
    using pool = new MemoryPool(device, { ...options, limit });
    return replay.pass(pool) === undefined;
  });
}
