/** Draws a whole number below `bound`. */
export type Random = (bound: number) => number;

/** Scrambles 32 bits. The churn kernels use the same function. */
export function scramble(value: number): number {
  value = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  value = Math.imul(value ^ (value >>> 13), 0xc2b2ae35);
  return (value ^ (value >>> 16)) >>> 0;
}

export function seededRandom(seed: number): Random {
  let state = scramble(seed);
  return (bound) => Math.floor(scramble(state = (state + 0x9e3779b9) | 0) / 2 ** 32 * bound);
}
