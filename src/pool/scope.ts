import { show } from "../util/check.ts";
import type { Stream } from "../device/api.ts";
import { cleanUpEach } from "../util/each.ts";
import { SweptSet } from "../util/swept_set.ts";
import { PoolBuffer } from "./buffer/buffer.ts";
import type { DeviceBuffer, Scope } from "./types.ts";

/** Adding to an array is several times cheaper than adding to a set, and most scopes never hold more than this. */
const MOST_RECENT = 256;

export class BufferScope<B extends DeviceBuffer> implements Scope<B> {
  readonly #pool: { allocate(bytes: number, stream?: Stream): B };
  readonly #stream: Stream | undefined;
  #recent: B[] = [];
  /** Buffers that were freed early are forgotten, so a scope may live for ever. */
  readonly #older = new SweptSet<B>(PoolBuffer.isFreed);
  #closed = false;

  constructor(pool: { allocate(bytes: number, stream?: Stream): B }, stream?: Stream) {
    this.#pool = pool;
    this.#stream = stream;
  }

  allocate(bytes: number, stream: Stream | undefined = this.#stream): B {
    this.#checkOpen();
    const buffer = this.#pool.allocate(bytes, stream);
    // onOutOfMemory may have just closed it.
    if (this.#closed) buffer.free();
    this.#checkOpen();
    if (this.#recent.push(buffer) === MOST_RECENT) this.#age();
    return buffer;
  }

  #age(): void {
    for (const buffer of this.#recent) if (!PoolBuffer.isFreed(buffer)) this.#older.add(buffer);
    this.#recent = [];
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError("The scope is closed");
  }

  keep(buffer: B): B {
    if (this.#older.delete(buffer)) return buffer;
    const index = this.#recent.lastIndexOf(buffer);
    if (index >= 0) this.#recent.splice(index, 1);
    else if (!this.#mayHaveForgotten(buffer)) {
      throw new TypeError(`Cannot keep ${show(buffer)} that is not in this scope`);
    }
    return buffer;
  }

  #mayHaveForgotten(buffer: B): boolean {
    return !this.#closed && buffer instanceof PoolBuffer && PoolBuffer.isFreed(buffer);
  }

  close(): void {
    this.#closed = true;
    cleanUpEach([...this.#older, ...this.#recent], (buffer) => buffer[Symbol.dispose]());
    // Only now, so that closing again after a driver failure finishes the job.
    this.#older.clear();
    this.#recent = [];
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
