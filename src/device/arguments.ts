// Checks a kernel's arguments and writes them where the driver reads them.
import { toBfloat16 } from "../util/bfloat16.ts";
import { asBytes } from "../util/bytes.ts";
import { checkInteger, explainIfPosted, show } from "../util/check.ts";
import type { KernelParameter, ParameterType } from "./api.ts";
import { type DriverKernel, SLOT_BYTES } from "./driver.ts";
import { sizeOf } from "./parameters.ts";
import type { GpuStream } from "./stream.ts";

export const USE_ON: unique symbol = Symbol("useOn");

/** What a piece of work does to some bytes. A kernel's `"buffer"` may both read and write them. */
export const enum Access {
  read,
  overwrite,
  update,
}

/** Memory that a kernel can take as an argument. */
export interface Operand {
  readonly stream: GpuStream;
  /** Pinned memory serves every stream alike. */
  readonly onHost?: boolean;
  /** Orders `stream` after the earlier uses that conflict with this one, notes it, and returns the address. */
  [USE_ON](stream: GpuStream, access: Access): number;
}

const useOn: typeof USE_ON = USE_ON;

/** The marks of the parameters that are not integers. */
const enum Mark {
  other = -1,
  buffer = -2,
  constBuffer = -3,
}

const MARKS: Partial<Record<Parameter["type"], Mark>> = { "buffer": Mark.buffer, "const buffer": Mark.constBuffer };

type SetFloat = (slots: DataView, at: number, value: number) => void;

const FLOATS: Partial<Record<ParameterType, SetFloat>> = {
  f16: (slots, at, value) => slots.setFloat16(at, value, true),
  bf16: (slots, at, value) => slots.setUint16(at, toBfloat16(value), true),
  f32: (slots, at, value) => slots.setFloat32(at, value, true),
  f64: (slots, at, value) => slots.setFloat64(at, value, true),
};

interface Parameter {
  readonly type: ParameterType | "struct";
  readonly what: string;
  /** The range of an integer given as a number. */
  readonly least: number;
  readonly most: number;
  readonly setFloat: SetFloat | undefined;
}

function describe(type: KernelParameter, what: string): Parameter {
  if (typeof type !== "string") return { type: "struct", what, least: 0, most: 0, setFloat: undefined };
  const signed = type[0] === "i";
  const bits = 8 * sizeOf(type);
  const most = Math.min(2 ** (signed ? bits - 1 : bits) - 1, Number.MAX_SAFE_INTEGER);
  const least = signed ? Math.max(-most - 1, Number.MIN_SAFE_INTEGER) : 0;
  return { type, what, least, most, setFloat: FLOATS[type] };
}

export class Arguments {
  readonly #name: string;
  readonly #parameters: Parameter[];
  /** For an integer, the numbers from 0 to this are written as they are. The other kinds have negative marks. */
  readonly #mostPlain: Int32Array;
  readonly #structs: DriverKernel["structs"];
  readonly #slots: DataView;
  /** The same bytes, two words to a slot. */
  readonly #words: Int32Array;

  constructor(name: string, types: readonly KernelParameter[], { slots, structs }: DriverKernel) {
    this.#name = name;
    this.#parameters = types.map((type, i) => describe(type, `Argument ${i + 1} of kernel "${name}"`));
    this.#mostPlain = Int32Array.from(
      this.#parameters,
      ({ type, most }) => /^[iu]/.test(type) ? Math.min(most, 2 ** 31 - 1) : MARKS[type] ?? Mark.other,
    );
    this.#slots = slots;
    this.#structs = structs;
    this.#words = new Int32Array(slots.buffer, slots.byteOffset, 2 * types.length);
  }

  /** The stream for a launch that names none, if there are GPU buffers among `values`. */
  commonStream(values: readonly unknown[]): GpuStream | undefined {
    let common: GpuStream | undefined;
    for (const value of values) {
      if ((value as Partial<Operand> | undefined)?.[USE_ON] === undefined) continue;
      const { stream, onHost } = value as Operand;
      if (onHost) continue;
      if (stream !== (common ??= stream)) {
        if (common.table.capturing !== undefined) return common.table.capturing;
        throw new TypeError(
          `The buffers for kernel "${this.#name}" are of different streams; choose one as { stream }`,
        );
      }
    }
    return common?.resolve(undefined);
  }

  /** Buffers and small counts are handled in the loop: a call for each would double the cost of a launch's checks. */
  set(values: readonly unknown[], stream: GpuStream): void {
    const mostPlain = this.#mostPlain;
    const words = this.#words;
    if (values.length !== mostPlain.length) {
      throw new TypeError(`Kernel "${this.#name}" takes ${mostPlain.length} arguments, not ${values.length}`);
    }
    for (let i = 0; i < values.length; i++) {
      const most = mostPlain[i];
      const value = values[i];
      if (most <= Mark.buffer && (value as Partial<Operand> | undefined)?.[useOn] !== undefined) {
        const address = (value as Operand)[useOn](stream, most === Mark.buffer ? Access.update : Access.read);
        words[2 * i] = address;
        words[2 * i + 1] = address * 2 ** -32;
      } else if (typeof value === "number" && (value | 0) === value && value >= 0 && value <= most) {
        words[2 * i] = value;
        words[2 * i + 1] = 0;
      } else this.#setOther(i, value);
    }
  }

  #setWhole(i: number, value: number): void {
    this.#words[2 * i] = value;
    this.#words[2 * i + 1] = Math.floor(value / 2 ** 32);
  }

  #setOther(i: number, value: unknown): void {
    const { type, what, least, most, setFloat } = this.#parameters[i];
    const slots = this.#slots;
    const at = i * SLOT_BYTES;
    if (type in MARKS) {
      if (value !== null) {
        throw new TypeError(`${what} must be a pool's buffer or null, not ${show(value)}${explainIfPosted(value)}`);
      }
      this.#setWhole(i, 0);
    } else if (type === "struct") {
      const struct = this.#structs[i]!;
      if (!ArrayBuffer.isView(value)) {
        throw new TypeError(`${what} must be a typed array or a DataView, not ${show(value)}`);
      }
      if (value.byteLength !== struct.length) {
        throw new RangeError(`${what} is a struct of ${struct.length} bytes, but was given ${value.byteLength}`);
      }
      struct.set(asBytes(value));
    } else if (setFloat !== undefined) {
      if (typeof value !== "number") throw new TypeError(`${what} must be a number, not ${show(value)}`);
      setFloat(slots, at, value);
    } else if (typeof value === "bigint" && (type === "i64" || type === "u64")) {
      if ((type === "i64" ? BigInt.asIntN : BigInt.asUintN)(64, value) !== value) {
        throw new RangeError(`${what} must fit in ${type}, but is ${value}`);
      }
      slots.setBigUint64(at, value, true);
    } else this.#setWhole(i, checkInteger(what, value, least, most));
  }
}
