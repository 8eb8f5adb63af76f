import type { Fence } from "../../../device/timeline.ts";
import { type Block, bytesOf, listOf, NONE, UNIT } from "../../../heap/block.ts";
import { remove } from "../../../heap/free_list.ts";
import { carveAt } from "../../../heap/heap.ts";
import { addressOf } from "../../../heap/region.ts";
import { partitionPoint } from "../../../util/search.ts";
import { PoolRegion, type Shelf } from "../../cache/shelf.ts";
import type { Reserve } from "../reserve.ts";
import type { Page, Pager } from "./mapping.ts";
import { type Hole, holesOn, lengthOf } from "./range.ts";
import { View, type Window } from "./view.ts";

/** Memory grows freely up to this many times the most bytes ever live. Past that, free pages are lent first. */
export const SLACK = 1.02;
/** Views cover at most this many times the reserve, and are at most this many. A loop needs all of its own kept. */
export const MOST_VIEWED = 32;
export const MOST_VIEWS = 512;
/** How many of a shelf's largest holes a search of the views considers. */
const MOST_HOLES = 64;
const MOST_SIZES = 4096;

/** A buffer's addresses in a view, and the blocks at home that it has borrowed. */
class Loan extends PoolRegion {
  override readonly parents: readonly Block[];
  override readonly reusable: boolean;
  readonly view: View;
  readonly #repay: (loan: Loan, shelf: Shelf) => void;

  constructor(
    { view, address, pieces }: Window,
    units: number,
    parents: Block[],
    repay: (loan: Loan, shelf: Shelf) => void,
  ) {
    super(address, units);
    this.view = view;
    this.parents = parents;
    this.reusable = pieces[0].range.reusable;
    this.#repay = repay;
  }

  emptied(shelf: Shelf): void {
    this.#repay(this, shelf);
  }
}

/**
 * Lends scattered free pages to a request, through a view. They return when it is freed, so the range's own layout
 * never changes: a loop meets the same holes again, and finds the view that it needs still mapped.
 */
export class Loans {
  /** How many pages have been mapped a second time. */
  pagesMapped = 0;
  readonly all = new Set<Loan>();
  #loanCount = 0;
  readonly #pager: Pager;
  readonly #reserve: Reserve;
  readonly #forGraph: boolean;
  /** The views that may be used again, oldest first. */
  #views: View[] = [];
  readonly #viewsBySize = new Map<number, View[]>();
  /** Views that are unmapped once their fences have passed. */
  #retiring: { view: View; fences: Fence[] }[] = [];
  /** Views that have lost pages, and are retired when their loans have ended. */
  #broken: View[] = [];

  /** `forGraph` says that a graph comes back to its addresses, so that no view can be retired. */
  constructor(pager: Pager, reserve: Reserve, forGraph = false) {
    this.#pager = pager;
    this.#reserve = reserve;
    this.#forGraph = forGraph;
  }

  /** Lends through a view that is mapped already. In a loop that is one which has served the same size before. */
  reuse(shelves: readonly Shelf[], units: number): Block {
    return this.#lendFrom(this.#viewsBySize.get(units) ?? [], shelves, units) ||
      this.#lendFrom(this.#views, shelves, units);
  }

