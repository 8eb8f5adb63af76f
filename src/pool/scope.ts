import { show } from "../check.ts";
import type { Stream } from "../device/api.ts";
import type { DeviceBuffer, Scope } from "./api.ts";

export class BufferScope<B extends DeviceBuffer> implements Scope<B> {
  readonly #pool: { allocate(bytes: number, stream?: Stream): B };
  readonly #buffers: B[] = [];
  #closed = false;

  constructor(pool: { allocate(bytes: number, stream?: Stream): B }) {
    this.#pool = pool;
  }

  allocate(bytes: number, stream?: Stream): B {
    if (this.#closed) throw new TypeError("The scope is closed");
    const buffer = this.#pool.allocate(bytes, stream);
    this.#buffers.push(buffer);
    return buffer;
  }

  keep(buffer: B): B {
    const index = this.#buffers.lastIndexOf(buffer);
    if (index < 0) throw new TypeError(`Cannot keep ${show(buffer)} that is not in this scope`);
    this.#buffers.splice(index, 1);
    return buffer;
  }

  close(): void {
    const buffers = this.#buffers;
    this.#closed = true;
    // Each leaves the list only once it is freed, so that closing again after a driver failure finishes the job.
    while (buffers.length > 0) {
      buffers[buffers.length - 1][Symbol.dispose]();
      buffers.pop();
    }
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
