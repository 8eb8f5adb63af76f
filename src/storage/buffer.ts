import * as pointers from "../../ffi/pointer.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import type { Stream } from "../device/api.ts";
import { Access, USE_ON } from "../device/arguments.ts";
import { EVICTABLE, type Evictable } from "../device/residency.ts";
import type { GpuStream } from "../device/stream.ts";
import { whenReached } from "../device/timeline.ts";
import * as blocks from "../heap/block.ts";
import type { Block } from "../heap/block.ts";
import * as regions from "../heap/region.ts";
import { checkNoMore, explainIfPosted, show } from "../util/check.ts";
import type {
  CopyOptions,
  CopyRange,
  CopyRangesOptions,
  DeviceBuffer,
  RangeOptions,
  ReadToFileOptions,
  TransferOptions,
  WriteFromFileOptions,
} from "./api.ts";
import type { HostData } from "./bounds.ts";
import {
  CHECK_BACKED,
  copy,
  type Endpoint,
  fill,
  PAGES_MAY_GO,
  read,
  readAsync,
  type SlotPool,
  type Staging,
  USE_PART,
  write,
} from "./copies.ts";
import { copyRanges } from "./copy_ranges.ts";
import { readToFile, writeFromFile } from "./files/buffer_files.ts";
import * as storages from "./storage.ts";
import type { Storage } from "./storage.ts";
import { View } from "./view.ts";
import { readable, writable } from "./web_streams.ts";

const { NONE, restamp } = blocks;
const { addressOf } = regions;
const { pointerTo } = pointers;
const { NEVER } = storages;
const READ = Access.read;

/** Where a buffer is from. */
export interface Home {
  readonly stream: GpuStream;
  readonly owner: Staging & { readonly closed: boolean };
  /** Whether a buffer may use and free its block by itself. */
  readonly fast: boolean;
}

/** The home of a buffer that has a block. */
type CacheHome = StreamCache<BlockOwner>;

export interface BlockOwner extends Staging {
  readonly closed: boolean;
  /** Makes a stream's cache fast again, if nothing speaks against it. Returns whether it is. */
  reopen(home: StreamCache): boolean;
  newStorage(home: StreamCache, block: Block, bytes: number, readAt: number): Storage;
}

/**
 * What a program holds. Most buffers are only used on their own stream and freed, and this does that by itself, with
 * two stamps for a record of uses. For anything else it makes a `Storage`, and hands its block over to that.
 *
 * Its private methods are static, since V8 would otherwise add a field to every buffer.
 */
export class PoolBuffer implements DeviceBuffer, Endpoint {
  readonly #home: Home;
  readonly #bytes: number;
  /** `NONE` once freed, and also once a storage has taken over, so that one comparison guards each fast path. */
  #block: Block;
  #view: View | null = null;
  /** The stamp of its latest read. That of its latest write is in its block. */
  #readAt: number = NEVER;
  /** Undefined until the program reads its address, and null from then until it reads its pointer. */
  #pointer: Deno.PointerValue | undefined = undefined;

  constructor(home: Home, block: Block, bytes: number) {
    this.#home = home;
    this.#bytes = bytes;
    this.#block = block;
  }

  /** A handle of the class that this is called on, for a storage that exists already. */
  static over<B extends PoolBuffer>(
    this: new (home: Home, block: Block, bytes: number) => B,
    home: Home,
    view: View,
  ): B {
    const handle = new this(home, NONE, view.bytes);
    handle.#view = view;
    view.handle = handle;
    return handle;
  }

  static viewOf(buffer: PoolBuffer): View {
    if (buffer.#view !== null) return buffer.#view;
    const home = buffer.#home as CacheHome;
    const storage = home.owner.newStorage(home, buffer.#block, buffer.#bytes, buffer.#readAt);
    storage.exposed = storage.addressRead = buffer.#pointer !== undefined;
    buffer.#view = buffer.#block === NONE && buffer.#bytes > 0 ? View.ofFreed(storage) : new View(storage);
    buffer.#view.handle = buffer;
    buffer.#block = NONE;
    return buffer.#view;
  }

  /** Its view, if it has needed one. */
  static peekView(buffer: PoolBuffer): View | null {
    return buffer.#view;
  }

  /** Whether it can do without a storage. */
  static #isFast(buffer: PoolBuffer): boolean {
    const home = buffer.#home as CacheHome;
    return buffer.#block !== NONE && (home.fast || home.owner.reopen(home));
  }

  static #liveView(buffer: PoolBuffer): View {
    const view = buffer.#view ?? PoolBuffer.viewOf(buffer);
    view.checkLive();
    return view;
  }

