/** The bytes under any typed array or DataView, not copied. */
export function asBytes(view: ArrayBufferView): Uint8Array {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
}

/** The index of the first byte that is not `expected`, or -1. */
export function firstOther(bytes: Uint8Array, expected: number): number {
  // Bytes are all alike if they equal themselves one further on, and comparing natively is far faster than a loop.
  const { Buffer } = process.getBuiltinModule("node:buffer");
  if (bytes[0] === expected && Buffer.compare(bytes.subarray(1), bytes.subarray(0, -1)) === 0) return -1;
  return bytes.findIndex((byte) => byte !== expected);
}

/** Fills `bytes` with a pattern, again and again. Returns them. */
export function repeatInto<B extends Uint8Array>(bytes: B, pattern: Uint8Array): B {
  if (pattern.every((byte) => byte === pattern[0])) return bytes.fill(pattern[0]);
  bytes.set(pattern.subarray(0, bytes.length));
  for (let done = pattern.length; done < bytes.length; done *= 2) bytes.copyWithin(done, 0, done);
  return bytes;
}

/** The 32-bit word that is one byte four times over. */
export function wordOfByte(byte: number): number {
  return Math.imul(byte, 0x01010101);
}
