// From files to the GPU. Several readers, each on a thread of Deno's, read chunks straight into pinned slots. The slots
// are uploaded in the order of the file, and go round a ring back to the readers.
import { Access } from "../../device/arguments.ts";
import { type Fence, whenReached } from "../../device/timeline.ts";
import type { SlotPool } from "../copies.ts";
import type { PinnedStorage } from "../pinned_storage.ts";
import { type Chunk, chunksOf, type Extent, totalBytesOf } from "./chunks.ts";
import { Reader, type SourceFile } from "./file.ts";
import { bytesOf, Transfer, type TransferSettings } from "./transfer.ts";

/** One thread copies about 4 GB/s out of the page cache, and the bus takes 50. */
const MOST_READERS = 12;
/** A disk needs several requests at once. Beyond that, cores are left for the event loop and the driver. */
const LEAST_READERS = 4;
const SPARE_CORES = 2;
/** The spare ones let the readers go on while one of them is late, and while uploads finish. */
const SPARE_SLOTS = 4;

export interface FileUpload {
  readonly source: SourceFile;
  readonly extents: readonly Extent[];
}

interface Turn {
  readonly slot: PinnedStorage;
  /** Resolves once the slot's upload has been queued, with the end of that. */
  readonly queued: Promise<Fence[]>;
}

/** For a promise that is awaited only later, or not at all if something else fails first. */
function handled<T>(promise: Promise<T>): Promise<T> {
  promise.catch(() => {});
  return promise;
}

function* chunksIn(files: readonly FileUpload[]): Generator<{ source: SourceFile; chunk: Chunk }> {
  for (const { source, extents } of files) for (const chunk of chunksOf(extents)) yield { source, chunk };
}

class Upload {
  readonly #transfer: Transfer;
  readonly #chunks: ReturnType<typeof chunksIn>;
  readonly #readers = Math.max(LEAST_READERS, Math.min(MOST_READERS, navigator.hardwareConcurrency - SPARE_CORES));
  /** The latest use of each slot, oldest first. */
  readonly #ring: Turn[] = [];
  /** The latest chunk to have been given a slot, and to have had its upload queued. */
  #placed: Promise<unknown> = Promise.resolve();
  #queued: Promise<unknown> = Promise.resolve();

  constructor(transfer: Transfer, files: readonly FileUpload[]) {
    this.#transfer = transfer;
    this.#chunks = chunksIn(files);
  }

  /** It settles only once no thread is using a slot. */
  async run(): Promise<void> {
    const readers = await Promise.allSettled(Array.from({ length: this.#readers }, () => this.#readChunks()));
    const [uploads] = await Promise.allSettled([this.#queued]);
    for (const result of [...readers, uploads]) if (result.status === "rejected") throw result.reason;
    for (const { queued } of this.#ring) await whenReached(await queued);
  }

  async #readChunks(): Promise<void> {
    let reader: Reader | undefined;
    async function read(source: SourceFile, chunk: Chunk, slot: PinnedStorage): Promise<void> {
      if (reader?.source !== source) {
        reader?.checkUnchanged();
        reader?.[Symbol.dispose]();
        reader = undefined;
        reader = await Reader.open(source);
      }
      await reader.read(chunk.fileOffset, bytesOf(slot, chunk));
    }
    try {
      // If one reader fails, leaving this loop ends the chunks for all of them.
      for (const { source, chunk } of this.#chunks) {
        const placing = this.#placed.then(() => this.#place(chunk, (slot) => read(source, chunk, slot)));
        this.#placed = placing;
        await (await placing).filled;
      }
      reader?.checkUnchanged();
    } finally {
      reader?.[Symbol.dispose]();
    }
  }

  /** Finds the next chunk a slot, begins its read, and has its upload follow the previous chunk's. */
  async #place(chunk: Chunk, read: (slot: PinnedStorage) => Promise<void>): Promise<{ filled: Promise<void> }> {
    const transfer = this.#transfer;
    const slot = await transfer.addSlot(this.#readers + SPARE_SLOTS) ?? await this.#reuseOldest();
    const filled = handled(read(slot));
    const queued = handled(this.#queued.then(async () => {
      await filled;
      const fences = await transfer.queue(chunk, slot, Access.overwrite);
      transfer.advance(chunk);
      return fences;
    }));
    this.#queued = queued;
    this.#ring.push({ slot, queued });
    return { filled };
  }

  async #reuseOldest(): Promise<PinnedStorage> {
    const { slot, queued } = this.#ring.shift()!;
    await whenReached(await queued);
    return slot;
  }
}

export async function upload(pool: SlotPool, files: readonly FileUpload[], settings: TransferSettings): Promise<void> {
  using transfer = new Transfer(pool, totalBytesOf(files.flatMap(({ extents }) => extents)), settings);
  await new Upload(transfer, files).run();
}