  static #checkLive(buffer: PoolBuffer): void {
    if (!PoolBuffer.#isFast(buffer)) PoolBuffer.#liveView(buffer);
  }

  get byteLength(): number {
    return this.#bytes;
  }

  get stream(): GpuStream {
    return this.#home.stream;
  }

  get onHost(): boolean {
    return false;
  }

  get freed(): boolean {
    return this.#home.owner.closed || (this.#block === NONE && (this.#view?.freed ?? this.#bytes > 0));
  }

  get label(): string {
    return this.#view?.label ?? "";
  }

  set label(label: string) {
    PoolBuffer.viewOf(this).label = label;
  }

  get address(): number {
    this.#pointer ??= null;
    if (PoolBuffer.#isFast(this)) return addressOf(this.#block);
    const { storage, start, bytes, whole } = PoolBuffer.#liveView(this);
    storage.expose();
    return whole || bytes > 0 ? storage.address + start : 0;
  }

  get pointer(): Deno.PointerValue {
    const { address } = this;
    return this.#pointer ??= address === 0 ? null : pointerTo(address);
  }

  free(extra?: unknown): void {
    const block = this.#block;
    const home = this.#home as CacheHome;
    if (extra !== undefined || block === NONE || !home.fast) return PoolBuffer.#freeSlowly(this, extra);
    this.#block = NONE;
    home.put((block | 0) as Block);
  }

  static #freeSlowly(buffer: PoolBuffer, extra: unknown): void {
    if (extra !== undefined) checkNoMore("free() takes no stream (call recordStream() before it)", [extra]);
    if (PoolBuffer.#isFast(buffer)) buffer.free();
    else PoolBuffer.viewOf(buffer).free();
  }

  [Symbol.dispose](): void {
    if (!this.freed) this.free();
  }

  [USE_ON](stream: GpuStream, access: Access): number {
    const block = this.#block;
    const home = this.#home;
    if (block === NONE || !home.fast || stream !== home.stream) return PoolBuffer.#useSlowly(this, stream, access);
    if (access === READ) this.#readAt = stream.timeline.stamp;
    else restamp(block, stream.timeline.stamp);
    return addressOf(block);
  }

  static #useSlowly(buffer: PoolBuffer, stream: GpuStream, access: Access): number {
    const own = buffer.#home.stream;
    if (stream === own && PoolBuffer.#isFast(buffer)) return buffer[USE_ON](stream, access);
    const { storage, start, bytes } = PoolBuffer.#liveView(buffer);
    if (stream.context !== own.context && !storage.onHost) own.context.checkOwnsStream(stream.context, "The buffer");
    return storage.use(stream, access, start, start + bytes);
  }

  [USE_PART](stream: GpuStream, access: Access, offset: number, bytes: number, partly?: "partly"): number {
    const fast = stream === this.stream && (bytes === this.#bytes || !stream.table.concurrent) &&
      PoolBuffer.#isFast(this);
    if (fast) return this[USE_ON](stream, access) + offset;
    const { storage, start } = PoolBuffer.#liveView(this);
    return storage.use(stream, access, start + offset, start + offset + bytes, partly);
  }

  [CHECK_BACKED](offsets: ArrayLike<number>, lengths: ArrayLike<number>): void {
    const { storage, start } = this.#view ?? {};
    if (storage?.checkBacked === undefined) return;
    for (let i = 0; i < offsets.length; i++) storage.checkBacked(start! + offsets[i], start! + offsets[i] + lengths[i]);
  }

  get [PAGES_MAY_GO](): boolean {
    return this.#view?.storage.pagesMayGo ?? false;
  }

  get [EVICTABLE](): Evictable | undefined {
    const view = this.#view;
    return view === null || view.freed || view.storage.owner.closed ? undefined : view.storage.evictable;
  }

  subarray(begin: number, end?: number): PoolBuffer {
    return PoolBuffer.over(this.#home, PoolBuffer.viewOf(this).subarray(begin, end));
  }

  retain(): this {
    return (this.constructor as typeof PoolBuffer).over(this.#home, PoolBuffer.viewOf(this).retain()) as this;
  }

  recordStream(stream: Stream): void {
    PoolBuffer.#liveView(this).storage.recordStream(stream);
  }

  async done(...extra: unknown[]): Promise<void> {
    checkNoMore("done() takes no options", extra);
    const { storage, start, bytes } = PoolBuffer.#liveView(this);
    const { context } = this.stream;
    context.checkNotCapturing("wait for a buffer");
    await whenReached(storage.fences(start, start + bytes));
    if (context.fault !== undefined) context.checkHealthy();
  }

  write(data: HostData, options: TransferOptions = {}): void {
    PoolBuffer.#checkLive(this);
    write(this, this.#home.owner, data, options);
  }

  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  read<T extends HostData>(into: T, options?: RangeOptions): T;
  read(into?: HostData, options: RangeOptions = {}): HostData {
    PoolBuffer.#checkLive(this);
    return read(this, into, options);
  }

  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  readAsync<T extends HostData>(into: T, options?: RangeOptions): Promise<T>;
  async readAsync(into?: HostData, options: RangeOptions = {}): Promise<HostData> {
    PoolBuffer.#checkLive(this);
    return await readAsync(this, this.#home.owner, into, options);
  }

  fill(value: number | ArrayBufferView, options: RangeOptions = {}): void {
    PoolBuffer.#checkLive(this);
    fill(this, value, options);
  }

  static #checkSource(buffer: PoolBuffer, method: string, source: unknown): asserts source is PoolBuffer {
    if (!(source instanceof PoolBuffer)) {
      const hint = explainIfPosted(source) || "; write() takes typed arrays";
      throw new TypeError(`${method} takes a pool's buffer, not ${show(source)}${hint}`);
    }
    PoolBuffer.#checkLive(buffer);
    PoolBuffer.#checkLive(source);
  }

  copyFrom(source: DeviceBuffer, options: CopyOptions = {}): void {
    PoolBuffer.#checkSource(this, "copyFrom()", source);
    copy(this, source, options);
  }

  copyRanges(source: DeviceBuffer, ranges: Iterable<CopyRange>, options: CopyRangesOptions = {}): void {
    PoolBuffer.#checkSource(this, "copyRanges()", source);
    copyRanges(this, source, (this.onHost ? source : this).#home.owner, ranges, options);
  }

  /** The pinned slots for its transfers to and from files. */
  static slotsOf(buffer: PoolBuffer): SlotPool {
    return buffer.#home.owner.fileSlots;
  }

  async writeFromFile(path: string | URL, options: WriteFromFileOptions = {}): Promise<void> {
    await writeFromFile(PoolBuffer.#liveView(this), PoolBuffer.slotsOf(this), path, options);
  }

  async readToFile(path: string | URL, options: ReadToFileOptions = {}): Promise<void> {
    await readToFile(PoolBuffer.#liveView(this), PoolBuffer.slotsOf(this), path, options);
  }

  writable(options: RangeOptions = {}): WritableStream<HostData> {
    PoolBuffer.#checkLive(this);
    return writable(this, options);
  }

  readable(options: RangeOptions = {}): ReadableStream<Uint8Array<ArrayBuffer>> {
    PoolBuffer.#checkLive(this);
    return readable(this, options);
  }

  /** Only a `SharedBuffer` has this in its type, but a program without types should learn why. */
  share(): Promise<string> {
    const what = PoolBuffer.viewOf(this).storage.describe();
    return Promise.reject(
      new TypeError(`Cannot share ${what}: only a whole buffer from allocateShared() has pages of its own`),
    );
  }

  get [Symbol.toStringTag](): string {
    return "DeviceBuffer";
  }

  [Symbol.for("Deno.customInspect")](): string {
    return `${this[Symbol.toStringTag]} { ${PoolBuffer.viewOf(this)} }`;
  }
}
