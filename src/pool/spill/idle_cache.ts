import type { PoolMemory } from "../../allocator/memory.ts";

/**
 * Shares a full pool between spillable buffers and the cache. Idle memory is better spent on frames, unless a plain
 * request soon has to evict to get it back, as each layer's activations would. So the cache keeps what it has bought back.
 */
export class IdleCache {
  readonly #memory: PoolMemory;
  #takenBytes = 0;
  #keptBytes = 0;
  #allocations = 0;

  constructor(memory: PoolMemory) {
    this.#memory = memory;
  }

  /** Makes room for up to `bytes` of frames, and waits for nothing. */
  take(bytes: number): void {
    const { reserve, resource, context } = this.#memory;
    const held = () => reserve.bytes + resource.cachedBytes;
    const before = held();
    const wanted = Math.min(bytes, this.#memory.eventualBytes() + resource.cachedBytes - this.#keptBytes);
    if (wanted <= 0 || (resource.releaseBlocks && context.capture !== undefined)) return;
    this.#memory.trimFinished(Math.max(0, before - wanted));
    this.#takenBytes += Math.max(0, before - held());
  }

  /** A plain request has evicted this much. */
  noteEviction(bytes: number): void {
    const boughtBack = Math.min(bytes, this.#takenBytes);
    this.#takenBytes -= boughtBack;
    this.#keptBytes += boughtBack;
  }

  /** The spillable buffers have all had about one turn. */
  endCycle(): void {
    const { allocations } = this.#memory.cache.usage;
    if (allocations === this.#allocations) this.#keptBytes = this.#takenBytes = 0;
    this.#allocations = allocations;
  }
}
