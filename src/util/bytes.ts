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
