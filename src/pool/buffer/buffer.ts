import * as pointers from "../../../ffi/pointer.ts";
import { checkNoMore, explainIfPosted, show } from "../../util/check.ts";
import type { Stream } from "../../device/api.ts";
import { type Operand, USE_ON } from "../../device/arguments.ts";
import type { GpuStream } from "../../device/stream.ts";
import * as blocks from "../../heap/block.ts";
import type { Block } from "../../heap/block.ts";
import * as regions from "../../heap/region.ts";
import type { Lane } from "../cache/lane.ts";
import type { CopyOptions, DeviceBuffer, PinnedBuffer, RangeOptions, TransferOptions } from "../types.ts";
import type { Extent, Lifetime } from "./lifetime.ts";
import type { PinnedLifetime } from "./pinned_lifetime.ts";
import type { HostData } from "./ranges.ts";
import { Subarray } from "./subarray.ts";
import { copy, fill, type Mover, read, readAsync, write } from "./transfers.ts";

const { NONE } = blocks;
const { addressOf } = regions;
const { pointerTo } = pointers;

/** Device or pinned memory. A pool has one kind, chosen when it is built. */
export interface MemoryKind {
  readonly Buffer: typeof PoolBuffer;
  readonly mover: Mover;
  newLifetime(lane: Lane, block: Block, bytes: number): Lifetime;
}

/**
 * What a program holds. Most buffers are only allocated, given to kernels on their own stream and freed, and this does
 * that by itself. On any other use it makes a `Lifetime`, and hands its block over to that.
 */
export class PoolBuffer implements DeviceBuffer, Operand {
  readonly #lane: Lane<MemoryKind>;
  readonly #bytes: number;
  /** `NONE` once freed, and also once a `Lifetime` has taken over, so that one comparison guards each fast path. */
  #block: Block;
  #extent: Extent | null = null;
  #pointer: Deno.PointerValue = null;

  constructor(lane: Lane<MemoryKind>, block: Block, bytes: number) {
    this.#lane = lane;
    this.#bytes = bytes;
    this.#block = block;
  }

