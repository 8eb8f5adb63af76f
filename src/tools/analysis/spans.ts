import { partitionPoint } from "../../util/search.ts";

export type Span = readonly [start: number, end: number];

/** Disjoint address ranges. */
export class Spans {
  /** In address order. */
  readonly list: Span[] = [];
  bytes = 0;
  readonly #onChange: ((gone: readonly Span[], made: readonly Span[]) => void) | undefined;

  /** `onChange` hears of each span that is replaced, and of what replaces it. */
  constructor(onChange?: (gone: readonly Span[], made: readonly Span[]) => void) {
    this.#onChange = onChange;
  }

  /** The index of the first span that ends after `address`. */
  #find(address: number): number {
    return partitionPoint(this.list, (span) => span[1] <= address);
  }

  /** Whether one span holds all of a range. */
  covers(start: number, bytes = 1): boolean {
    const span = this.list[this.#find(start)];
    return span !== undefined && span[0] <= start && start + bytes <= span[1];
  }

  /** With `join`, the range becomes one with the spans that it touches. */
  add(start: number, bytes: number, join: boolean): void {
    if (bytes === 0) return;
    this.remove(start, bytes);
    this.bytes += bytes;
    let from = this.#find(start);
    let to = from;
    let end = start + bytes;
    if (join && this.list[from - 1]?.[1] === start) start = this.list[--from][0];
    if (join && this.list[to]?.[0] === end) end = this.list[to++][1];
    this.#replace(from, to, [[start, end]]);
  }

  remove(start: number, bytes: number): void {
    const end = start + bytes;
    const from = this.#find(start);
    const rest: Span[] = [];
    let to = from;
    for (; bytes > 0 && to < this.list.length && this.list[to][0] < end; to++) {
      const [low, high] = this.list[to];
      this.bytes -= Math.min(high, end) - Math.max(low, start);
      if (low < start) rest.push([low, start]);
      if (high > end) rest.push([end, high]);
    }
    if (to > from) this.#replace(from, to, rest);
  }

  #replace(from: number, to: number, spans: readonly Span[]): void {
    const gone = this.list.splice(from, to - from, ...spans);
    this.#onChange?.(gone, spans);
  }
}
