import { checkInteger, checkOptions, checkString, show } from "../util/check.ts";
import type { Stream } from "../device/api.ts";
import { cleanUpEach } from "../util/each.ts";
import { UNIT } from "../heap/block.ts";
import { formatSize, roundUp } from "../util/size.ts";
import { allocateInTurn, type Tenant } from "./allocate_async.ts";
import type { Assembly } from "./assembly.ts";
import { PoolBuffer } from "./buffer/buffer.ts";
import type { Lifetime } from "./buffer/lifetime.ts";
import { parseLimit } from "./options.ts";
import { OutOfMemoryError } from "./out_of_memory.ts";
import type { AllocateAsyncOptions, Budget, BudgetOptions, BudgetStats, DeviceBuffer } from "./types.ts";

type BudgetParts = Pick<
  Assembly,
  | "device"
  | "observers"
  | "laneFor"
  | "request"
  | "possibleRequest"
  | "tryAllocate"
  | "waiters"
  | "shortage"
  | "kind"
  | "closed"
>;

interface Pool<B> {
  allocate(bytes: number, stream?: Stream): B;
  tryAllocate(bytes: number, stream?: Stream): B | null;
}

/** One tenant's share of a pool. It counts live bytes, and sets no memory aside. */
export class PoolBudget<B extends DeviceBuffer> implements Budget<B> {
  readonly #pool: Pool<B>;
  readonly #parts: BudgetParts;
  readonly #name: string;
  readonly #limit: number;
  /** With their handles, since `debug` reports one that is collected as a leak. */
  readonly #live = new Map<Lifetime, DeviceBuffer>();
  readonly #counts = {
    requestedBytes: 0,
    allocatedBytes: 0,
    peakAllocatedBytes: 0,
    allocations: 0,
    failedAllocations: 0,
  };
  readonly #tenant: Tenant = { admits: (bytes) => this.#admits(bytes), accept: (buffer) => this.#accept(buffer) };
  #closed = false;

  constructor(pool: Pool<B>, parts: BudgetParts, options: BudgetOptions) {
    checkOptions("budget()", options, ["limit", "name"]);
    const { limit, name = "" } = options;
    this.#pool = pool;
    this.#parts = parts;
    this.#name = checkString("A budget's name", name);
    this.#limit = parseLimit("A budget's limit", limit, parts.kind.totalBytes);
  }

  allocate(bytes: number, stream?: Stream): B {
    this.#check(bytes, stream);
    try {
      if (!this.#admits(bytes)) throw this.#overLimit(bytes);
      return this.#accept(this.#pool.allocate(bytes, stream));
    } catch (error) {
      throw this.#counted(error);
    }
  }

  tryAllocate(bytes: number, stream?: Stream): B | null {
    this.#check(bytes, stream);
    const admitted = this.#admits(bytes);
    const buffer = admitted ? this.#pool.tryAllocate(bytes, stream) : null;
    if (buffer !== null) return this.#accept(buffer);
    if (!admitted) this.#parts.shortage.failures++;
    this.#counts.failedAllocations++;
    return null;
  }

  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<B> {
    this.#check(bytes, options?.stream);
    try {
      if (roundUp(bytes, UNIT) > this.#limit) throw this.#overLimit(bytes);
      return await allocateInTurn(this.#parts, this.#tenant, bytes, options) as DeviceBuffer as B;
    } catch (error) {
      throw this.#counted(error);
    }
  }

  /** Misuse is reported as such, even when the budget is full. */
  #check(bytes: number, stream: Stream | undefined): void {
    if (this.#closed) throw new TypeError(`The budget${this.#quotedName} is closed`);
    checkInteger("The size in bytes", bytes);
    this.#parts.request(this.#parts.laneFor(stream), 0);
  }

  get #quotedName(): string {
    return this.#name && ` ${show(this.#name)}`;
  }

  #admits(bytes: number): boolean {
    return this.#counts.allocatedBytes + roundUp(bytes, UNIT) <= this.#limit;
  }

  #accept<T extends DeviceBuffer>(buffer: T): T {
    const counts = this.#counts;
    const bytes = buffer.byteLength;
    const rounded = roundUp(bytes, UNIT);
    // One of the pool's handlers may have just closed the budget, or allocated from it.
    if (this.#closed || !this.#admits(bytes)) {
      buffer.free();
      throw this.#closed ? new TypeError(`The budget${this.#quotedName} is closed`) : this.#overLimit(bytes);
    }
    const lifetime = PoolBuffer.lifetimeOf(buffer as DeviceBuffer as PoolBuffer);
    this.#live.set(lifetime, buffer);
    counts.allocations++;
    counts.requestedBytes += bytes;
    counts.peakAllocatedBytes = Math.max(counts.peakAllocatedBytes, counts.allocatedBytes += rounded);
    lifetime.onEnd = () => {
      this.#live.delete(lifetime);
      counts.requestedBytes -= bytes;
      counts.allocatedBytes -= rounded;
      this.#parts.waiters.wake();
    };
    return buffer;
  }

  #counted(error: unknown): unknown {
    if (error instanceof OutOfMemoryError) this.#counts.failedAllocations++;
    return error;
  }

  #overLimit(bytes: number): OutOfMemoryError {
    const { device, observers, shortage } = this.#parts;
    const liveBytes = this.#counts.allocatedBytes;
    const limit = this.#limit;
    const figures = shortage.describe({ bytes, units: roundUp(bytes, UNIT) / UNIT, size: "large" });
    const advice = roundUp(bytes, UNIT) > limit
      ? "The request alone is more than that."
      : "Free some of its buffers, or wait for that with allocateAsync().";
    const message = `Out of memory: cannot allocate ${formatSize(bytes)} (${bytes} bytes).\n` +
      `The cause is the budget${this.#quotedName}, which has ${formatSize(liveBytes)} live of a ${formatSize(limit)} ` +
      `limit. ${advice}`;
    shortage.failures++;
    const error = new OutOfMemoryError(message, { ...figures, reason: "limit", liveBytes, limit, largestFreeBlock: 0 });
    observers.failed(error, device.defaultStream, this.#name);
    return error;
  }

  stats(): BudgetStats {
    const ended = this.#parts.closed && { requestedBytes: 0, allocatedBytes: 0, liveBuffers: 0 };
    return {
      name: this.#name,
      limit: this.#limit,
      ...this.#counts,
      liveBuffers: this.#live.size,
      waitingAllocations: this.#parts.waiters.countFor(this.#tenant),
      ...ended,
    };
  }

  close(): void {
    this.#closed = true;
    const error = new TypeError(`The budget${this.#quotedName} was closed while allocateAsync() was waiting`);
    this.#parts.waiters.rejectAll(error, this.#tenant);
    cleanUpEach([...this.#live.keys()], (lifetime) => {
      lifetime.free();
      lifetime.takenBecause = `its budget${this.#quotedName} was closed`;
    });
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Budget";
  }
}
