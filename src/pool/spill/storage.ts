import { Access } from "../../device/arguments.ts";
import type { GpuGraph } from "../../device/graph.ts";
import type { Evictable } from "../../device/residency.ts";
import type { GpuStream } from "../../device/stream.ts";
import { type Fence, unpassed } from "../../device/timeline.ts";
import type { GraphUses } from "../../storage/graph_uses.ts";
import type { PinnedStorage } from "../../storage/pinned_storage.ts";
import { partitionPoint } from "../../util/search.ts";
import type { PoolRequest } from "../buffers.ts";
import type { PoolCore } from "../core.ts";
import { PiecewiseStorage } from "../piecewise.ts";
import { Forecast } from "./forecast.ts";
import { type Frame, type FrameMapping, LARGE_FRAME } from "./frames.ts";

const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

/** A part of a spillable buffer that is evicted and restored as one. */
export interface SpillPage {
  readonly offset: number;
  /** Its frame's size, and how much of that the buffer uses. */
  readonly bytes: number;
  readonly usedBytes: number;
  frame: Frame | undefined;
  /** Its copy on the host. That is kept while it is resident too, so that evicting it again is free. */
  host: PinnedStorage | undefined;
  /** Its bytes instead, if it has changed places with another page while the host could pin no more. */
  unpinned?: Uint8Array;
  /** Whether its frame has bytes that the host lacks. One that has never been written has nothing to copy. */
  dirty: boolean;
  /** The work that used its address before it was last evicted. */
  lastWork: readonly Fence[];
}

/** What a spillable buffer needs of its pool's spilling. */
export interface Residency {
  bringIn(storage: SpillableStorage): void;
  pinGradually(storage: SpillableStorage, signal?: AbortSignal): Promise<() => void>;
  lookAhead(): void;
  prefetch(storage: SpillableStorage): void;
  remove(storage: SpillableStorage): void;
}

export class SpillableStorage extends PiecewiseStorage implements Evictable {
  declare readonly owner: PoolCore;
  readonly residency: Residency;
  readonly pages: SpillPage[] = [];
  readonly forecast = new Forecast();
  readonly mapping: FrameMapping;
  /** A share is rounded to pages. This spreads those that round up evenly over the buffers, from 0 up to 1. */
  readonly dither: number;
  pins = 0;
  /** The bytes of all its pages, and of those that have no frame. */
  readonly pageBytes: number;
  missingBytes: number;
  /** The number of the latest piece of work that used it. */
  lastWork = -Infinity;
  /** Set from `prefetch()` until its next use; "moving" while that is still bringing it back. */
  prefetched: "moving" | "waiting" | undefined;

  constructor(core: PoolCore, request: PoolRequest, mapping: FrameMapping, residency: Residency) {
    super(core, request, mapping.base);
    this.mapping = mapping;
    this.dither = core.recorder.piecewise.size * GOLDEN_RATIO % 1;
    this.residency = residency;
    let offset = 0;
    while (offset < this.bytes) {
      const { granularity } = mapping.pager;
      const bytes = mapping.bytes - offset >= LARGE_FRAME && LARGE_FRAME % granularity === 0
        ? LARGE_FRAME
        : granularity;
      const usedBytes = Math.min(bytes, this.bytes - offset);
      this.pages.push({ offset, bytes, usedBytes, frame: undefined, host: undefined, dirty: false, lastWork: [] });
      offset += bytes;
    }
    this.pageBytes = this.missingBytes = offset;
  }

  override get evictable(): Evictable {
    return this;
  }

  bringIn(): void {
    this.residency.bringIn(this);
  }

  pinGradually(signal?: AbortSignal): Promise<() => void> {
    return this.residency.pinGradually(this, signal);
  }

  lookAhead(): void {
    this.residency.lookAhead();
  }

  override expose(): never {
    throw new TypeError(
      `Cannot give the address of ${this.describe("a spillable buffer")}: its bytes may leave the GPU. Use hold().`,
    );
  }

  override use(stream: GpuStream, access: Access, start: number, end: number): number {
    const address = super.use(stream, access, start, end);
    if (access !== Access.read && stream.graph === undefined) this.noteWrite(start, end);
    return address;
  }

  /** Those bytes are resident. */
  noteWrite(start: number, end: number): void {
    const { pages } = this;
    let at = partitionPoint(pages, ({ offset, bytes }) => offset + bytes <= start);
    for (; start < end && at < pages.length && pages[at].offset < end; at++) pages[at].dirty = true;
  }

  override holdFor(graph: GpuGraph): GraphUses {
    const graphUses = super.holdFor(graph);
    if (graph.closed || graph.evictables.has(this)) return graphUses;
    graph.evictables.add(this);
    graph.listen({
      launched: () => {
        for (const { start, end, writes } of graphUses.usesOf(this.uses)) if (writes) this.noteWrite(start, end);
      },
    });
    return graphUses;
  }

  /** The frame that is mapped at a page's address, whoever has it now. */
  mappedAt({ offset }: SpillPage): Frame["page"] | undefined {
    return this.mapping.slotAt(this.address + offset)?.page;
  }

  /** Gives a page a frame that is mapped at its address. Its later uses follow `ready`. */
  attach(page: SpillPage, frame: Frame, ready: readonly Fence[]): void {
    const all = this.useOf(true);
    this.uses.recordGraphs(all);
    this.uses.add(all, ready);
    page.frame = frame;
    this.missingBytes -= page.bytes;
    this.addPiece(frame.home, frame.address, page.bytes, page.usedBytes);
  }

  /** Takes a page's frame, which may be used again after `page.lastWork`. */
  detach(page: SpillPage, copying: readonly Fence[]): Frame {
    const frame = page.frame!;
    page.frame = undefined;
    page.dirty = false;
    page.lastWork = unpassed(this.fences(), copying);
    this.missingBytes += page.bytes;
    this.removePiece(frame.home, frame.address, page.bytes);
    return frame;
  }

  giveBack(): void {
    this.residency.remove(this);
  }
}
