// From files to the GPU. Each lane reads a chunk straight into its pinned slot, on a thread of Deno's, while the other
// lanes' slots upload. The uploads are queued in the order of the file.
import { Access } from "../../device/arguments.ts";
import type { SlotPool } from "../copies.ts";
import type { PinnedStorage } from "../pinned_storage.ts";
import { type Chunk, chunksOf, type Extent, totalBytesOf } from "./chunks.ts";
import { Reader, type SourceFile } from "./file.ts";
import { bytesOf, handled, Transfer, type TransferSettings } from "./transfer.ts";

/** One thread copies about 4 GB/s out of the page cache, and the bus takes 50. */
const MOST_LANES = 16;

export interface FileUpload {
  readonly source: SourceFile;
  readonly extents: readonly Extent[];
}

class Lane {
  readonly slot: PinnedStorage;
  chunk!: Chunk;
  /** Its chunk's read, which begins once the slot's previous chunk has been uploaded. */
  filled: Promise<unknown> = Promise.resolve();
  copied: Promise<void> = Promise.resolve();
  #reader: Reader | undefined;

  constructor(slot: PinnedStorage) {
    this.slot = slot;
  }

  fill(source: SourceFile, chunk: Chunk): void {
    this.chunk = chunk;
    this.filled = handled(this.#read(source, chunk));
  }

  async #read(source: SourceFile, chunk: Chunk): Promise<void> {
    if (this.#reader?.source !== source) {
      this.closeFile();
      this.#reader = await Reader.open(source);
    }
    await this.copied;
    await this.#reader.read(chunk.fileOffset, bytesOf(this.slot, chunk));
  }

  closeFile(): void {
    this.#reader?.[Symbol.dispose]();
    this.#reader = undefined;
  }
}

export async function upload(pool: SlotPool, files: readonly FileUpload[], settings: TransferSettings): Promise<void> {
  using transfer = new Transfer(pool, totalBytesOf(files.flatMap(({ extents }) => extents)), settings);
  /** The one that has been reading longest comes first. */
  const lanes: Lane[] = [];

  async function uploadOldest(): Promise<Lane> {
    const [lane] = lanes;
    await lane.filled;
    lane.copied = (await transfer.queue(lane.chunk, lane.slot, Access.overwrite)).copied;
    transfer.advance(lane.chunk);
    return lanes.shift()!;
  }

  try {
    for (const { source, extents } of files) {
      for (const chunk of chunksOf(extents)) {
        const slot = await transfer.addSlot(MOST_LANES);
        const lane = slot === undefined ? await uploadOldest() : new Lane(slot);
        lanes.push(lane);
        lane.fill(source, chunk);
      }
    }
    for (let left = lanes.length; left > 0; left--) lanes.push(await uploadOldest());
    await Promise.all(lanes.map(({ copied }) => copied));
  } finally {
    await Promise.allSettled(lanes.map(({ filled }) => filled));
    for (const lane of lanes) lane.closeFile();
  }
}
