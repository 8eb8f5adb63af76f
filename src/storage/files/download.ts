// From the GPU to a file. A file takes one writer at a time, so two slots are enough: one is written as the other fills.
import { Access } from "../../device/arguments.ts";
import { type Fence, whenReached } from "../../device/timeline.ts";
import type { SlotPool } from "../copies.ts";
import type { PinnedStorage } from "../pinned_storage.ts";
import { type Chunk, chunksOf, type Extent, totalBytesOf } from "./chunks.ts";
import { replaceFile, writeAll } from "./file.ts";
import { bytesOf, Transfer, type TransferSettings } from "./transfer.ts";

const SLOTS = 2;

export interface FileDownload {
  readonly path: string | URL;
  /** What the file begins with. The extents follow it with no gaps. */
  readonly header?: Uint8Array;
  readonly extents: readonly Extent[];
}

async function writeExtents(file: Deno.FsFile, transfer: Transfer, extents: readonly Extent[]): Promise<void> {
  const queued: { chunk: Chunk; slot: PinnedStorage; copied: Fence[] }[] = [];

  async function writeOldest(): Promise<PinnedStorage> {
    const { chunk, slot, copied } = queued.shift()!;
    await whenReached(copied);
    await writeAll(file, bytesOf(slot, chunk));
    // Closing its pool empties a slot, which would end a write early.
    slot.checkOwner();
    transfer.advance(chunk);
    return slot;
  }

  for (const chunk of chunksOf(extents)) {
    const slot = (queued.length < SLOTS ? await transfer.addSlot() : undefined) ?? await writeOldest();
    queued.push({ chunk, slot, copied: await transfer.queue(chunk, slot, Access.read) });
  }
  while (queued.length > 0) await writeOldest();
}

export async function download(pool: SlotPool, file: FileDownload, settings: TransferSettings): Promise<void> {
  const { path, header = new Uint8Array(), extents } = file;
  using transfer = new Transfer(pool, totalBytesOf(extents), settings);
  await replaceFile(path, async (draft) => {
    await writeAll(draft, header);
    await writeExtents(draft, transfer, extents);
    await draft.syncData();
    settings.signal?.throwIfAborted();
  });
}
