import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { repeatInto } from "../util/bytes.ts";
import { MiB, roundUp } from "../util/size.ts";
import type { Store } from "./store.ts";

export interface Mapping {
  readonly base: number;
  readonly bytes: number;
  readonly store: Store;
  /** Undefined for pinned host memory, which every GPU reaches. */
  readonly ordinal: number | undefined;
  /** False until the stream reaches an asynchronous allocation, or access to a page is granted. */
  accessible: boolean;
  readOnly?: boolean;
  /** The address space's clock when it was added. */
  since?: number;
  /** Whether other memory was mapped here before. */
  readonly replaces?: boolean;
}

const SPACING = 2 * MiB;
/** Mappings are filed under each stretch of this many addresses that they touch. */
const STRETCH = 128 * MiB;

function* stretchesOf(address: number, bytes: number): Generator<number> {
  for (let stretch = Math.floor(address / STRETCH); stretch * STRETCH < address + bytes; stretch++) yield stretch;
}

/** The addresses that all simulated GPUs and pinned memory share. */
export class AddressSpace {
  /** How many mappings there are. */
  size = 0;
  readonly #byStretch = new Map<number, Mapping[]>();
  // As high as real addresses, and never handed out twice, so that a stale one faults.
  #next = 0x7f00_0000_0000;

  #clock = 0;
  #workQueuedAt = Infinity;

  /** Fresh addresses, with a gap after them that catches overruns. */
  reserve(bytes: number): number {
    const base = roundUp(this.#next, SPACING);
    this.#next = base + roundUp(bytes, SPACING) + SPACING;
    return base;
  }

  /** Makes work fault on an address that was unmapped and mapped again while the work was queued. */
  asOfNow(work: () => void): () => void {
    const queuedAt = this.#clock;
    return () => {
      this.#workQueuedAt = queuedAt;
      try {
        work();
      } finally {
        this.#workQueuedAt = Infinity;
      }
    };
  }

  add(mapping: Mapping): void {
    mapping.since = ++this.#clock;
    this.size++;
    for (const stretch of stretchesOf(mapping.base, mapping.bytes)) {
      this.#byStretch.set(stretch, [...this.#byStretch.get(stretch) ?? [], mapping]);
    }
  }

  remove(mapping: Mapping): void {
    this.size--;
    for (const stretch of stretchesOf(mapping.base, mapping.bytes)) {
      const others = this.#byStretch.get(stretch)!.filter((other) => other !== mapping);
      if (others.length > 0) this.#byStretch.set(stretch, others);
      else this.#byStretch.delete(stretch);
    }
  }

  /** A mapping that overlaps a range. */
  find(address: number, bytes = 1): Mapping | undefined {
    const overlaps = (mapping: Mapping) => mapping.base < address + bytes && address < mapping.base + mapping.bytes;
    for (const stretch of stretchesOf(address, bytes)) {
      const found = this.#byStretch.get(stretch)?.find(overlaps);
      if (found !== undefined) return found;
    }
  }

  /** Whether all of a range is mapped. */
  covers(address: number, bytes: number): boolean {
    for (let at = address; at < address + bytes;) {
      const mapping = this.find(at);
      if (mapping === undefined) return false;
      at = mapping.base + mapping.bytes;
    }
    return true;
  }

  /** Visits a range mapping by mapping, and faults unless GPU `ordinal` may touch all of it. */
  #each(
    access: "read" | "write",
    ordinal: number,
    address: number,
    bytes: number,
    visit: (store: Store, offset: number, done: number, length: number) => void,
  ): void {
    for (let done = 0; done < bytes;) {
      const at = address + done;
      const mapping = this.find(at);
      if (!mapping?.accessible || (mapping.ordinal ?? ordinal) !== ordinal) {
        const message = `Illegal address: 0x${at.toString(16)} is not allocated on simulated GPU ${ordinal}`;
        throw new CudaError(C.cudaErrorIllegalAddress, message);
      }
      if (access === "write" && mapping.readOnly) {
        throw new CudaError(C.cudaErrorIllegalAddress, `Illegal address: 0x${at.toString(16)} is read-only`);
      }
      if (mapping.replaces && mapping.since! > this.#workQueuedAt) {
        throw new CudaError(
          C.cudaErrorIllegalAddress,
          `Illegal address: 0x${at.toString(16)} was remapped under queued work`,
        );
      }
      const length = Math.min(bytes - done, mapping.base + mapping.bytes - at);
      visit(mapping.store, at - mapping.base, done, length);
      done += length;
    }
  }

  read(ordinal: number, address: number, into: Uint8Array): void {
    this.#each(
      "read",
      ordinal,
      address,
      into.length,
      (store, at, done, n) => store.read(at, into.subarray(done, done + n)),
    );
  }

  write(ordinal: number, address: number, data: Uint8Array): void {
    this.#each(
      "write",
      ordinal,
      address,
      data.length,
      (store, at, done, n) => store.write(at, data.subarray(done, done + n)),
    );
  }

  fill(ordinal: number, address: number, bytes: number, byte: number): void {
    this.#each("write", ordinal, address, bytes, (store, at, _, n) => store.fill(at, n, byte));
  }

  repeat(ordinal: number, address: number, bytes: number, pattern: Uint8Array): void {
    if (pattern.every((byte) => byte === pattern[0])) return this.fill(ordinal, address, bytes, pattern[0]);
    const piece = repeatInto(new Uint8Array(Math.min(bytes, MiB)), pattern);
    for (let done = 0; done < bytes; done += MiB) this.write(ordinal, address + done, piece.subarray(0, bytes - done));
  }

  copy(to: number, toOrdinal: number, from: number, fromOrdinal: number, bytes: number): void {
    this.#each("read", fromOrdinal, from, bytes, (source, start, copied, length) => {
      this.#each(
        "write",
        toOrdinal,
        to + copied,
        length,
        (target, at, done, n) => source.copyTo(target, at, start + done, n),
      );
    });
  }
}
