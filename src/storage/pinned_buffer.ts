import { asBytes, repeatInto } from "../util/bytes.ts";
import { checkNoMore, show } from "../util/check.ts";
import type { PinnedBuffer, RangeOptions, TransferOptions } from "./api.ts";
import { checkFill, checkRead, checkWrite, type HostData } from "./bounds.ts";
import { type Home, PoolBuffer } from "./buffer.ts";
import type { PinnedStorage } from "./pinned_storage.ts";

type ViewClass = new (buffer: ArrayBuffer, byteOffset: number, length: number) => ArrayBufferView;

/** A handle on pinned memory. The host does its reads, writes and fills. */
export class PinnedPoolBuffer extends PoolBuffer implements PinnedBuffer {
  override get onHost(): boolean {
    return true;
  }

  /** `options` are checked for a stream, although the host needs none. */
  #place(options?: TransferOptions): { storage: PinnedStorage; start: number } {
    const view = PoolBuffer.viewOf(this);
    view.checkLive();
    if (options?.stream !== undefined) this.stream.table.check(options.stream);
    return { storage: view.storage as PinnedStorage, start: view.start };
  }

  override subarray(begin: number, end?: number): PinnedPoolBuffer {
    const part = PoolBuffer.viewOf(this).subarray(begin, end);
    return PinnedPoolBuffer.over((part.storage as PinnedStorage).home as Home, part);
  }

  view(): Uint8Array<ArrayBuffer>;
  view<T extends ArrayBufferView>(type: new (buffer: ArrayBuffer) => T): T;
  view(type: new (buffer: ArrayBuffer) => ArrayBufferView = Uint8Array, ...extra: unknown[]): ArrayBufferView {
    const { storage, start } = this.#place();
    const { byteLength } = this;
    checkNoMore("view() takes only a class (subarray() gives a part)", extra);
    const width = type === DataView ? 1 : (type as { BYTES_PER_ELEMENT?: number } | null)?.BYTES_PER_ELEMENT;
    if (width === undefined || typeof type !== "function") {
      throw new TypeError(`view() takes a typed array class, not ${show(type)}`);
    }
    if (byteLength % width !== 0) {
      throw new RangeError(`Cannot view ${byteLength} bytes as ${type.name}: it is no multiple of ${width}`);
    }
    if (start % width !== 0) {
      throw new RangeError(`Cannot view a subarray from ${start} as ${type.name}: that is no multiple of ${width}`);
    }
    storage.prepareView(start, start + byteLength);
    return new (type as ViewClass)(storage.memory(), start, byteLength / width);
  }

  override write(data: HostData, options: TransferOptions = {}): void {
    const { storage, start } = this.#place(options);
    const { offset, bytes } = checkWrite(this.byteLength, data, options);
    storage.settled(start + offset, bytes.length, true).set(bytes);
  }

  override read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  override read<T extends HostData>(into: T, options?: RangeOptions): T;
  override read(into?: HostData, options: RangeOptions = {}): HostData {
    const { storage, start } = this.#place(options);
    const { offset, bytes, result } = checkRead("read()", this.byteLength, into, options);
    bytes.set(storage.settled(start + offset, bytes.length, false));
    return result;
  }

  override readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  override readAsync<T extends HostData>(into: T, options?: RangeOptions): Promise<T>;
  override async readAsync(into?: HostData, options: RangeOptions = {}): Promise<HostData> {
    const { storage, start } = this.#place(options);
    const { offset, bytes, result } = checkRead("readAsync()", this.byteLength, into, options);
    if (bytes.length > 0) await storage.readAsync(start + offset, bytes);
    return result;
  }

  override fill(value: number | ArrayBufferView, options: RangeOptions = {}): void {
    const { storage, start } = this.#place(options);
    const { offset, length, word } = checkFill(this.byteLength, value, options);
    repeatInto(storage.settled(start + offset, length, true), asBytes(Int32Array.of(word)));
  }

  override get [Symbol.toStringTag](): string {
    return "PinnedBuffer";
  }
}
