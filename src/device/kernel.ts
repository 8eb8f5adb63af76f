import { checkInteger, checkOptions, show } from "../check.ts";
import type { Kernel, LaunchOptions, ParameterType } from "./api.ts";
import { type DriverKernel, SLOT_BYTES } from "./driver.ts";
import type { GpuModule } from "./module.ts";
import type { GpuStream } from "./stream.ts";

export const USE_ON: unique symbol = Symbol("useOn");

/** Memory that a kernel can take as a `"buffer"` argument. */
export interface Operand {
  /** Notes that work on `stream` is about to use the memory, and returns its address. */
  [USE_ON](stream: GpuStream): number;
}

export const PARAMETER_BYTES: Readonly<Record<ParameterType, number>> = {
  buffer: 8,
  i8: 1,
  u8: 1,
  i16: 2,
  u16: 2,
  i32: 4,
  u32: 4,
  i64: 8,
  u64: 8,
  f32: 4,
  f64: 8,
};

const LAUNCH_OPTIONS = ["grid", "block", "sharedMemory", "stream"];
const MAX_THREADS = 1024;
const shape = new Uint32Array(7);

/** Checks an argument and writes it to its slot. */
type Writer = (value: unknown, stream: GpuStream) => void;

function writerFor(type: ParameterType, slots: DataView, at: number, what: string): Writer {
  function write64(value: number): void {
    slots.setInt32(at, value | 0, true);
    slots.setInt32(at + 4, Math.floor(value / 2 ** 32), true);
  }
  if (type === "buffer") {
    return (value, stream) => {
      if (value !== null && (value as Partial<Operand> | undefined)?.[USE_ON] === undefined) {
        throw new TypeError(`${what} must be a pool's buffer or null, not ${show(value)}`);
      }
      write64(value === null ? 0 : (value as Operand)[USE_ON](stream));
    };
  }
  if (type === "f32" || type === "f64") {
    return (value) => {
      if (typeof value !== "number") throw new TypeError(`${what} must be a number, not ${show(value)}`);
      if (type === "f32") slots.setFloat32(at, value, true);
      else slots.setFloat64(at, value, true);
    };
  }
  const signed = type[0] === "i", bits = 8 * PARAMETER_BYTES[type];
  const most = Math.min(2 ** (signed ? bits - 1 : bits) - 1, Number.MAX_SAFE_INTEGER);
  const least = signed ? Math.max(-most - 1, Number.MIN_SAFE_INTEGER) : 0;
  return (value) => {
    if (typeof value !== "bigint" || bits < 64) return write64(checkInteger(what, value, least, most));
    if ((signed ? BigInt.asIntN : BigInt.asUintN)(64, value) !== value) {
      throw new RangeError(`${what} must fit in ${type}, but is ${value}`);
    }
    slots.setBigUint64(at, value, true);
  };
}

function setDimensions(what: string, value: unknown, at: number, mostX: number, mostYZ: number): void {
  if (Array.isArray(value) && value.length <= 3) {
    shape[at] = checkInteger(what, value[0], 1, mostX);
    shape[at + 1] = checkInteger(what, value[1] ?? 1, 1, mostYZ);
    shape[at + 2] = checkInteger(what, value[2] ?? 1, 1, mostYZ);
  } else {
    shape[at] = checkInteger(what, value, 1, mostX);
    shape[at + 1] = shape[at + 2] = 1;
  }
}

export class GpuKernel implements Kernel {
  readonly #module: GpuModule;
  readonly #name: string;
  readonly #kernel: DriverKernel;
  readonly #writers: Writer[];

  constructor(module: GpuModule, name: string, parameters: readonly ParameterType[], kernel: DriverKernel) {
    const sizes = parameters.map((type) => PARAMETER_BYTES[type]);
    if (kernel.sizes !== undefined && `${kernel.sizes}` !== `${sizes}`) {
      throw new TypeError(
        `Kernel "${name}" takes parameters of [${kernel.sizes.join(", ")}] bytes, ` +
          `but [${parameters.join(", ")}] are [${sizes.join(", ")}]`,
      );
    }
    this.#module = module;
    this.#name = name;
    this.#kernel = kernel;
    this.#writers = parameters.map((type, i) =>
      writerFor(type, kernel.slots, i * SLOT_BYTES, `Argument ${i + 1} of kernel "${name}"`)
    );
  }

  launch(options: LaunchOptions, ...args: unknown[]): void {
    const writers = this.#writers, streams = this.#module.streams;
    checkOptions("launch()", options, LAUNCH_OPTIONS);
    if (args.length !== writers.length) {
      throw new TypeError(`Kernel "${this.#name}" takes ${writers.length} arguments, not ${args.length}`);
    }
    const stream = options.stream === undefined ? streams.default : streams.check(options.stream);
    this.#module.useOn(stream);
    setDimensions("grid", options.grid, 0, 2 ** 31 - 1, 65535);
    setDimensions("block", options.block, 3, MAX_THREADS, MAX_THREADS);
    checkInteger("The number of threads in a block", shape[3] * shape[4] * shape[5], 1, MAX_THREADS);
    shape[6] = checkInteger("sharedMemory", options.sharedMemory ?? 0, 0, 2 ** 31 - 1);
    for (let i = 0; i < writers.length; i++) writers[i](args[i], stream);
    streams.context.call(() => this.#kernel.launch(shape, stream.handle));
  }
}
