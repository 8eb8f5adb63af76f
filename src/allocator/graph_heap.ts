import type { Fence } from "../device/timeline.ts";
import { type Block, UNIT } from "../heap/block.ts";
import type { FreeLists } from "../resources/free_lists.ts";
import { PagedHeap, SLACK } from "../resources/paged_heap.ts";
import { roundUp } from "../util/size.ts";
import { type AliasMapping, MOST_MAPPINGS } from "../vm/aliases.ts";
import type { VirtualRange } from "../vm/virtual_range.ts";
import type { Dedicated } from "./memory.ts";

/** One capture's temporaries, laid out from the start of graph memory over whatever other graphs have there. */
export class GraphHeap extends PagedHeap {
  /** How far into the range it reaches. */
  bytes = 0;
  liveBytes = 0;
  readonly #memory: Dedicated;
  readonly #onGrowth: (bytes: number) => void;
  /** The graph comes back to its aliased addresses on every run, so it keeps one use of a mapping for each. */
  readonly #mappings: AliasMapping[] = [];
  #peakBytes = 0;

  /** `onGrowth` hears how far it reaches. */
  constructor(memory: Dedicated, onGrowth: (bytes: number) => void) {
    super(memory.range.pager);
    this.#memory = memory;
    this.#onGrowth = onGrowth;
    this.addRegion(memory.range);
    memory.heap = this;
  }

  /** The least that graph memory would have to grow by for a request. */
  missingBytes(units: number): number {
    return Math.max(0, roundUp(this.liveBytes + units * UNIT, this.pager.granularity) - this.#memory.usedBytes);
  }

  /** A block for a request that no hole holds. */
  place(lists: readonly FreeLists[], units: number): Block {
    this.#peakBytes = Math.max(this.#peakBytes, this.liveBytes + units * UNIT);
    return this.alias(lists, units) || this.extend(lists, units);
  }

  /** The pages that other graphs have brought in cost nothing more. */
  protected slackBytes(): number {
    if (this.aliases.mappingsOpened >= MOST_MAPPINGS) return Infinity;
    return Math.max(SLACK * this.#peakBytes, this.#memory.usedBytes) - this.bytes;
  }

  protected hasRoom(): boolean {
    return true;
  }

  protected addRange(): boolean {
    return false;
  }

  protected commit(range: VirtualRange, start: number, bytes: number): number {
    const added = roundUp(bytes, this.pager.granularity);
    if (!range.commit(start, start + added)) return 0;
    this.bytes += added;
    this.#onGrowth(this.bytes);
    return added;
  }

  protected aliasFreed(mapping: AliasMapping): boolean {
    this.#mappings.push(mapping);
    return true;
  }

  /** The capture is over, and its layout is of no more use. */
  finish(): void {
    for (const { mapping } of this.aliased) this.#mappings.push(mapping);
    this.#memory.heap = undefined;
    this.discard();
  }

  /** Gives up its alias mappings, once the closed graph's runs have passed. */
  release(fences: readonly Fence[]): void {
    for (const mapping of this.#mappings.splice(0)) this.aliases.release(mapping, fences);
    this.aliases.evictUnused();
  }
}
