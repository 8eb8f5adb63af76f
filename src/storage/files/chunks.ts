// Cuts the parts of a file that are wanted into chunks, each of which is one read or write through one pinned slot.
import { MiB } from "../../util/size.ts";
import type { View } from "../view.ts";

/** Large enough that the calls for a chunk take less time than the bus does, and small enough to pin in 2 ms. */
export const SLOT_BYTES = 4 * MiB;

/** Some bytes of a file, and the GPU memory that is as long. */
export interface Extent {
  readonly fileOffset: number;
  readonly bytes: number;
  /** It is asked only when the memory is needed, so that allocating overlaps reading. */
  view(): View;
}

/** The part of an extent that is in one chunk. */
export interface Piece {
  readonly extent: Extent;
  readonly extentOffset: number;
  readonly slotOffset: number;
  readonly bytes: number;
}

export interface Chunk {
  readonly fileOffset: number;
  bytes: number;
  readonly pieces: Piece[];
}

export function totalBytesOf(extents: readonly Extent[]): number {
  return extents.reduce((sum, { bytes }) => sum + bytes, 0);
}

/** `extents` are in the order of the file. Small ones that adjoin share a chunk. */
export function* chunksOf(extents: readonly Extent[]): Generator<Chunk> {
  let chunk: Chunk | undefined;
  for (const extent of extents) {
    for (let done = 0; done < extent.bytes;) {
      const fileOffset = extent.fileOffset + done;
      if (chunk?.bytes === SLOT_BYTES || (chunk !== undefined && chunk.fileOffset + chunk.bytes !== fileOffset)) {
        yield chunk;
        chunk = undefined;
      }
      chunk ??= { fileOffset, bytes: 0, pieces: [] };
      const bytes = Math.min(extent.bytes - done, SLOT_BYTES - chunk.bytes);
      chunk.pieces.push({ extent, extentOffset: done, slotOffset: chunk.bytes, bytes });
      chunk.bytes += bytes;
      done += bytes;
    }
  }
  if (chunk !== undefined) yield chunk;
}
