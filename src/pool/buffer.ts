import { checkInteger, checkOptions, show } from "../check.ts";
import type { Stream } from "../device/api.ts";
import { GpuStream } from "../device/stream.ts";
import type { CopyOptions, DeviceBuffer, RangeOptions, TransferOptions } from "./api.ts";
import { Allocation } from "./allocation.ts";
import {
  checkRange,
  COPY_OPTIONS,
  hostBytes,
  type HostData,
  RANGE_OPTIONS,
  readTarget,
  TRANSFER_OPTIONS,
} from "./ranges.ts";

/** The method that gives the `PoolBuffer` behind anything that a pool hands out. */
export const FULL: unique symbol = Symbol("full");

/** A buffer's transfers: the checks, and the copies between buffers. Subclasses move bytes to and from the host. */
export abstract class PoolBuffer extends Allocation implements DeviceBuffer {
  protected abstract upload(offset: number, data: Uint8Array, stream: GpuStream): void;
  protected abstract download(offset: number, into: Uint8Array, stream: GpuStream): void;
  protected abstract downloadAsync(offset: number, into: Uint8Array, stream: GpuStream): Promise<void>;
  protected abstract setBytes(offset: number, bytes: number, byte: number, stream: GpuStream): void;

  [FULL](): PoolBuffer {
    return this;
  }

  /** The checks that open every transfer. Returns the stream to use. */
  #begin(method: string, options: TransferOptions, keys: readonly string[]): GpuStream {
    this.checkLive();
    checkOptions(method, options, keys);
    return streamFor(this, options.stream);
  }

  write(data: HostData, options: TransferOptions = {}): void {
    const stream = this.#begin("write()", options, TRANSFER_OPTIONS), { offset = 0 } = options;
    const bytes = hostBytes("The data to write", data);
    if (checkRange("write", this.byteLength, offset, bytes.length) > 0) this.upload(offset, bytes, stream);
  }

  read(into?: undefined, options?: RangeOptions): Uint8Array<ArrayBuffer>;
  read<T extends HostData>(into: T, options?: RangeOptions): T;
  read(into?: HostData, options: RangeOptions = {}): HostData {
    const stream = this.#begin("read()", options, RANGE_OPTIONS), { offset = 0 } = options;
    stream.checkWaitable("read on");
    const [result, bytes] = readTarget(this.byteLength, into, offset, options.byteLength);
    if (bytes.length > 0) this.download(offset, bytes, stream);
    return result;
  }

  readAsync(into?: undefined, options?: RangeOptions): Promise<Uint8Array<ArrayBuffer>>;
  readAsync<T extends HostData>(into: T, options?: RangeOptions): Promise<T>;
  async readAsync(into?: HostData, options: RangeOptions = {}): Promise<HostData> {
    const stream = this.#begin("readAsync()", options, RANGE_OPTIONS), { offset = 0 } = options;
    stream.checkWaitable("read on");
    const [result, bytes] = readTarget(this.byteLength, into, offset, options.byteLength);
    if (bytes.length > 0) await this.downloadAsync(offset, bytes, stream);
    return result;
  }

  fill(byte: number, options: RangeOptions = {}): void {
    const stream = this.#begin("fill()", options, RANGE_OPTIONS), { offset = 0 } = options;
    checkInteger("The byte to fill with", byte, 0, 255);
    const bytes = checkRange("fill", this.byteLength, offset, options.byteLength);
    if (bytes > 0) this.setBytes(offset, bytes, byte, stream);
  }

  copyFrom(buffer: DeviceBuffer, options: CopyOptions = {}): void {
    this.checkLive();
    checkOptions("copyFrom()", options, COPY_OPTIONS);
    const source = (buffer as Partial<PoolBuffer> | undefined)?.[FULL]?.();
    if (source === undefined) {
      throw new TypeError(`copyFrom() takes a pool's buffer, not ${show(buffer)}; write() takes typed arrays`);
    }
    source.checkLive();
    const { offset = 0, sourceOffset = 0 } = options;
    const bytes = checkRange("copy", source.byteLength, sourceOffset, options.byteLength, "sourceOffset");
    checkRange("copy", this.byteLength, offset, bytes);
    if (source === this && Math.abs(offset - sourceOffset) < bytes) {
      throw new RangeError(`Cannot copy ${bytes} bytes from offset ${sourceOffset} to ${offset}: the ranges overlap`);
    }
    // Either side's GPU may run the copy. By default it is the target's, unless that is on the host.
    const given = options.stream, onSource = given instanceof GpuStream && given.context === source.core.context;
    const stream = streamFor(onSource || (this.onHost && !source.onHost) ? source : this, given);
    const from = source.share(stream) + sourceOffset, to = this.share(stream) + offset;
    if (bytes === 0) return;
    const [toGpu, fromGpu] = [this.core.context.ordinal, source.core.context.ordinal];
    stream.context.call((driver) => {
      if (toGpu === fromGpu || this.onHost || source.onHost) driver.copy(to, from, bytes, stream.handle);
      else driver.copyPeer(to, toGpu, from, fromGpu, bytes, stream.handle);
    });
  }
}

function streamFor({ stream: own }: PoolBuffer, given: Stream | undefined): GpuStream {
  return given === undefined ? own.implied() : own.table.check(given);
}
