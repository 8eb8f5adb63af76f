import { checkInteger, checkOptions } from "../util/check.ts";
import type { Kernel, KernelParameter, LaunchOptions } from "./api.ts";
import { Arguments } from "./arguments.ts";
import type { DriverKernel } from "./driver.ts";
import { bringInOperands } from "./residency.ts";
import type { GpuStream, Streams } from "./stream.ts";

/** What a kernel needs of the module that holds its code. */
export interface KernelModule {
  readonly streams: Streams;
  /** Checks that the module is open, and keeps it loaded for a graph that the stream is capturing. */
  useOn(stream: GpuStream): void;
}

const LAUNCH_OPTIONS = ["grid", "block", "sharedMemory", "stream"];
const MAX_THREADS = 1024;
const shape = new Int32Array(7);
/** Their places in `shape`, and their limits. */
const GRID = { at: 0, least: 0, mostX: 2 ** 31 - 1, mostYZ: 65535 };
const BLOCK = { at: 3, least: 1, mostX: MAX_THREADS, mostYZ: MAX_THREADS };

/** `checkOptions` sees every kind of object, and is too slow for a launch that has nothing wrong with it. */
function plainOptions(options: LaunchOptions): boolean {
  for (const key in options) {
    if (key !== "grid" && key !== "block" && key !== "stream" && key !== "sharedMemory") return false;
  }
  return options?.grid !== undefined;
}

function isCount(value: unknown): value is number {
  return typeof value === "number" && (value | 0) === value && value > 0;
}

/** Most launches have one dimension and no shared memory, and need only these few tests. */
function setShape({ grid, block, sharedMemory }: LaunchOptions): void {
  if (!isCount(grid) || !isCount(block) || block > MAX_THREADS || sharedMemory !== undefined) {
    return setAnyShape(grid, block, sharedMemory);
  }
  shape[0] = grid;
  shape[3] = block;
  shape[1] = shape[2] = 1;
  shape[4] = shape[5] = 1;
  shape[6] = 0;
}

function setAnyShape(grid: unknown, block: unknown, sharedMemory: unknown): void {
  setDimensions("grid", grid, GRID);
  setDimensions("block", block, BLOCK);
  checkInteger("The number of threads in a block", shape[3] * shape[4] * shape[5], 1, MAX_THREADS);
  shape[6] = checkInteger("sharedMemory", sharedMemory ?? 0, 0, 2 ** 31 - 1);
}

function setDimensions(what: string, value: unknown, { at, least, mostX, mostYZ }: typeof GRID): void {
  if (Array.isArray(value) && value.length <= 3) {
    shape[at] = checkInteger(what, value[0], least, mostX);
    shape[at + 1] = checkInteger(what, value[1] ?? 1, least, mostYZ);
    shape[at + 2] = checkInteger(what, value[2] ?? 1, least, mostYZ);
  } else {
    shape[at] = checkInteger(what, value, least, mostX);
    shape[at + 1] = shape[at + 2] = 1;
  }
}

export class GpuKernel implements Kernel {
  readonly #module: KernelModule;
  readonly #kernel: DriverKernel;
  readonly #arguments: Arguments;

  constructor(module: KernelModule, name: string, parameters: readonly KernelParameter[], kernel: DriverKernel) {
    this.#module = module;
    this.#kernel = kernel;
    this.#arguments = new Arguments(name, parameters, kernel);
  }

  launch(options: LaunchOptions, ...args: unknown[]): void {
    const kernel = this.#kernel;
    const streams = this.#module.streams;
    if (!plainOptions(options)) checkOptions("launch()", options, LAUNCH_OPTIONS);
    const chosen = options.stream === undefined ? this.#arguments.commonStream(args) : options.stream;
    const stream = chosen === undefined ? streams.capturing ?? streams.default : streams.check(chosen);
    if (streams.context.hasEvictables) bringInOperands(stream, args);
    this.#module.useOn(stream);
    setShape(options);
    // This is `noteUses`, without a closure for each launch.
    stream.beginWork();
    const { stamp } = stream.current;
    this.#arguments.set(args, stream);
    if (stream.current.stamp !== stamp) this.#arguments.set(args, stream);
    // CUDA refuses a grid with no blocks.
    if (shape[0] > 0 && shape[1] > 0 && shape[2] > 0) streams.context.launch(kernel, shape, stream.handle);
  }
}
