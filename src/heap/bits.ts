/** The index of the lowest bit that is set. Negating with `imul` cannot overflow, which would make V8 compile again. */
export function lowestBit(bits: number): number {
  return 31 - Math.clz32(bits & Math.imul(bits, -1));
}
