// From files to the GPU. Several readers, each on a thread of Deno's, read chunks straight into pinned slots. A reader
// puts each slot into a ring, to be uploaded once full and in the order of the files, as buffers that spill need. It
// then goes on with the slot that has been there longest.
import { Access } from "../../device/arguments.ts";
import { type Fence, whenReached } from "../../device/timeline.ts";
import type { SlotPool } from "../copies.ts";
import type { PinnedStorage } from "../pinned_storage.ts";
import { type Chunk, chunksOf, type Extent, totalBytesOf } from "./chunks.ts";
import { Reader, type SourceFile } from "./file.ts";
import { bytesOf, Transfer, type TransferSettings } from "./transfer.ts";

/** One thread copies about 4 GB/s out of the page cache, and the bus takes 50. */
const MOST_READERS = 16;
/** A disk needs several requests at once. Beyond that, a core is left for the event loop. */
const LEAST_READERS = 4;
const SPARE_CORES = 1;
/** Spare slots let the readers go on while uploads finish. */
const SPARE_SLOTS = 4;

export interface FileUpload {
  readonly source: SourceFile;
  readonly extents: readonly Extent[];
}

interface RingEntry {
  readonly slot: PinnedStorage;
  /** Resolves once the slot's upload has been queued, with the end of that. */
  readonly queued: Promise<Fence[]>;
}

interface SourceChunk {
  readonly source: SourceFile;
  readonly chunk: Chunk;
}

function* chunksIn(files: readonly FileUpload[]): Generator<SourceChunk, undefined> {
  for (const { source, extents } of files) for (const chunk of chunksOf(extents)) yield { source, chunk };
}

class Upload {
  readonly #transfer: Transfer;
  readonly #chunks: Generator<SourceChunk, undefined>;
  /** Undefined once every chunk has been begun, or anything has failed. */
  #next: SourceChunk | undefined;
  #onChunk: (() => void) | undefined;
  /** The slots that no reader has, oldest first. */
  readonly #ring: RingEntry[] = [];
  /** The latest upload to be queued. */
  #queued: Promise<unknown> = Promise.resolve();

  constructor(transfer: Transfer, files: readonly FileUpload[]) {
    this.#transfer = transfer;
    this.#chunks = chunksIn(files);
    this.#next = this.#chunks.next().value;
  }

  /** It settles only once no thread is using a slot. */
  async run(): Promise<void> {
    const readers: Promise<void>[] = [];
    const results = await Promise.allSettled([this.#stopOnFailure(this.#pinSlots(readers))]);
    results.push(...await Promise.allSettled(readers));
    const [uploads] = await Promise.allSettled([this.#queued]);
    for (const result of [...results, uploads]) if (result.status === "rejected") throw result.reason;
    for (const { queued } of this.#ring) await whenReached(await queued);
  }

  #moveOnTo(next: SourceChunk | undefined): void {
    this.#next = next;
    this.#onChunk?.();
  }

  /** If a step fails, no more chunks are begun. Its error is thrown later. */
  #stopOnFailure<T>(step: Promise<T>): Promise<T> {
    step.catch(() => this.#moveOnTo(undefined));
    return step;
  }

  /** Pinning takes milliseconds, so each reader starts as soon as it has a slot. */
  async #pinSlots(readers: Promise<void>[]): Promise<void> {
    const most = Math.max(LEAST_READERS, Math.min(MOST_READERS, navigator.hardwareConcurrency - SPARE_CORES));
    for (let slots = 0; slots < most + SPARE_SLOTS && this.#next !== undefined;) {
      const slot = await this.#transfer.addSlot();
      if (slot === undefined) {
        // Other transfers have the rest, so it looks again after each chunk.
        if (this.#next !== undefined) await new Promise<void>((resolve) => this.#onChunk = resolve);
      } else if (slots++ < most) readers.push(this.#stopOnFailure(this.#readChunks(slot)));
      else this.#ring.unshift({ slot, queued: Promise.resolve([]) });
    }
  }

  async #readChunks(firstSlot: PinnedStorage): Promise<void> {
    let reader: Reader | undefined;
    async function read({ source, chunk }: SourceChunk, slot: PinnedStorage): Promise<void> {
      if (reader?.source !== source) {
        reader?.checkUnchanged();
        reader?.[Symbol.dispose]();
        reader = undefined;
        reader = await Reader.open(source);
      }
      await reader.read(chunk.fileOffset, bytesOf(slot, chunk));
    }
    try {
      for (let slot = firstSlot; this.#next !== undefined; slot = await this.#takeOldest()) {
        const current = this.#next;
        this.#moveOnTo(this.#chunks.next().value);
        const filled = this.#stopOnFailure(read(current, slot));
        this.#upload(current.chunk, slot, filled);
        await filled;
      }
      reader?.checkUnchanged();
    } finally {
      reader?.[Symbol.dispose]();
    }
  }

  #upload(chunk: Chunk, slot: PinnedStorage, filled: Promise<void>): void {
    const queued = this.#stopOnFailure(this.#queued.then(async () => {
      await filled;
      const fences = await this.#transfer.queue(chunk, slot, Access.overwrite);
      this.#transfer.advance(chunk);
      return fences;
    }));
    this.#queued = queued;
    this.#ring.push({ slot, queued });
  }

  /** The ring is never empty here, since each reader puts a slot in before it takes one. */
  async #takeOldest(): Promise<PinnedStorage> {
    const { slot, queued } = this.#ring.shift()!;
    await whenReached(await queued);
    return slot;
  }
}

export async function upload(pool: SlotPool, files: readonly FileUpload[], settings: TransferSettings): Promise<void> {
  using transfer = new Transfer(pool, totalBytesOf(files.flatMap(({ extents }) => extents)), settings);
  await new Upload(transfer, files).run();
}
