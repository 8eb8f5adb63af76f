// The types of a kernel's parameters.
import { checkChoice, checkInteger, checkOptions } from "../util/check.ts";
import type { KernelParameter, ParameterType } from "./api.ts";

const PARAMETER_BYTES: Readonly<Record<ParameterType, number>> = {
  buffer: 8,
  "const buffer": 8,
  i8: 1,
  u8: 1,
  i16: 2,
  u16: 2,
  i32: 4,
  u32: 4,
  i64: 8,
  u64: 8,
  f16: 2,
  bf16: 2,
  f32: 4,
  f64: 8,
};

/** What CUDA allows all of a kernel's parameters together, since 12.1. */
const MOST_STRUCT_BYTES = 32_764;

/** Returns a copy, which the caller cannot change. */
export function checkParameter(value: unknown): KernelParameter {
  if (typeof value !== "object" || value === null) {
    return checkChoice("A parameter's type", value, Object.keys(PARAMETER_BYTES) as ParameterType[]);
  }
  checkOptions("a struct parameter", value, ["bytes"]);
  return {
    bytes: checkInteger("A struct parameter's bytes", (value as { bytes: unknown }).bytes, 1, MOST_STRUCT_BYTES),
  };
}

export function sizeOf(parameter: KernelParameter): number {
  return typeof parameter === "string" ? PARAMETER_BYTES[parameter] : parameter.bytes;
}

export function nameOf(parameter: KernelParameter): string {
  return typeof parameter === "string" ? parameter : `{ bytes: ${parameter.bytes} }`;
}

/** For each struct, the memory that its argument is written to. */
export function structSlots(parameters: readonly KernelParameter[]): (Uint8Array<ArrayBuffer> | undefined)[] {
  return parameters.map((type) => typeof type === "string" ? undefined : new Uint8Array(new ArrayBuffer(type.bytes)));
}
