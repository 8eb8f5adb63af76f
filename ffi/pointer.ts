import { LIBC } from "./environment.ts";

const halves = new Uint32Array(2);
const whole = new BigUint64Array(halves.buffer);

/** Opening the C library costs about as much as this many pointers made the slow way. */
const BEFORE_OPENING = 1000;
let made = 0;
/** An object's field, unlike a `let`, is a constant to V8 once it is set. */
const libc: { identity?: (address: bigint) => Deno.PointerValue } = {};

/**
 * `Deno.UnsafePointer.create` takes over 100 ns. The same object comes back in under 20 from a C function that returns
 * its argument, as `llabs` does for any address, and a bigint that is read from an array is never allocated.
 */
export function pointerTo(address: number): Deno.PointerValue {
  const { identity } = libc;
  if (identity === undefined) return createPointer(address);
  halves[0] = address;
  halves[1] = address * 2 ** -32;
  return identity(whole[0]);
}

function createPointer(address: number): Deno.PointerValue {
  const pointer = Deno.UnsafePointer.create(BigInt(address));
  const name = LIBC[Deno.build.os];
  if (++made === BEFORE_OPENING && name !== undefined) {
    libc.identity = Deno.dlopen(name, { llabs: { parameters: ["u64"], result: "pointer" } }).symbols.llabs;
  }
  return pointer;
}

/** Where JavaScript's own bytes lie, for a struct or a table that points to them. */
export function hostAddress(memory: BufferSource): bigint {
  return Deno.UnsafePointer.value(Deno.UnsafePointer.of(memory));
}

/** Memory that is not JavaScript's, to read and write. */
export function viewOf(address: bigint, bytes: number): ArrayBuffer {
  return Deno.UnsafePointerView.getArrayBuffer(Deno.UnsafePointer.create(address)!, bytes);
}
