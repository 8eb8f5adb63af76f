import type { Stream } from "../device/api.ts";
import { type Operand, USE_ON } from "../device/arguments.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Block } from "../heap/block.ts";
import type { CopyOptions, DeviceBuffer, RangeOptions, TransferOptions } from "./api.ts";
import { FULL } from "./buffer.ts";
import { GpuBuffer } from "./device_buffer.ts";
import type { Lane } from "./lane.ts";
import type { HostData } from "./ranges.ts";

/**
 * What `allocate()` returns for all but an empty buffer. It serves the plain cases itself, and on any other use makes a
 * `GpuBuffer` and hands its block over to that. It stands alone because V8 takes three times as long to construct a
 * subclass.
 */
export class BufferHandle implements DeviceBuffer, Operand {
  readonly #lane: Lane;
  readonly #bytes: number;
  /** Null once freed, and also once a `GpuBuffer` has taken over, so that one comparison guards each fast path. */
  #block: Block | null;
  /** That `GpuBuffer`, or until then the cached pointer. */
  #extra: GpuBuffer | Deno.PointerValue = null;

  constructor(lane: Lane, block: Block, bytes: number) {
    this.#lane = lane;
    this.#bytes = bytes;
    this.#block = block;
  }

  [FULL](): GpuBuffer {
    if (this.#extra instanceof GpuBuffer) return this.#extra;
    this.#extra = new GpuBuffer(this.#lane, this.#block, this.#bytes);
    this.#block = null;
    return this.#extra;
  }

  get byteLength(): number {
    return this.#bytes;
  }

  get stream(): GpuStream {
    return this.#lane.stream;
  }

  get label(): string {
    return this.#extra instanceof GpuBuffer ? this.#extra.label : "";
  }

  set label(label: string) {
    this[FULL]().label = label;
  }

  get address(): number {
    return this.#block !== null && this.#lane.plain ? this.#block.address : this[FULL]().address;
  }

  get pointer(): Deno.PointerValue {
    if (this.#block === null || !this.#lane.plain) return this[FULL]().pointer;
    return (this.#extra ??= Deno.UnsafePointer.create(BigInt(this.#block.address))) as Deno.PointerValue;
  }

  free(extra?: unknown): void {
    const block = this.#block, lane = this.#lane;
    if (extra !== undefined) return this[FULL]().free(extra);
    if (block === null || !lane.plain) return this[FULL]().free();
    this.#block = null;
    lane.put(block, this.#bytes);
  }

  [Symbol.dispose](): void {
    if (this.#block !== null) this.free();
    else if (this.#extra instanceof GpuBuffer) this.#extra[Symbol.dispose]();
  }

  [USE_ON](stream: GpuStream): number {
    const block = this.#block, lane = this.#lane;
    return block !== null && lane.plain && stream === lane.stream ? block.address : this[FULL]()[USE_ON](stream);
  }

  recordStream(stream: Stream): void {
    this[FULL]().recordStream(stream);
  }

  write(data: HostData, options?: TransferOptions): void {
    this[FULL]().write(data, options);
  }

  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  read<T extends HostData>(into: T, options?: RangeOptions): T;
  read(into?: HostData, options?: RangeOptions): HostData {
    return this[FULL]().read(into!, options);
  }

  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  readAsync<T extends HostData>(into: T, options?: RangeOptions): Promise<T>;
  readAsync(into?: HostData, options?: RangeOptions): Promise<HostData> {
    return this[FULL]().readAsync(into!, options);
  }

  fill(byte: number, options?: RangeOptions): void {
    this[FULL]().fill(byte, options);
  }

  copyFrom(source: DeviceBuffer, options?: CopyOptions): void {
    this[FULL]().copyFrom(source, options);
  }

  get [Symbol.toStringTag](): string {
    return "DeviceBuffer";
  }

  [Symbol.for("Deno.customInspect")](): string {
    return Deno.inspect(this[FULL]());
  }
}
