// The keys and values of the running sequences: a slot for each, side by side in one resizable buffer.
import { type DeviceBuffer, type MemoryPool, OutOfMemoryError, type ResizableBuffer, type Stream } from "@gpupool/cuda";
import { CONTEXT, POSITION_BYTES } from "./model.ts";

const SLOT_BYTES = CONTEXT * POSITION_BYTES;

/**
 * It starts with one slot, and grows as more sequences run at once. Its address never changes, so the graphs that were
 * captured with it stay valid. It keeps the size that it reaches, since it cannot shrink while those graphs are open.
 */
export class KvCache implements Disposable {
  readonly buffer: ResizableBuffer;
  readonly #freeSlots: number[] = [0];
  /** Once growing has failed, it is not tried at every step: each try empties the prefix cache. */
  #refused = false;

  constructor(pool: MemoryPool, stream: Stream, maxSlots: number) {
    this.buffer = pool.allocateResizable(SLOT_BYTES, { maxByteLength: maxSlots * SLOT_BYTES, stream });
    this.buffer.label = "key-value cache";
  }

  /** A slot, or undefined if the sequence has to wait for another to finish. */
  acquire(): number | undefined {
    return this.#freeSlots.pop() ?? this.#grow();
  }

  release(slot: number): void {
    this.#freeSlots.push(slot);
    this.#refused = false;
  }

  /** The keys and values of a slot's first `positions` tokens. */
  start(slot: number, positions: number): DeviceBuffer {
    return this.buffer.subarray(slot * SLOT_BYTES, slot * SLOT_BYTES + positions * POSITION_BYTES);
  }

  #grow(): number | undefined {
    const { byteLength, maxByteLength } = this.buffer;
    if (this.#refused || byteLength === maxByteLength) return undefined;
    try {
      // Near the limit this calls the pool's onPressure, so cached prefixes give way to running sequences.
      this.buffer.resize(byteLength + SLOT_BYTES);
      return byteLength / SLOT_BYTES;
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
      this.#refused = true;
      return undefined;
    }
  }

  [Symbol.dispose](): void {
    this.buffer.free();
  }
}
