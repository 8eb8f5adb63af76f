// Owns the pool, and decides who may use it and when: the tenants' budgets, and sleeping.
import { type Budget, type Device, MemoryPool, OutOfMemoryError, type Stream } from "@gpupool/cuda";
import { Batcher, type Job } from "./batcher.ts";
import { KvCache } from "./kv_cache.ts";
import { LOGITS_BYTES, VOCABULARY } from "./model.ts";
import { MAX_BATCH, Network, type NetworkParts } from "./network.ts";
import { PrefixCache } from "./prefix_cache.ts";
import { Refusal } from "./refusal.ts";
import { loadWeights, uploadWeights, type Weights } from "./weights.ts";

export interface ServiceOptions {
  /** The weights themselves, or the path of a safetensors file of them. */
  readonly weights: Int8Array | string;
  /** Hears how much of that file has been loaded. */
  readonly onProgress?: (done: number, total: number) => void;
  /** The pool's limit. At least 6 MiB: a page each for small buffers, graphs and the key-value cache. Stages need one more. */
  readonly limit: number | string;
  /** What one tenant's requests may hold at once. Each holds 1 KiB of logits for every token that it asks for. */
  readonly tenantLimit: number | string;
  /** Clients choose the names, and each name costs a budget and a set of metrics. */
  readonly maxTenants: number;
}

export interface Completion {
  readonly tokens: number[];
  /** How far each token's logit was ahead of the next best. */
  readonly margins: number[];
}

export class Service implements Disposable {
  readonly pool: MemoryPool;
  readonly weights: Weights;
  readonly prefixes: PrefixCache;
  readonly batcher: Batcher;
  readonly budgets = new Map<string, Budget>();
  readonly inFlight = new Set<Promise<Completion>>();
  /** False from when a sleep begins to wait for the requests in flight, until the pool has woken. */
  accepting = true;
  /** Requests whose clients left before the answer. */
  abandoned = 0;
  readonly #options: ServiceOptions;
  readonly #stream: Stream;
  readonly #kv: KvCache;
  readonly #network: Network;
  readonly #owned: DisposableStack;
  #lastTransition: Promise<unknown> = Promise.resolve();

  static async open(device: Device, options: ServiceOptions): Promise<Service> {
    const { weights: source, limit, onProgress } = options;
    using owned = new DisposableStack();
    let service: Service | undefined = undefined;
    const stream = owned.use(device.createStream());
    const pool = owned.use(
      // Only this backend can sleep.
      new MemoryPool(device, { backend: "expandable", limit, onPressure: (bytes) => service?.prefixes.evict(bytes) }),
    );
    const weights = owned.use(
      typeof source === "string"
        ? await loadWeights(pool, stream, source, onProgress)
        : uploadWeights(pool, stream, source),
    );
    const kv = owned.use(new KvCache(pool, stream, MAX_BATCH));
    return service = new Service({ device, pool, stream, weights, cache: kv.buffer }, kv, options, owned);
  }

  private constructor(parts: NetworkParts, kv: KvCache, options: ServiceOptions, owned: DisposableStack) {
    this.pool = parts.pool;
    this.weights = parts.weights;
    this.#options = options;
    this.#stream = parts.stream;
    this.#kv = kv;
    this.#network = owned.use(new Network(parts));
    this.prefixes = owned.use(new PrefixCache(parts.pool, kv));
    this.batcher = new Batcher(this.#network, kv, this.prefixes);
    this.#owned = owned.move();
  }

  async complete(job: Job): Promise<Completion> {
    if (!this.accepting) throw new Refusal(503, "The model is asleep: POST /wake first");
    const completion = this.#run(job, this.#budgetOf(job.tenant));
    this.inFlight.add(completion);
    try {
      return await completion;
    } catch (error) {
      if (job.signal.aborted) this.abandoned++;
      // A request that merely has to wait for memory does not end up here.
      if (!(error instanceof OutOfMemoryError)) throw error;
      throw new Refusal(413, `The logits of ${job.count} tokens can never fit. ${error.message}`);
    } finally {
      this.inFlight.delete(completion);
    }
  }

  async #run(job: Job, budget: Budget): Promise<Completion> {
    // A tenant at its cap waits here, behind only its own requests, and takes no slot meanwhile. A request allocates
    // once, so none can hold memory while it waits for more.
    using logits = await budget.allocateAsync(job.count * LOGITS_BYTES, { stream: this.#stream, signal: job.signal });
    logits.label = "requests";
    const tokens = await this.batcher.generate(job, logits);
    return { tokens, margins: marginsOf(tokens, await logits.readAsync(new Int32Array(job.count * VOCABULARY))) };
  }

  #budgetOf(name: string): Budget {
    const { budgets } = this;
    const { tenantLimit, maxTenants } = this.#options;
    if (!budgets.has(name)) {
      if (budgets.size >= maxTenants) {
        throw new Refusal(429, `Cannot add the tenant ${JSON.stringify(name)}: there are ${maxTenants} already`);
      }
      budgets.set(name, this.pool.budget({ name, limit: tenantLimit }));
    }
    return budgets.get(name)!;
  }

  /** Turns new requests away, lets those in flight finish, and then gives the GPU all the memory back. */
  sleep(): Promise<void> {
    return this.#inTurn(async () => {
      if (this.pool.asleep) return;
      this.accepting = false;
      await Promise.allSettled(this.inFlight);
      // No sequence is running, so only the weights and the cached prefixes are worth a copy on the host.
      await this.pool.sleep({ discard: [this.#kv.buffer, ...this.#network.scratch] });
    });
  }

  /** Every address is as it was, so nothing has to be loaded or captured again. */
  wake(): Promise<void> {
    return this.#inTurn(async () => {
      try {
        await this.pool.wake();
      } catch (error) {
        throw error instanceof OutOfMemoryError ? new Refusal(503, error.message) : error;
      }
    });
  }

  /** Otherwise a wake could overtake a sleep that is still waiting for requests, and be undone by it. */
  #inTurn(transition: () => Promise<void>): Promise<void> {
    const done = this.#lastTransition.then(transition).finally(() => this.accepting = !this.pool.asleep);
    this.#lastTransition = done.catch(() => {});
    return done;
  }

  [Symbol.dispose](): void {
    for (const budget of this.budgets.values()) budget.close();
    this.#owned.dispose();
  }
}

function marginsOf(tokens: number[], logits: Int32Array): number[] {
  return tokens.map((token, i) => {
    const row = logits.subarray(i * VOCABULARY, (i + 1) * VOCABULARY);
    return row[token] - Math.max(...row.filter((_, other) => other !== token));
  });
}
