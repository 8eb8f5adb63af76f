// A frame is a page of GPU memory that spillable buffers take turns in. It stays mapped at an evicted buffer's address
// as well as at its new one's, so handing it over needs no wait on the host.
import type { Dedicated, PoolMemory } from "../../allocator/memory.ts";
import type { Fence } from "../../device/timeline.ts";
import { MiB, roundUp } from "../../util/size.ts";
import { Mapping, type Page } from "../../vm/mapping.ts";

/** Copying this takes several times as long as mapping it. A buffer's tail has frames of the least size. */
export const LARGE_FRAME = 16 * MiB;

export interface Frame {
  readonly page: Page;
  /** The range that owns it, and its address there. */
  readonly home: Dedicated;
  readonly address: number;
}

/** The range for the frames of one size. */
interface SizeClass {
  readonly home: Dedicated;
  readonly spare: number[];
  end: number;
}

export class Frames {
  readonly #memory: PoolMemory;
  readonly #classes = new Map<number, SizeClass>();

  constructor(memory: PoolMemory) {
    this.#memory = memory;
  }

  #classOf(bytes: number): SizeClass | undefined {
    if (this.#classes.has(bytes)) return this.#classes.get(bytes);
    const home = this.#memory.openDedicated(roundUp(this.#memory.totalBytes, bytes) + bytes, 0);
    if (home === undefined) return undefined;
    home.piecewise = true;
    this.#classes.set(bytes, { home, spare: [], end: home.range.base });
    return this.#classes.get(bytes);
  }

  /** Undefined if the limit or the GPU has no room. */
  create(bytes: number): Frame | undefined {
    const sizeClass = this.#classOf(bytes);
    if (sizeClass === undefined) return undefined;
    const { home, spare } = sizeClass;
    if (spare.length === 0) {
      spare.push(sizeClass.end);
      sizeClass.end += bytes;
    }
    // Committing may finish a release, which adds to the spare addresses.
    const index = spare.length - 1;
    const address = spare[index];
    if (!home.range.commit(address, address + bytes, bytes, "check")) return undefined;
    spare.splice(index, 1);
    return { page: home.range.slotAt(address)!.page, home, address };
  }

  /** Gives a frame to the system once some fences have passed. It is then unmapped from every buffer. */
  release({ page: { bytes }, home: { range }, address }: Frame, fences: readonly Fence[]): void {
    range.decommit(address, address + bytes, fences);
    range.pager.releases.add(fences, () => this.#classes.get(bytes)!.spare.push(address));
  }
}

/** A spillable buffer's addresses. It owns none of the frames that are mapped there. */
export class FrameMapping extends Mapping {
  /** Maps a frame in place of any other. No work may be using the address. Returns false if the driver has no memory. */
  point(address: number, { page }: Frame): boolean {
    const slot = this.slotAt(address);
    if (slot?.page === page) return true;
    if (slot !== undefined) this.remove(slot);
    return this.add([{ mapping: this, address, page, owner: false, mapped: false }]);
  }
}
