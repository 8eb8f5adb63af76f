/** What JavaScript holds, after a collection. Needs --v8-flags=--expose-gc. */
export function hostBytes(): number {
  const { gc } = globalThis as unknown as { gc(): void };
  gc();
  gc();
  const { heapUsed, external } = Deno.memoryUsage();
  return heapUsed + external;
}
