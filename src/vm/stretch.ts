import type { VirtualRange } from "./virtual_range.ts";

/** Addresses in a virtual range. */
export interface Stretch {
  readonly range: VirtualRange;
  readonly start: number;
  readonly end: number;
}

export function lengthOf({ start, end }: Stretch): number {
  return end - start;
}

export function totalLength(stretches: readonly Stretch[]): number {
  let bytes = 0;
  for (const stretch of stretches) bytes += lengthOf(stretch);
  return bytes;
}

export function overlap(a: Stretch, b: Stretch): boolean {
  return a.start < b.end && b.start < a.end;
}

/** What is left of some stretches once `taken` is cut out of them. */
export function without(stretches: readonly Stretch[], taken: Stretch): Stretch[] {
  const left: Stretch[] = [];
  for (const { range, start, end } of stretches) {
    if (start < taken.start) left.push({ range, start, end: Math.min(end, taken.start) });
    if (end > taken.end) left.push({ range, start: Math.max(start, taken.end), end });
  }
  return left;
}

/** The whole pages in a stretch, which may be none. */
export function pagesIn({ range, start, end }: Stretch): Stretch {
  const first = range.boundaryAfter(start);
  return { range, start: first, end: Math.max(first, range.boundaryBefore(end)) };
}

/** The pages that a stretch touches. */
export function pagesAround({ range, start, end }: Stretch): Stretch {
  return { range, start: range.boundaryBefore(start), end: range.boundaryAfter(end) };
}