  static extentOf(buffer: PoolBuffer): Extent {
    if (buffer.#extent !== null) return buffer.#extent;
    buffer.#extent = buffer.#lane.owner.newLifetime(buffer.#lane, buffer.#block, buffer.#bytes);
    buffer.#block = NONE;
    return buffer.#extent;
  }

  /** For a subarray, that of the whole buffer. */
  static lifetimeOf(buffer: PoolBuffer): Lifetime {
    return PoolBuffer.extentOf(buffer).whole;
  }

  /** Gives a new handle that has no block the bytes that it stands for. */
  static attach(buffer: PoolBuffer, extent: Extent): void {
    buffer.#extent = extent;
  }

  /** False for anything but a pool's buffer. */
  static isFreed(buffer: object): boolean {
    return #block in buffer && buffer.#block === NONE && (buffer.#extent?.freed ?? buffer.#bytes > 0);
  }

  get byteLength(): number {
    return this.#bytes;
  }

  get stream(): GpuStream {
    return this.#lane.stream;
  }

  get label(): string {
    return this.#extent?.label ?? "";
  }

  set label(label: string) {
    PoolBuffer.extentOf(this).label = label;
  }

  get address(): number {
    const block = this.#block;
    return block !== NONE && this.#lane.plain ? addressOf(block) : PoolBuffer.extentOf(this).exposeAddress();
  }

  get pointer(): Deno.PointerValue {
    const { address } = this;
    return this.#pointer ??= address === 0 ? null : pointerTo(address);
  }

  free(extra?: unknown): void {
    const block = this.#block;
    const lane = this.#lane;
    if (extra !== undefined) checkNoMore("free() takes no stream (call recordStream() before it)", [extra]);
    if (block === NONE || !lane.plain) return PoolBuffer.extentOf(this).free();
    this.#block = NONE;
    lane.put((block | 0) as Block);
  }

  [Symbol.dispose](): void {
    if (!PoolBuffer.isFreed(this)) this.free();
  }

  [USE_ON](stream: GpuStream): number {
    const block = this.#block;
    const lane = this.#lane;
    if (block !== NONE && lane.plain && stream === lane.stream) return addressOf(block);
    return PoolBuffer.extentOf(this).useInKernel(stream);
  }

  subarray(begin: number, end?: number): PoolBuffer {
    const part = new Subarray(PoolBuffer.extentOf(this), begin, end);
    const handle = new this.#lane.owner.Buffer(this.#lane, NONE, part.bytes);
    handle.#extent = part;
    return handle;
  }

  recordStream(stream: Stream): void {
    PoolBuffer.extentOf(this).recordStream(stream);
  }

  write(data: HostData, options: TransferOptions = {}): void {
    write(this.#lane.owner.mover, PoolBuffer.extentOf(this), data, options);
  }

  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  read<T extends HostData>(into: T, options?: RangeOptions): T;
  read(into?: HostData, options: RangeOptions = {}): HostData {
    return read(this.#lane.owner.mover, PoolBuffer.extentOf(this), into, options);
  }

  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  readAsync<T extends HostData>(into: T, options?: RangeOptions): Promise<T>;
  readAsync(into?: HostData, options: RangeOptions = {}): Promise<HostData> {
    return readAsync(this.#lane.owner.mover, PoolBuffer.extentOf(this), into, options);
  }

  fill(byte: number, options: RangeOptions = {}): void {
    fill(this.#lane.owner.mover, PoolBuffer.extentOf(this), byte, options);
  }

  copyFrom(source: DeviceBuffer, options: CopyOptions = {}): void {
    if (!(source instanceof PoolBuffer)) {
      const hint = explainIfPosted(source) || "; write() takes typed arrays";
      throw new TypeError(`copyFrom() takes a pool's buffer, not ${show(source)}${hint}`);
    }
    copy(PoolBuffer.extentOf(this), PoolBuffer.extentOf(source), options);
  }

  /** Only a `SharedBuffer` has this in its type, but a program without types should learn why. */
  share(): Promise<string> {
    const what = PoolBuffer.lifetimeOf(this).describe();
    return Promise.reject(
      new TypeError(`Cannot share ${what}: only a whole buffer from allocateShared() has pages of its own`),
    );
  }

  get [Symbol.toStringTag](): string {
    return "DeviceBuffer";
  }

  [Symbol.for("Deno.customInspect")](): string {
    return `${this[Symbol.toStringTag]} { ${PoolBuffer.extentOf(this)} }`;
  }
}

type ViewClass = new (buffer: ArrayBuffer, byteOffset: number, length: number) => ArrayBufferView;

/** The same for pinned memory, which can also be viewed. */
export class PinnedPoolBuffer extends PoolBuffer implements PinnedBuffer {
  get onHost(): boolean {
    return true;
  }

  override subarray(begin: number, end?: number): PinnedPoolBuffer {
    return super.subarray(begin, end) as PinnedPoolBuffer;
  }

  view(): Uint8Array<ArrayBuffer>;
  view<T extends ArrayBufferView>(type: new (buffer: ArrayBuffer) => T): T;
  view(type: new (buffer: ArrayBuffer) => ArrayBufferView = Uint8Array, ...extra: unknown[]): ArrayBufferView {
    const extent = PoolBuffer.extentOf(this);
    const { start, bytes } = extent;
    extent.checkLive();
    checkNoMore("view() takes only a class (subarray() gives a part)", extra);
    const width = type === DataView ? 1 : (type as { BYTES_PER_ELEMENT?: number } | null)?.BYTES_PER_ELEMENT;
    if (width === undefined || typeof type !== "function") {
      throw new TypeError(`view() takes a typed array class, not ${show(type)}`);
    }
    if (this.byteLength % width !== 0) {
      throw new RangeError(`Cannot view ${this.byteLength} bytes as ${type.name}: it is no multiple of ${width}`);
    }
    if (start % width !== 0) {
      throw new RangeError(`Cannot view a subarray from ${start} as ${type.name}: that is no multiple of ${width}`);
    }
    return new (type as ViewClass)((extent.whole as PinnedLifetime).memory(), start, bytes / width);
  }

  override get [Symbol.toStringTag](): string {
    return "PinnedBuffer";
  }
}
