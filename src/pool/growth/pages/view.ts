import type { Fence, Timeline } from "../../../device/timeline.ts";
import { SweptSet } from "../../../util/swept_set.ts";
import { Mapping, type Pager } from "./mapping.ts";
import { type Hole, type Stretch, totalLength } from "./range.ts";

/** A part of a view, and the free memory behind it, in order. */
export interface Window {
  readonly view: View;
  readonly address: number;
  readonly pieces: readonly Hole[];
}

/** A second mapping, which makes pages from several places adjacent. It owns none of them. */
export class View {
  readonly mapping: Mapping;
  /** How many loans are using it. */
  loans = 0;
  /** Rises with each loan of the pool. */
  lastUsed = 0;
  /** The streams that may still have work at its addresses from loans that have ended. */
  readonly users = new SweptSet<Timeline>((timeline) => timeline.exhausted);
  readonly #stretches: readonly Stretch[];

  private constructor(mapping: Mapping, stretches: readonly Stretch[]) {
    this.mapping = mapping;
    this.#stretches = stretches;
  }

  /** Maps runs of whole pages side by side. Undefined if the driver has no addresses or memory for that. */
  static open(pager: Pager, stretches: readonly Stretch[]): View | undefined {
    const mapping = Mapping.reserve(pager, totalLength(stretches));
    if (mapping === undefined) return undefined;
    const pages = stretches.flatMap(({ range, start, end }) => range.mapping.slots(start, end)).map((slot) =>
      slot.page
    );
    let mapped = false;
    try {
      mapped = mapping.map(mapping.base, pages);
    } finally {
      if (!mapped) mapping.close();
    }
    pager.settle();
    return mapped ? new View(mapping, stretches) : undefined;
  }

  /** The first window of `bytes` that is all free. `holeAt` finds the free block, if any, around an address. */
  findWindow(bytes: number, holeAt: (address: number) => Hole | undefined): Window | undefined {
    let pieces: Hole[] = [];
    let missing = bytes;
    let address = 0;
    let stretchEnd = this.mapping.base;
    // A window inside one stretch would be a hole that fits, so each runs from the end of one stretch into the next.
    for (const { range, start, end } of this.#stretches) {
      stretchEnd += end - start;
      const head = pieces.length > 0 ? holeAt(start) : undefined;
      if (head !== undefined) {
        const length = Math.min(Math.min(head.end, end) - start, missing);
        pieces.push({ range, block: head.block, start, end: start + length });
        missing -= length;
        if (missing === 0) return { view: this, address, pieces };
        if (head.end >= end) continue;
      }
      const tail = holeAt(end - 1);
      const length = tail === undefined ? 0 : Math.min(end - Math.max(tail.start, start), bytes);
      pieces = tail === undefined ? [] : [{ range, block: tail.block, start: end - length, end }];
      missing = bytes - length;
      address = stretchEnd - length;
      if (missing === 0) return { view: this, address, pieces };
    }
    return undefined;
  }

  /** What has to pass before it may be unmapped, once it has no loans. */
  fences(): Fence[] {
    return [...this.users].filter((timeline) => !timeline.idle()).map((timeline) => timeline.fence());
  }
}
