// The copy on the host of what a sleeping pool must not lose.
import type { GpuStream } from "../../device/stream.ts";
import { partitionPoint } from "../../util/search.ts";
import { formatSize, MiB } from "../../util/size.ts";
import { PoolBuffer } from "../buffer/buffer.ts";
import type { PinnedLifetime } from "../buffer/pinned_lifetime.ts";
import type { Page, Slot } from "../growth/pages/mapping.ts";
import type { Span } from "../growth/reserve.ts";
import { OutOfMemoryError } from "../out_of_memory.ts";
import type { DeviceBuffer } from "../types.ts";

/** Pinning takes about half a millisecond for each MiB, and the event loop stands still meanwhile. */
const PINNED_AT_ONCE = 32 * MiB;

/** A pool of pinned memory. */
export interface HostMemory {
  allocate(bytes: number): DeviceBuffer;
  stats(): { largestFreeBlock: number };
}

/** A span of one page, and where its copy is. */
interface Part extends Span {
  readonly host: PinnedLifetime;
  readonly offset: number;
}

export class Image {
  readonly #buffers: PoolBuffer[] = [];
  readonly #parts = new Map<Page, Part[]>();
  #discarded = false;

  /** Finds host memory for those of `spans` that lie in `slots`. It awaits `pause` whenever it has taken some. */
  async reserve(memory: HostMemory, slots: readonly Slot[], spans: Span[], pause: () => Promise<void>): Promise<void> {
    const within = spanFinder(spans);
    const wanted = slots.map((slot) => ({ page: slot.page, spans: within(slot) }));
    let left = wanted.flatMap(({ spans }) => spans).reduce((sum, { bytes }) => sum + bytes, 0);
    let host: PinnedLifetime | undefined;
    let offset = 0;
    const total = left;
    for (const { page, spans } of wanted) {
      const parts: Part[] = [];
      for (let { address, bytes: missing } of spans) {
        while (missing > 0) {
          if (host === undefined || offset === host.bytes) {
            [host, offset] = [this.#take(memory, left, total), 0];
            await pause();
          }
          const bytes = Math.min(missing, host.bytes - offset);
          parts.push({ address, bytes, host, offset });
          [address, offset, missing, left] = [address + bytes, offset + bytes, missing - bytes, left - bytes];
        }
      }
      this.#parts.set(page, parts);
    }
  }

  /** Memory that is pinned already is taken in the pieces that it has. */
  #take(memory: HostMemory, most: number, total: number): PinnedLifetime {
    const { largestFreeBlock } = memory.stats();
    const piece = largestFreeBlock >= MiB ? largestFreeBlock : PINNED_AT_ONCE;
    let buffer: PoolBuffer;
    try {
      buffer = memory.allocate(Math.min(most, piece)) as PoolBuffer;
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
      const need = `sleep() needs ${
        formatSize(total)
      } (${total} bytes) of pinned memory in all. The pool is still awake.`;
      throw new OutOfMemoryError(`${error.message}\n${need}`, error);
    }
    this.#buffers.push(buffer);
    buffer.label = "sleeping pool";
    // One of that pool's handlers may have just closed the sleeping one.
    if (this.#discarded) this.discard();
    return PoolBuffer.lifetimeOf(buffer) as PinnedLifetime;
  }

  /** Whether its memory has gone, because the pool that gave it was closed. */
  get lost(): boolean {
    return this.#buffers.some((buffer) => PoolBuffer.lifetimeOf(buffer).poolClosed);
  }

  /** Queues the copies of some pages, in as few calls as their places allow. */
  copy(slots: readonly Slot[], direction: "out" | "back", stream: GpuStream): void {
    const runs: Part[] = [];
    for (const part of slots.flatMap((slot) => slot.owner && this.#parts.get(slot.page) || [])) {
      const last = runs.at(-1);
      const continues = last?.host === part.host && last.address + last.bytes === part.address &&
        last.offset + last.bytes === part.offset;
      if (continues) runs[runs.length - 1] = { ...last, bytes: last.bytes + part.bytes };
      else runs.push(part);
    }
    for (const { address, bytes, host, offset } of runs) {
      host.checkLive();
      const onHost = host.noteUse(stream) + offset;
      const [to, from] = direction === "out" ? [onHost, address] : [address, onHost];
      stream.context.call((driver) => driver.copy(to, from, bytes, stream.handle));
    }
  }

  /** Gives the host memory back. No copy may be running. */
  discard(): void {
    this.#discarded = true;
    for (const buffer of this.#buffers.splice(0)) {
      (PoolBuffer.lifetimeOf(buffer) as PinnedLifetime).forgetStreams();
      buffer.free();
    }
  }
}

/** Returns a search for the pieces of `spans` that lie in a slot. */
function spanFinder(spans: Span[]): (slot: Slot) => Span[] {
  spans.sort((a, b) => a.address - b.address);
  return ({ address: start, page }) => {
    const end = start + page.bytes;
    const pieces: Span[] = [];
    let at = partitionPoint(spans, (span) => span.address + span.bytes <= start);
    for (; at < spans.length && spans[at].address < end; at++) {
      const address = Math.max(start, spans[at].address);
      pieces.push({ address, bytes: Math.min(end, spans[at].address + spans[at].bytes) - address });
    }
    return pieces;
  };
}
