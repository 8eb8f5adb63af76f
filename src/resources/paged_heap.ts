import { type Block, bytesOf, leftOf, listOf, NONE, rightOf, UNIT, unitsIn } from "../heap/block.ts";
import { claimList, find, largestBlocks, releaseList, remove } from "../heap/free_list.ts";
import { coalesce, splitOff, splitOffAt } from "../heap/heap.ts";
import { addressOf, regionOf } from "../heap/region.ts";
import { roundUp } from "../util/size.ts";
import { AliasCache, type AliasMapping, type Window } from "../vm/aliases.ts";
import type { Pager } from "../vm/mapping.ts";
import { lengthOf, totalLength } from "../vm/stretch.ts";
import type { VirtualRange } from "../vm/virtual_range.ts";
import { FreeLists, PoolRegion } from "./free_lists.ts";
import { Holes, PagedRegion } from "./holes.ts";

/** A heap grows freely up to this many times the most bytes ever live. Past that, free pages are aliased first. */
export const SLACK = 1.06;
/** How many of the largest stretches without pages are considered for growth. */
const MOST_GAPS = 64;

/** A vacant block, and how many bytes of pages it needs at its start. */
interface Gap {
  readonly block: Block;
  readonly bytes: number;
}

/** A buffer's addresses in an alias mapping, and the blocks at home whose pages those are. */
class AliasedRegion extends PoolRegion {
  override readonly parents: readonly Block[];
  readonly mapping: AliasMapping;
  readonly #onEmptied: (region: AliasedRegion, lists: FreeLists) => void;

  constructor(
    { mapping, address, pieces }: Window,
    parents: Block[],
    onEmptied: (region: AliasedRegion, lists: FreeLists) => void,
  ) {
    super(address, unitsIn(totalLength(pieces)));
    this.mapping = mapping;
    this.parents = parents;
    this.#onEmptied = onEmptied;
  }

  emptied(lists: FreeLists): void {
    this.#onEmptied(this, lists);
  }
}

/**
 * Places blocks in virtual ranges. A request that no hole holds gets new pages beside a hole, or else free pages from
 * several holes through an alias mapping. Those go home when it is freed, so the heap's own layout never drifts.
 */
export abstract class PagedHeap {
  /** The blocks that have no pages behind them. */
  readonly vacant = claimList();
  readonly aliased = new Set<AliasedRegion>();
  protected readonly pager: Pager;
  protected readonly aliases: AliasCache;
  protected readonly regions = new Set<PagedRegion>();

  constructor(pager: Pager) {
    this.pager = pager;
    this.aliases = new AliasCache(pager);
  }

  /** How much it may grow by for a request before free pages are aliased instead. */
  protected abstract slackBytes(units: number): number;
  /** Whether it could grow by so much. */
  protected abstract hasRoom(bytes: number): boolean;
  /** Adds a range to grow into, if there can be another. */
  protected abstract addRange(): boolean;
  /** Commits from `start` on: at least `bytes`, and at most `most`. Returns how many, or 0 if there is no room. */
  protected abstract commit(range: VirtualRange, start: number, bytes: number, most: number, units: number): number;
  /** Hears that an aliased allocation is free. Returns false if its pages must not go home yet. */
  protected abstract aliasFreed(mapping: AliasMapping, lists: FreeLists): boolean;

  protected addRegion(range: VirtualRange): void {
    const region = new PagedRegion(range);
    this.regions.add(region);
    coalesce(this.vacant, region.first);
  }

  /** A block of free pages, through a mapping that is cached, or through a new one if growing would pass the slack. */
  alias(lists: readonly FreeLists[], units: number): Block {
    const mayMap = this.#bestGap(lists, units).bytes > this.slackBytes(units);
    return mayMap || !this.aliases.empty ? this.#join(this.#holes(lists, units), units, mayMap) : NONE;
  }

  /** Commits no more pages than the free ones fall short by, unless the slack covers a hole that fits. */
  extend(lists: readonly FreeLists[], units: number): Block {
    if (this.regions.size === 0 && !(this.hasRoom(units * UNIT) && this.addRange())) return NONE;
    const gap = this.#bestGap(lists, units);
    // Most of a young heap's growth ends here, without a look at its holes.
    const withinSlack = gap.bytes <= this.slackBytes(units) && this.hasRoom(gap.bytes);
    return (withinSlack ? this.#growHole(gap, lists, units) : NONE) || this.#addShortfall(gap, lists, units);
  }

  #addShortfall(gap: Gap, lists: readonly FreeLists[], units: number): Block {
    let shortfall = this.#shortfall(lists, units, false);
    const thorough = !this.hasRoom(shortfall);
    if (thorough && !this.hasRoom(shortfall = this.#shortfall(lists, units, true))) return NONE;
    const extended = gap.bytes <= shortfall ? this.#growHole(gap, lists, units) : NONE;
    if (extended !== NONE || !this.addPages(lists, shortfall, units)) return extended;
    const hole = find(lists[0].large, units);
    if (hole !== NONE) return splitOff(hole, units);
    return this.#join(this.#holes(lists, units, thorough), units, true) ||
      this.#growHole(this.#bestGap(lists, units), lists, units);
  }

  /** The bytes of new pages that a request needs beside the free ones. */
  #shortfall(lists: readonly FreeLists[], units: number, thorough: boolean): number {
    const pieces = this.#holes(lists, units, thorough).piecesFor(units * UNIT);
    return roundUp(units * UNIT - totalLength(pieces), this.pager.granularity);
  }

  /** The vacant block where the fewest bytes of new pages would make, with its free neighbours, a hole that fits. */
  #bestGap(among: readonly FreeLists[], units: number): Gap {
    const freeBytes = (block: Block) => among.includes(FreeLists.holding(block)!) ? bytesOf(block) : 0;
    let best = { block: NONE, bytes: Infinity };
    for (const gap of largestBlocks(this.vacant, MOST_GAPS).sort((a, b) => addressOf(a) - addressOf(b))) {
      const missing = units * UNIT - freeBytes(leftOf(gap));
      const bytes = Math.min(Math.max(missing, 1), bytesOf(gap));
      if (missing <= bytesOf(gap) + freeBytes(rightOf(gap)) && bytes < best.bytes) best = { block: gap, bytes };
    }
    return best;
  }

