// Continuous batching: sequences join and leave between steps, and each step runs one token of all that have a slot.
// A prompt goes through the same steps, with its own next token in place of the model's.
import type { DeviceBuffer } from "@gpupool/cuda";
import type { KvCache } from "./kv_cache.ts";
import { LOGITS_BYTES } from "./model.ts";
import type { Network, Row } from "./network.ts";
import type { PrefixCache, Prompt } from "./prefix_cache.ts";

export interface Job extends Prompt {
  /** How many tokens to generate. */
  readonly count: number;
  readonly signal: AbortSignal;
}

interface Sequence {
  readonly job: Job;
  readonly logits: DeviceBuffer;
  readonly generated: number[];
  readonly result: PromiseWithResolvers<number[]>;
}

interface Running extends Sequence {
  readonly slot: number;
  /** How many of its tokens are in the key-value cache. */
  position: number;
}

export class Batcher {
  /** How many steps have run, by batch size. */
  readonly steps = new Map<number, number>();
  readonly #network: Network;
  readonly #kv: KvCache;
  readonly #prefixes: PrefixCache;
  readonly #waiting = new Set<Sequence>();
  readonly #running = new Set<Running>();
  #looping = false;

  constructor(network: Network, kv: KvCache, prefixes: PrefixCache) {
    this.#network = network;
    this.#kv = kv;
    this.#prefixes = prefixes;
  }

  /** Resolves with the job's tokens, and queues their logits into `logits`, which must stay live until it settles. */
  generate(job: Job, logits: DeviceBuffer): Promise<number[]> {
    const result = Promise.withResolvers<number[]>();
    this.#waiting.add({ job, logits, generated: [], result });
    if (!this.#looping) this.#loop();
    return result.promise;
  }

  async #loop(): Promise<void> {
    this.#looping = true;
    try {
      while (this.#waiting.size + this.#running.size > 0) {
        this.#drop(({ job }) => job.signal.aborted, ({ job }) => job.signal.reason);
        this.#admit();
        if (this.#running.size > 0) await this.#step([...this.#running]);
        // A quick step's promise may resolve without a turn of the event loop, which new requests need to get in.
        await new Promise((resolve) => setImmediate(resolve));
      }
    } catch (error) {
      this.#drop(() => true, () => error);
    } finally {
      this.#looping = false;
    }
  }

  /** First come, first served. */
  #admit(): void {
    for (const sequence of this.#waiting) {
      const slot = this.#kv.acquire();
      if (slot === undefined) return;
      const running: Running = { ...sequence, slot, position: 0 };
      this.#waiting.delete(sequence);
      this.#running.add(running);
      running.position = this.#prefixes.restore(sequence.job, slot);
    }
  }

  async #step(batch: Running[]): Promise<void> {
    const next = await this.#network.step(batch.map(rowOf));
    this.steps.set(batch.length, (this.steps.get(batch.length) ?? 0) + 1);
    for (const [row, sequence] of batch.entries()) {
      const { job, generated } = sequence;
      if (++sequence.position < job.prompt.length) continue;
      if (generated.length === 0) this.#prefixes.save(job, sequence.slot);
      this.#network.copyLogits(row, sequence.logits, generated.length * LOGITS_BYTES);
      if (generated.push(next[row]) < job.count) continue;
      this.#remove(sequence);
      sequence.result.resolve(generated);
    }
  }

  #drop(unwanted: (sequence: Sequence) => boolean, reason: (sequence: Sequence) => unknown): void {
    for (const sequence of [...this.#waiting, ...this.#running].filter(unwanted)) {
      this.#remove(sequence);
      sequence.result.reject(reason(sequence));
    }
  }

  #remove(sequence: Sequence | Running): void {
    if ("slot" in sequence) {
      this.#running.delete(sequence);
      this.#kv.release(sequence.slot);
    } else this.#waiting.delete(sequence);
  }
}

function rowOf({ job: { prompt }, generated, position, slot }: Running): Row {
  return { token: position < prompt.length ? prompt[position] : generated[position - prompt.length], position, slot };
}
