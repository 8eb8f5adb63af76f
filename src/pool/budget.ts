import { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import type { Request } from "../allocator/request.ts";
import type { Stream } from "../device/api.ts";
import { UNIT } from "../heap/block.ts";
import type { Entry } from "../observe/stack.ts";
import type { DeviceBuffer } from "../storage/api.ts";
import type { Account, BlockStorage } from "../storage/block_storage.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import type { View } from "../storage/view.ts";
import { checkOptions, checkString, show } from "../util/check.ts";
import { cleanUpEach } from "../util/each.ts";
import { formatSize, roundUp } from "../util/size.ts";
import { allocateInTurn, type Caller } from "./allocate_async.ts";
import type { AllocateAsyncOptions, Budget, BudgetOptions, BudgetStats, Scope } from "./api.ts";
import type { PoolRequest } from "./buffers.ts";
import type { PoolCore } from "./core.ts";
import { parseLimit } from "./options.ts";
import { BufferScope } from "./scope.ts";

/** One tenant's share of a pool. It counts live bytes, and sets no memory aside. */
export class PoolBudget<B extends DeviceBuffer> implements Budget<B> {
  protected readonly core: PoolCore;
  readonly #name: string;
  readonly #limit: number;
  /** The first handle of each buffer that still has any. */
  readonly #live = new Set<View>();
  readonly #counts = {
    requestedBytes: 0,
    allocatedBytes: 0,
    peakAllocatedBytes: 0,
    allocations: 0,
    failedAllocations: 0,
  };
  readonly #tenant: Caller = {
    entry: this.allocateAsync,
    admits: (bytes) => this.#admits(bytes),
    accept: (buffer, request) => this.#accept(buffer, request),
  };
  #closed = false;

  constructor(core: PoolCore, options: BudgetOptions) {
    core.checkOpen();
    checkOptions("budget()", options, ["limit", "name"]);
    const { limit, name = "" } = options;
    this.core = core;
    this.#name = checkString("A budget's name", name);
    this.#limit = parseLimit("A budget's limit", limit, core.memory.totalBytes);
  }

  allocate(bytes: number, stream?: Stream): B {
    return this.#allocate(bytes, stream, this.allocate) as DeviceBuffer as B;
  }

  #allocate(bytes: number, stream: unknown, entry: Entry): PoolBuffer {
    return this.charging(bytes, stream, entry, (request) => this.core.deliver(request, this.core.obtain(request)));
  }

  /** Runs an allocation, if there is room for the bytes that it counts as. */
  protected charging(
    bytes: number,
    stream: unknown,
    entry: Entry,
    allocate: (request: PoolRequest) => PoolBuffer,
  ): PoolBuffer {
    const request = this.#request(bytes, stream, "host", entry);
    try {
      if (!this.#admits(bytes)) throw this.#overLimit(request);
      return this.#accept(allocate(request), request);
    } catch (error) {
      throw this.#counted(error);
    }
  }

  scope(stream?: Stream): Scope<B> {
    this.#checkOpen();
    return new BufferScope(this.core, this, { allocate: (...call) => this.#allocate(...call) }, stream);
  }

  tryAllocate(bytes: number, stream?: Stream): B | null {
    const request = this.#request(bytes, stream, "never", this.tryAllocate);
    const buffer = this.#admits(bytes) ? this.core.tryAllocate(request) : undefined;
    if (buffer !== undefined) return this.#accept(buffer, request) as DeviceBuffer as B;
    this.core.handlers.failures++;
    this.#counts.failedAllocations++;
    return null;
  }

  async allocateAsync(bytes: number, options: AllocateAsyncOptions = {}): Promise<B> {
    const request = this.#request(bytes, options?.stream, "never", this.allocateAsync);
    try {
      if (roundUp(bytes, UNIT) > this.#limit) throw this.#overLimit(request);
      return await allocateInTurn(this.core, this.#tenant, bytes, options) as DeviceBuffer as B;
    } catch (error) {
      throw this.#counted(error);
    }
  }

  /** Misuse is reported as such, even when the budget is full. */
  #request(bytes: number, stream: unknown, waits: Request["waits"], entry: Entry): PoolRequest {
    this.#checkOpen();
    return this.core.request(bytes, stream, waits, entry);
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError(`The budget${this.#quotedName} is closed`);
  }

  get #quotedName(): string {
    return this.#name && ` ${show(this.#name)}`;
  }

  #admits(bytes: number): boolean {
    return this.#counts.allocatedBytes + roundUp(bytes, UNIT) <= this.#limit;
  }

  #accept(buffer: PoolBuffer, request: PoolRequest): PoolBuffer {
    // One of the pool's handlers may have just closed the budget, or allocated from it.
    if (this.#closed || !this.#admits(request.bytes)) {
      buffer.free();
      this.#checkOpen();
      throw this.#overLimit(request);
    }
    const view = PoolBuffer.viewOf(buffer);
    const account = (view.storage as BlockStorage).account = this.#openAccount(request);
    this.#live.add(view);
    this.#counts.allocations++;
    account.setBytes(request.bytes);
    view.storage.whenFreed(() => {
      this.#live.delete(view);
      account.setBytes(0);
    });
    return buffer;
  }

  #openAccount(request: PoolRequest): Account {
    const counts = this.#counts;
    let counted = 0;
    const growthTo = (bytes: number) => roundUp(bytes, UNIT) - roundUp(counted, UNIT);
    return {
      checkRoom: (bytes) => {
        if (!this.#admits(growthTo(bytes))) {
          throw this.#counted(this.#overLimit({ ...request, bytes: bytes - counted }));
        }
      },
      setBytes: (bytes) => {
        counts.requestedBytes += bytes - counted;
        counts.allocatedBytes += growthTo(bytes);
        counts.peakAllocatedBytes = Math.max(counts.peakAllocatedBytes, counts.allocatedBytes);
        if (bytes < counted) this.core.waiters.wake(this.#tenant);
        counted = bytes;
      },
    };
  }

  #counted(error: unknown): unknown {
    if (error instanceof OutOfMemoryError) this.#counts.failedAllocations++;
    return error;
  }

  #overLimit(request: PoolRequest): OutOfMemoryError {
    const { bytes } = request;
    const liveBytes = this.#counts.allocatedBytes;
    const limit = this.#limit;
    const figures = this.core.explain(bytes);
    const advice = roundUp(bytes, UNIT) > limit
      ? "The request alone is more than that."
      : "Free some of its buffers, or wait for that with allocateAsync().";
    const message = `Out of memory: cannot allocate ${formatSize(bytes)} (${bytes} bytes).\n` +
      `The cause is the budget${this.#quotedName}, which has ${formatSize(liveBytes)} live of a ${formatSize(limit)} ` +
      `limit. ${advice}`;
    this.core.handlers.failures++;
    const error = new OutOfMemoryError(message, { ...figures, reason: "limit", liveBytes, limit, largestFreeBlock: 0 });
    this.core.noteFailure(request, error, this.#name);
    return error;
  }

  stats(): BudgetStats {
    const ended = this.core.closed && { requestedBytes: 0, allocatedBytes: 0, liveBuffers: 0 };
    return {
      name: this.#name,
      limit: this.#limit,
      ...this.#counts,
      liveBuffers: this.#live.size,
      waitingAllocations: this.core.waiters.countFor(this.#tenant),
      ...ended,
    };
  }

  close(): void {
    this.#closed = true;
    const error = new TypeError(`The budget${this.#quotedName} was closed while allocateAsync() was waiting`);
    this.core.waiters.rejectAll(error, this.#tenant);
    cleanUpEach([...this.#live], (view) => view.storage.take(`its budget${this.#quotedName} was closed`));
  }

  [Symbol.dispose](): void {
    this.close();
  }

  get [Symbol.toStringTag](): string {
    return "Budget";
  }
}