  /** The oldest view that serves is taken, so that later ones never change what an earlier request of a loop gets. */
  #lendFrom(views: readonly View[], shelves: readonly Shelf[], units: number): Block {
    if (views.length === 0) return NONE;
    const bytes = units * UNIT;
    const holeAt = holeFinder(holesOn(shelves, this.#pager.granularity, MOST_HOLES));
    for (const view of views) {
      // A loan keeps its whole view mapped, so a much smaller one would break the bound on views.
      if (view.mapping.bytes < bytes || view.mapping.bytes > MOST_VIEWED * bytes) continue;
      const window = view.findWindow(bytes, holeAt);
      if (window !== undefined) return this.#lend(window, units);
    }
    return NONE;
  }

  /** Lends through a new view of `freePages`, which add up to the request. */
  open(freePages: readonly Hole[], units: number): Block {
    const pieces: Hole[] = [];
    for (let missing = units * UNIT; missing > 0; missing -= lengthOf(pieces.at(-1)!)) {
      const pages = freePages[pieces.length];
      pieces.push({ ...pages, end: Math.min(pages.end, pages.start + missing) });
    }
    const extents = pieces.map(({ range, start, end }) => ({ range, start, end: range.mapping.boundaryAfter(end) }));
    if (!this.#makeRoom(units * UNIT)) return NONE;
    const view = View.open(this.#pager, extents);
    if (view === undefined) return NONE;
    this.#views.push(view);
    this.pagesMapped += view.mapping.slots().length;
    return this.#lend({ view, address: view.mapping.base, pieces }, units);
  }

  #lend(window: Window, units: number): Block {
    const { onChange } = this.#reserve;
    // From the top down, since two pieces may be in one block, whose lower part keeps its name.
    const parents = window.pieces.toSorted((a, b) => b.start - a.start).map((piece) => {
      onChange?.("segment_unmap", piece.start, lengthOf(piece));
      return carveAt(piece.block, (piece.start - addressOf(piece.block)) / UNIT, lengthOf(piece) / UNIT);
    });
    const loan = new Loan(window, units, parents, this.#repay);
    this.all.add(loan);
    this.#noteSize(loan.view, units);
    loan.view.loans++;
    loan.view.lastUsed = ++this.#loanCount;
    onChange?.("segment_map", loan.base, loan.bytes);
    return loan.first;
  }

  #noteSize(view: View, units: number): void {
    const views = this.#viewsBySize.get(units) ?? [];
    if (views.includes(view)) return;
    if (this.#viewsBySize.size === MOST_SIZES) this.#viewsBySize.clear();
    this.#viewsBySize.set(units, [...views, view]);
  }

  readonly #repay = (loan: Loan, shelf: Shelf): void => {
    // A graph needs the view on every run, and only a loan keeps an ordinary view from being retired.
    if (shelf.user === "graph" && !this.#forGraph) return;
    const { onChange } = this.#reserve;
    remove(listOf(loan.first), loan.first);
    loan.discard();
    this.all.delete(loan);
    loan.view.loans--;
    if (typeof shelf.user === "object") loan.view.users.add(shelf.user);
    onChange?.("segment_unmap", loan.base, loan.bytes);
    for (const block of loan.parents) {
      onChange?.("segment_map", addressOf(block), bytesOf(block));
      shelf.put(block);
    }
  };

  /**
   * Retires the views that were used longest ago, until a new one is within the bounds. Returns false if queued work is
   * holding up as much again.
   */
  #makeRoom(bytes: number): boolean {
    const mostBytes = MOST_VIEWED * this.#reserve.bytes;
    let excess = viewedBytes(this.#views) + bytes - mostBytes;
    let count = this.#views.length;
    if (this.#forGraph) return excess <= 0 && count < MOST_VIEWS;
    for (const view of this.#views.toSorted((a, b) => a.lastUsed - b.lastUsed)) {
      if (excess <= 0 && count < MOST_VIEWS) break;
      if (view.loans > 0) continue;
      this.#retire(view);
      excess -= view.mapping.bytes;
      count--;
    }
    this.#unmapRetired();
    return this.#retiring.length < MOST_VIEWS && viewedBytes(this.#retiring.map(({ view }) => view)) <= mostBytes;
  }

  #retire(view: View): void {
    this.#retiring.push({ view, fences: view.fences() });
    this.#drop(view);
    this.#broken = this.#broken.filter((other) => other !== view);
  }

  #drop(view: View): void {
    this.#views = this.#views.filter((other) => other !== view);
    this.#viewsBySize.clear();
  }

  /** Unmapping does not wait for the work that uses an address. */
  #unmapRetired(): void {
    for (const view of this.#broken) if (view.loans === 0) this.#retire(view);
    while (this.#retiring[0]?.fences.every(({ timeline, ticket }) => timeline.over(ticket))) {
      this.#retiring.shift()!.view.mapping.close();
    }
    this.#pager.settle();
  }

  /** Retires every view that has no loan. */
  retireUnused(): void {
    for (const view of this.#views) if (view.loans === 0) this.#retire(view);
    this.#unmapRetired();
  }

  fences(): Fence[] {
    return this.#retiring.flatMap(({ fences }) => fences);
  }

  /** Unmaps idle pages from every view, since a page's memory returns only when its last mapping has gone. */
  withdraw(pages: ReadonlySet<Page>): void {
    for (const view of this.#allViews()) {
      const slots = view.mapping.slots().filter((slot) => pages.has(slot.page));
      view.mapping.unmap(slots);
      if (slots.length === 0 || !this.#views.includes(view)) continue;
      this.#drop(view);
      this.#broken.push(view);
    }
  }

  #allViews(): View[] {
    return [...this.#views, ...this.#broken, ...this.#retiring.map(({ view }) => view)];
  }

  /** Forgets every loan, when the blocks that they have borrowed are about to go. */
  endAll(): void {
    for (const loan of this.all) {
      this.#reserve.onChange?.("segment_unmap", loan.base, loan.bytes);
      for (const block of loan.parents) this.#reserve.onChange?.("segment_map", addressOf(block), bytesOf(block));
      loan.view.loans--;
      loan.discard();
    }
    this.all.clear();
  }

  close(): void {
    this.endAll();
    for (const view of this.#allViews()) view.mapping.close();
    this.#views = [];
    this.#broken = [];
    this.#retiring = [];
  }
}

function viewedBytes(views: readonly View[]): number {
  return views.reduce((bytes, view) => bytes + view.mapping.bytes, 0);
}

function holeFinder(holes: Hole[]): (address: number) => Hole | undefined {
  holes.sort((a, b) => a.start - b.start);
  return (address) => {
    const hole = holes.at(partitionPoint(holes, ({ end }) => end <= address));
    return hole !== undefined && hole.start <= address ? hole : undefined;
  };
}
