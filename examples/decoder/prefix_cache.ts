// The keys and values of recent prompts, so that a prompt which starts the same way skips those steps. It lives in
// whatever memory is spare: it takes that with tryAllocate, and gives it back when the pool calls onPressure.
import type { DeviceBuffer, MemoryPool } from "@gpupool/cuda";
import type { KvCache } from "./kv_cache.ts";
import { POSITION_BYTES } from "./model.ts";

/** Shorter prefixes save too little to be worth an entry. */
const SHORTEST = 16;

export interface Prompt {
  /** Tenants share no entries, or one could tell from a quick answer what another had asked. */
  readonly tenant: string;
  readonly prompt: Uint8Array;
}

interface Entry extends Prompt {
  readonly buffer: DeviceBuffer;
}

/**
 * The entries are the pool's, and not charged to budgets: a budget that is full does not call onPressure, so its
 * requests would wait behind its own cache.
 */
export class PrefixCache implements Disposable {
  hits = 0;
  evictions = 0;
  readonly #pool: MemoryPool;
  readonly #kv: KvCache;
  /** The least recently used comes first. */
  readonly #entries = new Set<Entry>();

  constructor(pool: MemoryPool, kv: KvCache) {
    this.#pool = pool;
    this.#kv = kv;
  }

  /** Copies the longest known start of a prompt into a slot, and returns its length in tokens. */
  restore(wanted: Prompt, slot: number): number {
    const match = this.#longestMatch(wanted);
    if (match === undefined) return 0;
    // The last token has to be run, for its logits.
    const { entry } = match;
    const length = Math.min(match.length, wanted.prompt.length - 1);
    using target = this.#kv.start(slot, length);
    target.copyFrom(entry.buffer, { byteLength: length * POSITION_BYTES });
    this.#entries.delete(entry);
    this.#entries.add(entry);
    this.hits++;
    return length;
  }

  /** Keeps a copy of a prompt that a slot has just been through, if there is room. */
  save({ tenant, prompt }: Prompt, slot: number): void {
    if (prompt.length < SHORTEST || this.#longestMatch({ tenant, prompt })?.length === prompt.length) return;
    using source = this.#kv.start(slot, prompt.length);
    let buffer = this.#pool.tryAllocate(source.byteLength, source.stream);
    // tryAllocate calls no handler, so making a new entry replace old ones is up to the cache.
    while (buffer === null && this.#entries.size > 0) {
      this.evict(source.byteLength);
      buffer = this.#pool.tryAllocate(source.byteLength, source.stream);
    }
    if (buffer === null) return;
    buffer.label = "prefix cache";
    buffer.copyFrom(source);
    this.#entries.add({ tenant, prompt, buffer });
  }

  /** Frees the oldest entries, `bytes` of them if it has that much. Copies that are still queued are safe. */
  evict(bytes: number): void {
    for (const entry of this.#entries) {
      bytes -= entry.buffer.byteLength;
      entry.buffer.free();
      this.#entries.delete(entry);
      this.evictions++;
      if (bytes <= 0) return;
    }
  }

  #longestMatch({ tenant, prompt }: Prompt): { entry: Entry; length: number } | undefined {
    let best: { entry: Entry; length: number } | undefined;
    for (const entry of this.#entries) {
      if (entry.tenant !== tenant) continue;
      let length = 0;
      while (length < prompt.length && prompt[length] === entry.prompt[length]) length++;
      if (length >= SHORTEST && length > (best?.length ?? 0)) best = { entry, length };
    }
    return best;
  }

  [Symbol.dispose](): void {
    this.evict(Infinity);
  }
}
