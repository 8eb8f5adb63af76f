import type { Stream } from "../device/api.ts";
import type { DeviceBuffer } from "../storage/api.ts";
import { PoolBuffer } from "../storage/buffer.ts";
import { show } from "../util/check.ts";
import { cleanUpEach } from "../util/each.ts";
import { SweptSet } from "../util/swept_set.ts";
import type { Scope } from "./api.ts";
import type { PoolCore } from "./core.ts";

/** Adding to an array is several times cheaper than adding to a set, and most scopes never hold more than this. */
const MOST_RECENT = 256;

type Traced = Pick<PoolCore, "allocate">;

function isFreed(buffer: PoolBuffer): boolean {
  return buffer.freed;
}

export class BufferScope<B extends DeviceBuffer> implements Scope<B> {
  readonly #pool: { allocate(bytes: number, stream?: Stream): DeviceBuffer };
  /** If the pool records stacks, it has to be told where the program's call came in. */
  readonly #traced: Traced | undefined;
  readonly #stream: Stream | undefined;
  #recent: PoolBuffer[] = [];
  /** Buffers that were freed early are forgotten, so a scope may live for ever. */
  readonly #older = new SweptSet(isFreed);
  #closed = false;

  constructor(core: PoolCore, pool: { allocate(bytes: number, stream?: Stream): B }, traced: Traced, stream?: Stream) {
    core.checkOpen();
    if (stream !== undefined) core.device.streams.check(stream);
    this.#pool = pool;
    this.#traced = core.stacks ? traced : undefined;
    this.#stream = stream;
  }

  allocate(bytes: number, stream: Stream | undefined = this.#stream): B {
    this.#checkOpen();
    const buffer = this.#traced?.allocate(bytes, stream, this.allocate) ?? this.#pool.allocate(bytes, stream);
    // onOutOfMemory may have just closed it.
    if (this.#closed) buffer.free();
    this.#checkOpen();
    this.#add(buffer as PoolBuffer);
    return buffer as B;
  }

  #add(buffer: PoolBuffer): void {
    if (this.#recent.push(buffer) === MOST_RECENT) this.#age();
  }

  #age(): void {
    for (const buffer of this.#recent) if (!buffer.freed) this.#older.add(buffer);
    this.#recent = [];
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError("The scope is closed");
  }

  /** Whether a buffer that it lists has not passed to another scope since. */
  #stillHas(buffer: PoolBuffer): boolean {
    const adopter = PoolBuffer.peekView(buffer)?.adopter;
    return adopter === undefined || adopter === this;
  }

  /** Returns whether it was this scope's. */
  #remove(buffer: PoolBuffer): boolean {
    if (this.#older.delete(buffer)) return this.#stillHas(buffer);
    const index = this.#recent.lastIndexOf(buffer);
    if (index >= 0) this.#recent.splice(index, 1);
    return index >= 0 && this.#stillHas(buffer);
  }

  adopt<T extends DeviceBuffer>(buffer: T): T {
    this.#checkOpen();
    if (!(buffer instanceof PoolBuffer)) throw new TypeError(`adopt() takes a buffer, not ${show(buffer)}`);
    const view = PoolBuffer.viewOf(buffer);
    if (view.freed) view.checkLive();
    view.outliveParent();
    this.#remove(buffer);
    view.adopter = this;
    this.#add(buffer);
    return buffer;
  }

  keep<T extends DeviceBuffer>(buffer: T): T {
    if (buffer instanceof PoolBuffer && !this.#closed && this.#letGo(buffer)) return buffer;
    throw new TypeError(`Cannot keep ${show(buffer)} that is not in this scope`);
  }

  #letGo(buffer: PoolBuffer): boolean {
    const view = PoolBuffer.peekView(buffer);
    const listed = this.#remove(buffer);
    if (view?.adopter === this) view.adopter = null;
    // One that was freed early may have been forgotten.
    if (view === null || view.freed || view.root === view) return listed || buffer.freed;
    const parent = view.root.handle as PoolBuffer;
    if (!(this.#older.has(parent) || this.#recent.includes(parent)) || !this.#stillHas(parent)) return listed;
    view.outliveParent();
    return true;
  }

  close(): void {
    this.#closed = true;
    cleanUpEach([...this.#older, ...this.#recent], (buffer) => this.#stillHas(buffer) && buffer[Symbol.dispose]());
    // Only now, so that closing again after a driver failure finishes the job.
    this.#older.clear();
    this.#recent = [];
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
