import { show } from "../check.ts";
import type { Stream } from "../device/api.ts";
import { cleanUpEach } from "../each.ts";
import type { DeviceBuffer, Scope } from "./api.ts";

export class BufferScope<B extends DeviceBuffer> implements Scope<B> {
  readonly #pool: { allocate(bytes: number, stream?: Stream): B };
  readonly #stream: Stream | undefined;
  readonly #buffers: B[] = [];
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
    this.#buffers.push(buffer);
    return buffer;
  }

  #checkOpen(): void {
    if (this.#closed) throw new TypeError("The scope is closed");
  }

  keep(buffer: B): B {
    const index = this.#buffers.lastIndexOf(buffer);
    if (index < 0) throw new TypeError(`Cannot keep ${show(buffer)} that is not in this scope`);
    this.#buffers.splice(index, 1);
    return buffer;
  }

  close(): void {
    this.#closed = true;
    cleanUpEach(this.#buffers, (buffer) => buffer[Symbol.dispose]());
    // Only now, so that closing again after a driver failure finishes the job.
    this.#buffers.length = 0;
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
