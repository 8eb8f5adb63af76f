// How bytes travel between JavaScript and each kind of memory.
import { MiB } from "../../util/size.ts";
import { PinnedLifetime } from "./pinned_lifetime.ts";
import { type Access, copy, type Mover } from "./transfers.ts";

/** A larger write blocks instead: locking that much memory would take longer than the copy. */
const MAX_STAGED_WRITE = 4 * MiB;
/** So does any write while this much is queued, which keeps a fast producer from locking all host memory. */
const MAX_QUEUED = 64 * MiB;

/** Pinned memory for a device pool's transfers: CUDA may block on JavaScript's own, or read it later. */
export interface Staging {
  allocate(bytes: number): PinnedLifetime;
  /** Whether more than `bytes` of it is freed, but still waiting for its copies. */
  queuedExceeds(bytes: number): boolean;
  readonly closed: boolean;
}

export class DeviceMover implements Mover {
  readonly #staging: Staging;

  constructor(staging: Staging) {
    this.#staging = staging;
  }

  upload({ buffer, offset, stream }: Access, data: Uint8Array): void {
    const address = buffer.noteUse(stream) + offset;
    // On an idle stream the direct copy has nothing to wait for.
    const direct = stream.graph === undefined &&
      (data.length > MAX_STAGED_WRITE || this.#staging.queuedExceeds(MAX_QUEUED) || stream.timeline.idle());
    if (direct) return stream.context.call((driver) => driver.upload(address, data, stream.handle));
    const staged = this.#staging.allocate(data.length);
    try {
      new Uint8Array(staged.memory()).set(data);
      copy(buffer, staged, { offset, stream });
    } finally {
      staged.free();
    }
  }

  download({ buffer, offset, stream }: Access, into: Uint8Array): void {
    const address = buffer.noteUse(stream) + offset;
    stream.context.call((driver) => driver.download(into, address, stream.handle));
  }

  async downloadAsync({ buffer, offset, stream }: Access, into: Uint8Array): Promise<void> {
    const options = { sourceOffset: offset, byteLength: into.length, stream };
    const pinned = PinnedLifetime.ownerOf(into);
    if (pinned !== undefined) {
      copy(pinned, buffer, { ...options, offset: into.byteOffset });
      return await stream.done();
    }
    const staged = this.#staging.allocate(into.length);
    try {
      copy(staged, buffer, options);
      // The view is made while the GPU works, so that the caller does not wait for that too.
      const bytes = new Uint8Array(staged.memory());
      await stream.done();
      if (this.#staging.closed) throw new TypeError("The pool was closed before readAsync() finished");
      staged.forgetStreams();
      into.set(bytes);
    } finally {
      staged.free();
    }
  }

  fill({ buffer, offset, stream }: Access, bytes: number, byte: number): void {
    const address = buffer.noteUse(stream) + offset;
    stream.context.call((driver) => driver.fill(address, byte, bytes, stream.handle));
  }
}

/** A pinned buffer's bytes from `offset` on, once the GPU has done with them. */
function settled({ buffer, offset, stream }: Access<PinnedLifetime>): Uint8Array {
  stream.checkWaitable("touch pinned memory from the host on");
  for (const { timeline, ticket } of buffer.fencesForHost()) timeline.wait(ticket);
  stream.context.checkHealthy();
  return new Uint8Array(buffer.memory(), offset);
}

export const PINNED_MOVER: Mover<PinnedLifetime> = {
  upload: (to, data) => settled(to).set(data),
  download: (from, into) => into.set(settled(from).subarray(0, into.length)),
  fill: (to, bytes, byte) => settled(to).fill(byte, 0, bytes),
  async downloadAsync({ buffer, offset, stream }, into): Promise<void> {
    await Promise.all(buffer.fencesForHost().map(({ timeline, ticket }) => timeline.done(ticket)));
    stream.context.checkHealthy();
    into.set(new Uint8Array(buffer.memory(), offset, into.length));
  },
};
