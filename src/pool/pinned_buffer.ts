import { checkNoMore, show } from "../check.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Block } from "../heap/block.ts";
import type { PinnedBuffer } from "./api.ts";
import { PoolBuffer } from "./buffer.ts";

/** Which buffer a view belongs to. */
const owners = new WeakMap<ArrayBufferLike, HostBuffer>();

export class HostBuffer extends PoolBuffer implements PinnedBuffer {
  #view: { memory: ArrayBuffer; drop(): boolean } | undefined;

  static ownerOf(view: ArrayBufferView): HostBuffer | undefined {
    return owners.get(view.buffer);
  }

  // Whoever has the address may queue work with it on the buffer's own stream.
  override get address(): number {
    const address = super.address;
    this.ensureUsers().addStream(this.stream);
    return address;
  }

  override get pointer(): Deno.PointerValue {
    return this.address === 0 ? null : super.pointer;
  }

  /** For a caller that has seen the last use finish, so that the block does not wait for unrelated later work. */
  forgetStreams(): void {
    this.ensureUsers().streams = [];
  }

  view(): Uint8Array<ArrayBuffer>;
  view<T extends ArrayBufferView>(type: new (buffer: ArrayBuffer) => T): T;
  view(type: new (buffer: ArrayBuffer) => ArrayBufferView = Uint8Array, ...extra: unknown[]): ArrayBufferView {
    this.checkLive();
    checkNoMore("view() takes only a class (subarray() gives a part)", extra);
    const width = type === DataView ? 1 : (type as { BYTES_PER_ELEMENT?: number } | null)?.BYTES_PER_ELEMENT;
    if (width === undefined || typeof type !== "function") {
      throw new TypeError(`view() takes a typed array class, not ${show(type)}`);
    }
    if (this.byteLength % width !== 0) {
      throw new RangeError(`Cannot view ${this.byteLength} bytes as ${type.name}: it is no multiple of ${width}`);
    }
    if (this.byteLength === 0) return new type(new ArrayBuffer(0));
    const { memory } = this.#view ??= this.#openView();
    if (memory.detached) throw new TypeError("The pinned buffer's ArrayBuffer was transferred away");
    return new type(memory);
  }

  #openView(): { memory: ArrayBuffer; drop(): boolean } {
    const { core } = this, { driver } = core.context, address = this.rawAddress();
    const memory = driver.hostView(address, this.byteLength);
    const drop = (): boolean => {
      core.onClose.delete(drop);
      // Whoever it was transferred to can reach the memory for good, and would crash if it were released.
      const escaped = memory.detached;
      if (escaped) core.abandoned.push(address);
      else driver.dropHostView(address, memory);
      return !escaped;
    };
    core.onClose.add(drop);
    owners.set(memory, this);
    // Keeps its free off the plain path, which knows nothing of views.
    this.ensureUsers();
    return { memory, drop };
  }

  protected override beforeFree(block: Block | null): Block | null {
    return this.#view?.drop() === false ? null : block;
  }

  /** Its bytes, once the GPU has done with them. */
  #settled(stream: GpuStream): Uint8Array {
    stream.checkWaitable("touch pinned memory from the host on");
    for (const { timeline, ticket } of this.ensureUsers().fencesForHost()) timeline.wait(ticket);
    stream.context.checkHealthy();
    return this.view();
  }

  protected upload(offset: number, data: Uint8Array, stream: GpuStream): void {
    this.#settled(stream).set(data, offset);
  }

  protected download(offset: number, into: Uint8Array, stream: GpuStream): void {
    into.set(this.#settled(stream).subarray(offset, offset + into.length));
  }

  protected async downloadAsync(offset: number, into: Uint8Array, stream: GpuStream): Promise<void> {
    await Promise.all(this.ensureUsers().fencesForHost().map(({ timeline, ticket }) => timeline.done(ticket)));
    stream.context.checkHealthy();
    into.set(this.view().subarray(offset, offset + into.length));
  }

  protected setBytes(offset: number, bytes: number, byte: number, stream: GpuStream): void {
    this.#settled(stream).fill(byte, offset, offset + bytes);
  }
}
