// What moving bytes from a file and to one have in common: the pinned slots, the copies and the progress.
import { Access } from "../../device/arguments.ts";
import type { Evictable } from "../../device/residency.ts";
import type { Fence } from "../../device/timeline.ts";
import { checkFunction, checkSignal } from "../../util/check.ts";
import { nextTurn } from "../../util/turn.ts";
import type { ProgressOptions } from "../api.ts";
import type { SlotPool } from "../copies.ts";
import type { PinnedStorage } from "../pinned_storage.ts";
import { type Chunk, type Piece, SLOT_BYTES } from "./chunks.ts";

/** Copies are queued for no longer than this before the event loop gets a turn. */
const TURN_MS = 2;

export interface TransferSettings extends ProgressOptions {
  /** As the program has named it. Default: each buffer's own. */
  readonly stream?: unknown;
}

export function checkProgressOptions({ signal, onProgress }: ProgressOptions): void {
  checkSignal(signal);
  checkFunction("onProgress", onProgress);
  signal?.throwIfAborted();
}

export class Transfer implements Disposable {
  readonly #pool: SlotPool;
  readonly #settings: TransferSettings;
  readonly #totalBytes: number;
  readonly #slots: PinnedStorage[] = [];
  /** Another thread may be filling a slot, so their memory has to outlast a close. */
  readonly #giveBack: () => void;
  #doneBytes = 0;
  #lastTurn = -Infinity;

  /** The spillable buffer that the copies have reached. Only that one has to be on the GPU. */
  #resident: Evictable | undefined;
  #unpin: (() => void) | undefined;

  constructor(pool: SlotPool, totalBytes: number, settings: TransferSettings) {
    this.#pool = pool;
    this.#totalBytes = totalBytes;
    this.#settings = settings;
    this.#giveBack = pool.borrow();
  }

  /** Another slot, if there is one. All transfers share a limit, and only the first is waited for. */
  async addSlot(): Promise<PinnedStorage | undefined> {
    // Pinning blocks for milliseconds, so the event loop goes first.
    await nextTurn();
    const { signal } = this.#settings;
    signal?.throwIfAborted();
    const slot = this.#slots.length === 0
      ? await this.#pool.awaitPinned(SLOT_BYTES, signal)
      : this.#pool.tryPinned(SLOT_BYTES);
    if (slot !== undefined) this.#slots.push(slot);
    return slot;
  }

  /** Queues a chunk's copies, and returns their end. */
  async queue(chunk: Chunk, slot: PinnedStorage, access: Access): Promise<Fence[]> {
    for (const piece of chunk.pieces) {
      if (performance.now() - this.#lastTurn > TURN_MS) {
        await nextTurn();
        this.#lastTurn = performance.now();
      }
      this.#settings.signal?.throwIfAborted();
      const { evictable } = piece.extent.view().storage;
      if (evictable !== this.#resident) await this.#keepResident(evictable);
      this.#copy(piece, slot, access);
    }
    return slot.fences().map(({ timeline, value }) => ({ timeline, value: timeline.signal(value) }));
  }

  async #keepResident(evictable: Evictable | undefined): Promise<void> {
    this.#unpin?.();
    this.#unpin = undefined;
    this.#resident = evictable;
    this.#unpin = await evictable?.pinGradually(this.#settings.signal);
  }

  /** `access` is what it does to the GPU's side. */
  #copy({ extent, extentOffset, slotOffset, bytes }: Piece, slot: PinnedStorage, access: Access): void {
    const view = extent.view();
    const { storage } = view;
    const start = view.start + extentOffset;
    view.checkLive();
    slot.checkOwner();
    storage.checkBacked?.(start, start + bytes);
    const stream = storage.stream.resolve(this.#settings.stream);
    const toGpu = access === Access.overwrite;
    const [onGpu, onHost] = stream.noteUses(() => [
      storage.useForTransfer(stream, access, start, start + bytes),
      slot.use(stream, toGpu ? Access.read : Access.overwrite, slotOffset, slotOffset + bytes),
    ]);
    const [to, from] = toGpu ? [onGpu, onHost] : [onHost, onGpu];
    stream.context.call((driver) => driver.copy(to, from, bytes, stream.handle));
  }

  /** Tells the program of a chunk that is done. */
  advance({ bytes }: Chunk): void {
    const { onProgress, signal } = this.#settings;
    this.#doneBytes += bytes;
    onProgress?.(this.#doneBytes, this.#totalBytes);
    signal?.throwIfAborted();
  }

  /** No read or write of a file may still be using a slot. */
  [Symbol.dispose](): void {
    this.#unpin?.();
    try {
      for (const slot of this.#slots) slot.dropHandle();
    } finally {
      this.#giveBack();
    }
  }
}

export function bytesOf(slot: PinnedStorage, { bytes }: Chunk): Uint8Array {
  slot.checkOwner();
  return new Uint8Array(slot.memory(), 0, bytes);
}
