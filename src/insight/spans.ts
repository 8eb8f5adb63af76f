/** Disjoint address ranges. The report's page carries this class's source, so it uses nothing from outside itself. */
export class Spans {
  /** Each as [start, end], in address order. */
  readonly list: [number, number][] = [];
  bytes = 0;

  /** The index of the first span that ends after `address`. */
  find(address: number): number {
    let low = 0, high = this.list.length;
    while (low < high) {
      const middle = (low + high) >>> 1;
      if (this.list[middle][1] <= address) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /** With `join`, the range becomes one with the spans that it touches. */
  add(start: number, bytes: number, join: boolean): void {
    if (bytes === 0) return;
    this.remove(start, bytes);
    this.bytes += bytes;
    let from = this.find(start), to = from, end = start + bytes;
    if (join && this.list[from - 1]?.[1] === start) start = this.list[--from][0];
    if (join && this.list[to]?.[0] === end) end = this.list[to++][1];
    this.list.splice(from, to - from, [start, end]);
  }

  remove(start: number, bytes: number): void {
    const end = start + bytes, from = this.find(start), rest: [number, number][] = [];
    let to = from;
    for (; bytes > 0 && to < this.list.length && this.list[to][0] < end; to++) {
      const [low, high] = this.list[to];
      this.bytes -= Math.min(high, end) - Math.max(low, start);
      if (low < start) rest.push([low, start]);
      if (high > end) rest.push([end, high]);
    }
    if (to > from) this.list.splice(from, to - from, ...rest);
  }
}
