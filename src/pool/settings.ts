import { type BackendName, DEVICE_BACKENDS } from "../backends/open.ts";
import { checkChoice, checkOptions } from "../check.ts";
import type { GpuDevice } from "../device/device.ts";
import { formatSize, parseSize } from "../size.ts";
import type { MemoryPoolOptions, PoolOptions } from "./api.ts";

/** A pool's options, checked and with the defaults filled in. */
export interface Settings {
  readonly backend: BackendName;
  readonly limit: number;
  readonly initialSize: number;
}

const COMMON = ["limit", "initialSize"];

export function deviceSettings(device: GpuDevice, options: MemoryPoolOptions): Settings {
  checkOptions("MemoryPool", options, ["backend", ...COMMON]);
  const { backend = "mempool" } = options;
  return settings(checkChoice("backend", backend, DEVICE_BACKENDS), options, device.memoryInfo().total);
}

export function pinnedSettings(options: PoolOptions): Settings {
  checkOptions("PinnedPool", options, COMMON);
  return settings("pinned", options);
}

function settings(backend: Settings["backend"], options: PoolOptions, whole?: number): Settings {
  const { limit: givenLimit = Infinity, initialSize: givenSize = 0 } = options;
  const limit = givenLimit === Infinity ? Infinity : parseSize("limit", givenLimit, whole);
  const initialSize = parseSize("initialSize", givenSize, whole);
  if (initialSize > limit) {
    throw new RangeError(`initialSize (${formatSize(initialSize)}) cannot be more than limit (${formatSize(limit)})`);
  }
  return { backend, limit, initialSize };
}

export function describeSettings({ backend, limit, initialSize }: Settings): string[] {
  return [
    `backend ${backend}`,
    limit === Infinity ? "no limit" : `limit ${formatSize(limit)}`,
    ...initialSize > 0 ? [`initialSize ${formatSize(initialSize)}`] : [],
  ];
}
