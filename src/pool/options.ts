import { type BackendName, defaultBackend, DEVICE_BACKENDS } from "../resources/backends.ts";
import { checkBoolean, checkChoice, checkFunction, checkInteger, checkOptions, show } from "../util/check.ts";
import type { GpuDevice } from "../device/device.ts";
import { formatCount } from "../util/table.ts";
import { formatSize, parseSize } from "../util/size.ts";
import { type Conf, ConfError, confFromEnvironment, MOST_EVENTS } from "./conf.ts";
import type { DebugReport } from "../observe/findings.ts";

/** A pool's options as a caller gave them. Their public types name the pool's class, and stand beside it. */
interface GivenOptions extends Pick<Conf, "backend" | "history"> {
  limit?: unknown;
  initialSize?: unknown;
  spillLimit?: unknown;
  log?: string | URL;
  debug?: boolean | Settings["debug"];
  onPressure?: unknown;
  onOutOfMemory?: unknown;
}

/** A pool's options, checked and with the defaults filled in. */
export interface Settings {
  readonly backend: BackendName;
  /** Whether no backend was named, and the GPU lacks the usual one. */
  readonly fellBack?: boolean;
  limit: number;
  readonly initialSize: number;
  readonly spillLimit?: number;
  readonly history?: { readonly maxEvents: number; readonly stacks: boolean };
  readonly log?: string | URL;
  readonly debug?: { readonly onReport?: (report: DebugReport) => void };
  /** The options that GPUPOOL_CONF supplied. */
  fromEnvironment?: readonly string[];
}

const COMMON = ["limit", "initialSize", "history", "log", "onOutOfMemory", "onPressure"];
const DEFAULT_EVENTS = 100_000;

export function deviceSettings(device: GpuDevice, given: GivenOptions): Settings {
  checkOptions("MemoryPool", given, ["backend", "debug", "spillLimit", ...COMMON]);
  const defaults = Object.entries(confFromEnvironment()).filter(([key]) =>
    given[key as keyof typeof given] === undefined
  );
  const options: GivenOptions = { ...given, ...Object.fromEntries(defaults) };
  const { backend = defaultBackend(device.context) } = options;
  const debug = switchOrOptions("debug", options.debug, ["onReport"]);
  checkFunction("debug.onReport", debug?.onReport);
  const common = settings(checkChoice("backend", backend, DEVICE_BACKENDS), options, device.memoryInfo().total);
  const fellBack = options.backend === undefined && backend !== "mempool";
  const spillLimit = given.spillLimit === undefined
    ? undefined
    : parseLimit("spillLimit", given.spillLimit, device.context.driver.hostMemoryBytes());
  return checkFits({ ...common, debug, spillLimit, fellBack, fromEnvironment: defaults.map(([key]) => key) });
}

export function pinnedSettings(options: GivenOptions): Settings {
  checkOptions("PinnedPool", options, COMMON);
  return checkFits(settings("pinned", options));
}

function checkFits(settings: Settings): Settings {
  if (settings.initialSize <= settings.limit) return settings;
  const keys = ["initialSize", "limit"] as const;
  const inherited = (key: string) => settings.fromEnvironment?.includes(key);
  const [size, limit] = keys.map((key) =>
    `${key} (${formatSize(settings[key])}${inherited(key) ? " from GPUPOOL_CONF" : ""})`
  );
  throw new (keys.some(inherited) ? ConfError : RangeError)(`${size} cannot be more than ${limit}`);
}

function switchOrOptions<T extends object>(
  name: string,
  value: boolean | T | undefined,
  keys: string[],
): Partial<T> | undefined {
  if (value === undefined || typeof value === "boolean") return value ? {} : undefined;
  if (typeof value !== "object") {
    throw new TypeError(`${name} must be true, false or { ${keys.join(", ")} }, not ${show(value)}`);
  }
  checkOptions(name, value, keys);
  return value;
}

function historySettings(value: GivenOptions["history"]): Settings["history"] {
  const options = switchOrOptions("history", value, ["maxEvents", "stacks"]);
  if (options === undefined) return undefined;
  const { maxEvents = DEFAULT_EVENTS, stacks = false } = options;
  checkBoolean("history.stacks", stacks);
  return { maxEvents: checkInteger("history.maxEvents", maxEvents, 1, MOST_EVENTS), stacks };
}

/** `whole` is what a percentage is a share of. Host memory has none. */
export function parseLimit(what: string, value: unknown, whole = Infinity): number {
  return value === Infinity ? Infinity : parseSize(what, value, whole === Infinity ? undefined : whole);
}

function settings(backend: BackendName, options: GivenOptions, whole?: number): Settings {
  const { limit: givenLimit = Infinity, initialSize: givenSize = 0, log, onPressure, onOutOfMemory } = options;
  const limit = parseLimit("limit", givenLimit, whole);
  const initialSize = parseSize("initialSize", givenSize, whole);
  if (log !== undefined && !(log instanceof URL) && (typeof log !== "string" || log === "")) {
    throw new TypeError(`log must be a file's path or URL, not ${show(log)}`);
  }
  checkFunction("onPressure", onPressure);
  checkFunction("onOutOfMemory", onOutOfMemory);
  return { backend, limit, initialSize, history: historySettings(options.history), log };
}

export function describeSettings(
  { backend, fellBack, limit, initialSize, spillLimit, history, log, debug, fromEnvironment }: Settings,
): string[] {
  return Object.entries({
    backend: `backend ${backend}${fellBack ? " since the GPU has no CUDA memory pools" : ""}`,
    limit: limit === Infinity ? "no limit" : `limit ${formatSize(limit)}`,
    initialSize: initialSize > 0 && `initialSize ${formatSize(initialSize)}`,
    spillLimit: spillLimit !== undefined && spillLimit < Infinity && `spillLimit ${formatSize(spillLimit)}`,
    history: history && `history of ${formatCount(history.maxEvents)} events${history.stacks ? " with stacks" : ""}`,
    log: log && `log ${log}`,
    debug: debug && "debug",
  }).flatMap(([key, text]) => !text ? [] : fromEnvironment?.includes(key) ? `${text} from GPUPOOL_CONF` : text);
}

/** What an out-of-memory error should add about the settings. `limit` is the one in force. */
export function notesOn({ limit: given, fromEnvironment = [] }: Settings, limit: number, pageBytes?: number): string[] {
  const inherited = fromEnvironment.filter((key) => key !== "history");
  return [
    ...given === limit
      ? []
      : [`The limit of ${given} bytes is rounded down to whole pages of ${formatSize(pageBytes!)}.`],
    ...inherited.length === 0 ? [] : [`GPUPOOL_CONF set this pool's ${inherited.join(" and ")}.`],
  ];
}
