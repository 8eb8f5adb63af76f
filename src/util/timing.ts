export function median(values: readonly number[]): number {
  return values.toSorted((a, b) => a - b)[values.length >> 1];
}

/** What `performance.now()` adds to a span that it times, in milliseconds. */
export function clockCost(): number {
  return median(Array.from({ length: 21 }, () => {
    let total = 0;
    for (let i = 0; i < 1000; i++) total -= performance.now() - performance.now();
    return total / 1000;
  }));
}

export function formatTime(milliseconds: number): string {
  if (milliseconds >= 10_000) return `${(milliseconds / 1000).toFixed(2)} s`;
  if (milliseconds >= 1) return `${milliseconds.toFixed(2)} ms`;
  return milliseconds >= 1e-3 ? `${(milliseconds * 1e3).toFixed(1)} µs` : `${(milliseconds * 1e6).toFixed(1)} ns`;
}
