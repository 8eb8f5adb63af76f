import { partitionPoint } from "./search.ts";

export interface Interval {
  readonly start: number;
  readonly end: number;
}

/** Intervals that may overlap. A search looks at few but those that it finds. */
export class IntervalSet<T extends Interval> {
  size = 0;
  /** By the power of two that bounds their length, each in order of their starts. */
  readonly #groups = new Map<number, T[]>();

  #groupOf({ start, end }: Interval): T[] {
    const longest = 2 ** Math.ceil(Math.log2(end - start));
    if (!this.#groups.has(longest)) this.#groups.set(longest, []);
    return this.#groups.get(longest)!;
  }

  add(interval: T): void {
    const group = this.#groupOf(interval);
    group.splice(partitionPoint(group, ({ start }) => start <= interval.start), 0, interval);
    this.size++;
  }

  delete(interval: T): void {
    const group = this.#groupOf(interval);
    const at = group.indexOf(interval, partitionPoint(group, ({ start }) => start < interval.start));
    if (at >= 0) this.size -= group.splice(at, 1).length;
  }

  /** Those that overlap an interval. With `remove`, they leave the set. */
  overlapping({ start, end }: Interval, remove = false): T[] {
    const found: T[] = [];
    for (const [longest, group] of this.#groups) {
      const first = partitionPoint(group, (each) => each.start + longest <= start);
      let kept = first;
      let at = first;
      for (; at < group.length && group[at].start < end; at++) {
        const overlaps = group[at].end > start;
        if (overlaps) found.push(group[at]);
        if (!overlaps || !remove) group[kept++] = group[at];
      }
      if (kept < at) this.size -= group.splice(kept, at - kept).length;
    }
    return found;
  }
}