  /** Serves a request by committing pages beside a free block. */
  #growHole(gap: Gap, lists: readonly FreeLists[], units: number): Block {
    const block = gap.block === NONE ? NONE : this.#fill(gap.block, gap.bytes, units, lists).block;
    return block === NONE ? NONE : splitOff(block, units);
  }

  /** Commits at least `bytes` of new pages, wherever there are addresses. */
  protected addPages(lists: readonly FreeLists[], bytes: number, requestUnits: number): boolean {
    for (let left = bytes; left > 0;) {
      const [gap] = largestBlocks(this.vacant, 1);
      if (gap === undefined) {
        if (!this.addRange()) return false;
        continue;
      }
      const { added } = this.#fill(gap, Math.min(left, bytesOf(gap)), requestUnits, lists);
      if (added === 0) return false;
      left -= added;
    }
    return true;
  }

  /** Commits pages at the start of a vacant block. Gives the free block, in the first of `among`, that they are in. */
  #fill(gap: Block, bytes: number, units: number, among: readonly FreeLists[]): { block: Block; added: number } {
    const added = this.commit((regionOf(gap) as PagedRegion).range, addressOf(gap), bytes, bytesOf(gap), units);
    if (added === 0) return { block: NONE, added };
    let block = coalesce(among[0].large, splitOff(gap, unitsIn(added)));
    while (among.includes(FreeLists.holding(leftOf(block))!)) block = leftOf(block);
    among[0].mergeAround(block, among);
    return { block, added };
  }

  #holes(lists: readonly FreeLists[], units: number, thorough = false): Holes {
    return Holes.survey(lists, this.pager.granularity, units * UNIT, thorough);
  }

  /** Each page that is mapped costs a driver call, so it uses a cached mapping as it is, or else adds to one. */
  #join(holes: Holes, units: number, mayMap: boolean): Block {
    const bytes = units * UNIT;
    const found = this.aliases.find(bytes, holes);
    if (found !== undefined && totalLength(found.pieces) === bytes) return this.#occupy(found, holes);
    if (!mayMap) return NONE;
    const extended = found && this.#extendWindow(found, holes, bytes);
    if (extended !== undefined) return this.#occupy(extended, holes);
    const pieces = holes.piecesFor(bytes);
    const opened = totalLength(pieces) === bytes ? this.aliases.open(pieces) : undefined;
    return opened === undefined ? NONE : this.#occupy(opened, holes);
  }

  #extendWindow(found: Window, holes: Holes, bytes: number): Window | undefined {
    const more = holes.piecesFor(bytes, found.pieces);
    return totalLength(found.pieces) + totalLength(more) === bytes ? this.aliases.extend(found, more) : undefined;
  }

  #occupy(window: Window, holes: Holes): Block {
    // Two pieces may be in one block. Splitting leaves the lower part its row, so the higher piece goes first.
    const parents = window.pieces.toSorted((a, b) => b.start - a.start).map((piece) => {
      const { block, start } = holes.at(piece.start)!;
      return splitOffAt(block, unitsIn(piece.start - start), unitsIn(lengthOf(piece)));
    });
    const region = new AliasedRegion(window, parents, this.#onAliasEmptied);
    this.aliased.add(region);
    this.aliases.acquire(window.mapping);
    this.#noteMove(parents, [region.first]);
    return region.first;
  }

  readonly #onAliasEmptied = (region: AliasedRegion, lists: FreeLists): void => {
    if (!this.aliasFreed(region.mapping, lists)) return;
    remove(listOf(region.first), region.first);
    this.#discardAliased(region);
    for (const block of region.parents) lists.put(block);
  };

  #discardAliased(region: AliasedRegion): void {
    this.#noteMove(region.blocks(), region.parents);
    this.aliased.delete(region);
    region.discard();
  }

  /** A history shows aliased memory once, where its buffer is. */
  #noteMove(from: readonly Block[], to: readonly Block[]): void {
    const { onChange } = this.pager.reserve;
    if (onChange === undefined) return;
    for (const block of from) onChange("segment_unmap", addressOf(block), bytesOf(block));
    for (const block of to) onChange("segment_map", addressOf(block), bytesOf(block));
  }

  /** The blocks that have pages, as stretches. Aliased memory is where its buffer is, and not at home. */
  layout(): Block[][] {
    const away = new Set([...this.aliased].flatMap((region) => region.parents));
    const absent = (block: Block) => block === NONE || listOf(block) === this.vacant || away.has(block);
    const stretches: Block[][] = [];
    for (const block of [...this.regions].flatMap((region) => region.blocks())) {
      if (absent(block)) continue;
      if (absent(leftOf(block))) stretches.push([]);
      stretches.at(-1)!.push(block);
    }
    return stretches.concat([...this.aliased].map((region) => region.blocks()));
  }

  /** Frees the heap's rows in the table, and leaves the pages as they are. */
  protected discard(): void {
    for (const region of this.aliased) this.#discardAliased(region);
    for (const region of this.regions) region.discard();
    this.regions.clear();
    releaseList(this.vacant);
  }
}
