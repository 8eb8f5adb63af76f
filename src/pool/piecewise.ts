import type { Dedicated } from "../allocator/memory.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import { NONE, UNIT } from "../heap/block.ts";
import type { Usage } from "../heap/usage.ts";
import { type BufferRecord, newRecord } from "../observe/record.ts";
import type { Recorder } from "../observe/recorder.ts";
import type { SnapshotFrame } from "../observe/snapshot_format.ts";
import { BlockStorage } from "../storage/block_storage.ts";
import type { StorageOwner } from "../storage/storage.ts";

export interface PiecewiseOwner extends StorageOwner {
  readonly recorder: Recorder;
  readonly memory: { readonly cache: { readonly usage: Usage } };
}

/** What the program asked for. */
export interface PiecewiseRequest {
  readonly cache: StreamCache;
  readonly bytes: number;
  readonly frames: readonly SnapshotFrame[];
}

/**
 * The storage of a buffer whose pages come and go: a sparse or a spillable one. It counts as one live buffer, but only
 * the pages that it has count as live bytes. Recordings show each of those as an allocation.
 */
export abstract class PiecewiseStorage extends BlockStorage {
  declare readonly owner: PiecewiseOwner;
  readonly record: BufferRecord;
  /** By the page's address in its range. */
  readonly pieces = new Map<number, BufferRecord>();

  constructor(owner: PiecewiseOwner, { cache, bytes, frames }: PiecewiseRequest, address: number) {
    super(cache, NONE, { owner, stream: cache.stream, address, bytes });
    this.record = newRecord(address, bytes, cache.stream.handle, frames);
    owner.memory.cache.usage.add(0, 0, false);
    owner.recorder.piecewise.add(this.record);
  }

  override get pagesMayGo(): boolean {
    return true;
  }

  /** Counts a page as live. The buffer uses `bytes` of it. */
  addPiece(dedicated: Dedicated, address: number, pageBytes: number, bytes: number): void {
    const piece = { ...this.record, address, bytes, freed: false, piece: true };
    this.pieces.set(address, piece);
    dedicated.usedBytes += pageBytes;
    this.owner.memory.cache.usage.resize(pageBytes / UNIT, pageBytes - bytes);
    this.owner.recorder.allocated(piece);
  }

  removePiece(dedicated: Dedicated, address: number, pageBytes: number): void {
    const piece = this.pieces.get(address)!;
    this.pieces.delete(address);
    dedicated.usedBytes -= pageBytes;
    this.owner.memory.cache.usage.resize(-pageBytes / UNIT, piece.bytes - pageBytes);
    this.owner.recorder.freed(piece);
    this.owner.recorder.reusable(piece);
  }

  relabel(): void {
    this.record.label = this.label;
    for (const piece of this.pieces.values()) this.owner.recorder.relabel(piece, this.label);
  }

  /** Stops counting it as a buffer. Its pages stay live until `giveBack`, since a graph may still use them. */
  uncount(): void {
    this.end();
    this.record.freed = true;
    this.owner.recorder.piecewise.delete(this.record);
    this.owner.memory.cache.usage.remove(0, 0, false);
  }

  /** Gives up its pages and its addresses, once its work has finished. It makes no driver call. */
  abstract giveBack(): void;
}
