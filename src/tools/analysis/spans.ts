import { partitionPoint } from "../../util/search.ts";
import { FOREVER, type Ranges } from "./allocation_table.ts";

/** An address range, and the moments at which it came and went. */
interface Span {
  readonly start: number;
  readonly end: number;
  readonly since: number;
  until: number;
}

/** Disjoint address ranges, with their history. */
export class Spans {
  /** The present ones, in address order. */
  readonly list: Span[] = [];
  bytes = 0;
  /** The moment that changes are dated with. */
  now = 0;
  readonly #history: Span[] = [];

  /** The index of the first span that ends after `address`. */
  #find(address: number): number {
    return partitionPoint(this.list, (span) => span.end <= address);
  }

  /** Whether one span holds all of a range. */
  covers(start: number, bytes = 1): boolean {
    const span = this.list[this.#find(start)];
    return span !== undefined && span.start <= start && start + bytes <= span.end;
  }

  /** With `join`, the range becomes one with the spans that it touches. */
  add(start: number, bytes: number, join: boolean): void {
    if (bytes === 0) return;
    this.remove(start, bytes);
    this.bytes += bytes;
    let from = this.#find(start);
    let to = from;
    let end = start + bytes;
    if (join && this.list[from - 1]?.end === start) start = this.list[--from].start;
    if (join && this.list[to]?.start === end) end = this.list[to++].end;
    this.#replace(from, to, [[start, end]]);
  }

  remove(start: number, bytes: number): void {
    const end = start + bytes;
    const from = this.#find(start);
    const rest: [number, number][] = [];
    let to = from;
    for (; bytes > 0 && to < this.list.length && this.list[to].start < end; to++) {
      const { start: low, end: high } = this.list[to];
      this.bytes -= Math.min(high, end) - Math.max(low, start);
      if (low < start) rest.push([low, start]);
      if (high > end) rest.push([end, high]);
    }
    if (to > from) this.#replace(from, to, rest);
  }

  #replace(from: number, to: number, ranges: readonly [number, number][]): void {
    const made = ranges.map(([start, end]) => ({ start, end, since: this.now, until: FOREVER }));
    for (const gone of this.list.splice(from, to - from, ...made)) gone.until = this.now;
    this.#history.push(...made);
  }

  /** Every span that was there at some moment. */
  history(): Ranges {
    const rows = this.#history.filter(({ since, until }) => since < until);
    return {
      address: Float64Array.from(rows, ({ start }) => start),
      bytes: Float64Array.from(rows, ({ start, end }) => end - start),
      since: Int32Array.from(rows, ({ since }) => since),
      until: Int32Array.from(rows, ({ until }) => until),
    };
  }
}
