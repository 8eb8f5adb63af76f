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

interface Parameter {
  readonly type: ParameterType;
  readonly what: string;
  /** The range of an integer given as a number. */
  readonly least: number;
  readonly most: number;
}

function describe(type: ParameterType, what: string): Parameter {
  const signed = type[0] === "i", bits = 8 * PARAMETER_BYTES[type];
  const most = Math.min(2 ** (signed ? bits - 1 : bits) - 1, Number.MAX_SAFE_INTEGER);
  return { type, what, least: signed ? Math.max(-most - 1, Number.MIN_SAFE_INTEGER) : 0, most };
}

/** Checks an argument and writes it to its slot. */
function write(slots: DataView, at: number, parameter: Parameter, value: unknown, stream: GpuStream): void {
  const { type, what } = parameter;
  let whole = 0;
  if (type === "buffer") {
    if ((value as Partial<Operand> | undefined)?.[USE_ON] !== undefined) whole = (value as Operand)[USE_ON](stream);
    else if (value !== null) throw new TypeError(`${what} must be a pool's buffer or null, not ${show(value)}`);
  } else if (type === "f32" || type === "f64") {
    if (typeof value !== "number") throw new TypeError(`${what} must be a number, not ${show(value)}`);
    return type === "f32" ? slots.setFloat32(at, value, true) : slots.setFloat64(at, value, true);
  } else if (typeof value === "bigint" && (type === "i64" || type === "u64")) {
    if ((type === "i64" ? BigInt.asIntN : BigInt.asUintN)(64, value) !== value) {
      throw new RangeError(`${what} must fit in ${type}, but is ${value}`);
    }
    return slots.setBigUint64(at, value, true);
  } else whole = checkInteger(what, value, parameter.least, parameter.most);
  slots.setInt32(at, whole | 0, true);
  slots.setInt32(at + 4, Math.floor(whole / 2 ** 32), true);
}

/** `checkOptions` sees every kind of object, and is too slow for a launch that has nothing wrong with it. */
function plainOptions(options: LaunchOptions): boolean {
  for (const key in options) {
    if (key !== "grid" && key !== "block" && key !== "stream" && key !== "sharedMemory") return false;
  }
  return options?.grid !== undefined;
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
  readonly #parameters: Parameter[];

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
    this.#parameters = parameters.map((type, i) => describe(type, `Argument ${i + 1} of kernel "${name}"`));
  }

  launch(options: LaunchOptions, ...args: unknown[]): void {
    const parameters = this.#parameters, kernel = this.#kernel, streams = this.#module.streams;
    if (!plainOptions(options)) checkOptions("launch()", options, LAUNCH_OPTIONS);
    if (args.length !== parameters.length) {
      throw new TypeError(`Kernel "${this.#name}" takes ${parameters.length} arguments, not ${args.length}`);
    }
    const stream = options.stream === undefined ? streams.default : streams.check(options.stream);
    this.#module.useOn(stream);
    setDimensions("grid", options.grid, 0, 2 ** 31 - 1, 65535);
    setDimensions("block", options.block, 3, MAX_THREADS, MAX_THREADS);
    checkInteger("The number of threads in a block", shape[3] * shape[4] * shape[5], 1, MAX_THREADS);
    shape[6] = checkInteger("sharedMemory", options.sharedMemory ?? 0, 0, 2 ** 31 - 1);
    for (let i = 0; i < parameters.length; i++) write(kernel.slots, i * SLOT_BYTES, parameters[i], args[i], stream);
    streams.context.call(() => kernel.launch(shape, stream.handle));
  }
}
