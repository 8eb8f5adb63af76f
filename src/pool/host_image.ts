// The copy on the host of what a sleeping pool must not lose.
import { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import type { GpuStream } from "../device/stream.ts";
import { readStats } from "../observe/stats.ts";
import type { PinnedStorage } from "../storage/pinned_storage.ts";
import { partitionPoint } from "../util/search.ts";
import { formatSize, MiB } from "../util/size.ts";
import type { Slot } from "../vm/mapping.ts";
import type { Span } from "../vm/reserve.ts";
import type { PoolCore } from "./core.ts";

/** Pinning takes about half a millisecond for each MiB, and the event loop stands still meanwhile. */
const PINNED_AT_ONCE = 32 * MiB;

/** A span of one page, and where its copy is. */
interface Part extends Span {
  readonly host: PinnedStorage;
  readonly offset: number;
}

export class HostImage {
  readonly #pool: PoolCore;
  readonly #storages: PinnedStorage[] = [];
  readonly #parts = new Map<Slot, Part[]>();
  #letClose: (() => void) | undefined;

  /** `pool` is of pinned memory. */
  constructor(pool: PoolCore) {
    this.#pool = pool;
    this.#letClose = pool.keepOpen();
  }

  /** Finds host memory for those of `spans` that lie in `slots`. It awaits `pause` whenever it has taken some. */
  async reserve(slots: readonly Slot[], spans: Span[], pause: () => Promise<void>): Promise<void> {
    spans.sort((a, b) => a.address - b.address);
    const wanted = slots.map((slot) => ({ slot, spans: spansWithin(slot, spans) }));
    const total = wanted.flatMap(({ spans }) => spans).reduce((sum, { bytes }) => sum + bytes, 0);
    let left = total;
    let room = 0;
    for (const { slot, spans } of wanted) {
      const parts: Part[] = [];
      for (const span of spans) {
        for (let done = 0; done < span.bytes;) {
          if (room === 0) {
            room = this.#take(left, total);
            await pause();
          }
          const host = this.#storages.at(-1)!;
          const bytes = Math.min(span.bytes - done, room);
          parts.push({ address: span.address + done, bytes, host, offset: host.bytes - room });
          done += bytes;
          room -= bytes;
          left -= bytes;
        }
      }
      this.#parts.set(slot, parts);
    }
  }

  /** Memory that is pinned already is taken in the pieces that it has. Returns how many bytes it took. */
  #take(most: number, total: number): number {
    const { largestFreeBlock } = readStats(this.#pool);
    const bytes = Math.min(most, largestFreeBlock >= MiB ? largestFreeBlock : PINNED_AT_ONCE);
    let storage: PinnedStorage;
    try {
      storage = this.#pool.allocatePinned(bytes);
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
      const need = `sleep() needs ${formatSize(total)} (${total} bytes) of pinned memory in all.`;
      throw new OutOfMemoryError(`${error.message}\n${need} The pool is still awake.`, error);
    }
    this.#storages.push(storage);
    storage.label = "sleeping pool";
    this.#pool.noteLabel(storage);
    // One of that pool's handlers may have just closed the sleeping one.
    if (this.#letClose === undefined) this.discard();
    return bytes;
  }

  /** Queues the copies of some pages, in as few calls as their places allow. */
  copy(slots: readonly Slot[], direction: "out" | "back", stream: GpuStream): void {
    const runs: Part[] = [];
    for (const part of slots.flatMap((slot) => this.#parts.get(slot) ?? [])) {
      const last = runs.at(-1);
      const continues = last?.host === part.host && last.address + last.bytes === part.address &&
        last.offset + last.bytes === part.offset;
      if (continues) runs[runs.length - 1] = { ...last, bytes: last.bytes + part.bytes };
      else runs.push(part);
    }
    for (const { address, bytes, host, offset } of runs) {
      const onHost = host.address + offset;
      const [to, from] = direction === "out" ? [onHost, address] : [address, onHost];
      stream.context.call((driver) => driver.copy(to, from, bytes, stream.handle));
    }
  }

  /** Gives the host memory back. No copy may be running. */
  discard(): void {
    const letClose = this.#letClose;
    this.#letClose = undefined;
    for (const storage of this.#storages.splice(0)) storage.dropHandle();
    letClose?.();
  }
}

/** The pieces of some spans, which are in order, that lie in a slot. */
function spansWithin({ address: start, page }: Slot, spans: readonly Span[]): Span[] {
  const end = start + page.bytes;
  const first = partitionPoint(spans, (span) => span.address + span.bytes <= start);
  return spans.slice(first, partitionPoint(spans, (span) => span.address < end)).map((span) => {
    const address = Math.max(start, span.address);
    return { address, bytes: Math.min(end, span.address + span.bytes) - address };
  });
}
