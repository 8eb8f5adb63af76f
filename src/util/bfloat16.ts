// bfloat16 is the upper half of a float32. JavaScript has no type for it.
const float = new Float32Array(1);
const bits = new Uint32Array(float.buffer);

/** Rounds to the nearest, and a tie to the even one. */
export function toBfloat16(value: number): number {
  if (Number.isNaN(value)) return 0x7fc0;
  float[0] = value;
  // Rounding to a float32 first may have made a tie of what was none.
  const lost = Math.abs(value) - Math.abs(float[0]);
  const tieGoesUp = lost === 0 ? bits[0] >>> 16 & 1 : Number(lost > 0);
  return bits[0] + 0x7fff + tieGoesUp >>> 16;
}

export function fromBfloat16(half: number): number {
  bits[0] = half << 16;
  return float[0];
}
