// A buffer's reads, writes, fills and copies: their checks, and the choice of stream.
import { checkInteger, checkOptions } from "../../util/check.ts";
import type { Stream } from "../../device/api.ts";
import { GpuStream } from "../../device/stream.ts";
import type { CopyOptions, RangeOptions, TransferOptions } from "../types.ts";
import type { Extent, Lifetime } from "./lifetime.ts";
import { checkRange, hostBytes, type HostData, readTarget } from "./ranges.ts";

const TRANSFER_OPTIONS = ["offset", "stream"];
const RANGE_OPTIONS = ["offset", "byteLength", "stream"];
const COPY_OPTIONS = ["offset", "sourceOffset", "byteLength", "stream"];

/** A place in a live buffer, and the stream to reach it on. */
export interface Access<L extends Lifetime = Lifetime> {
  readonly buffer: L;
  readonly offset: number;
  readonly stream: GpuStream;
}

/** Moves bytes between JavaScript and one kind of memory. The ranges are checked, and not empty. */
export interface Mover<L extends Lifetime = Lifetime> {
  upload(to: Access<L>, data: Uint8Array): void;
  download(from: Access<L>, into: Uint8Array): void;
  downloadAsync(from: Access<L>, into: Uint8Array): Promise<void>;
  fill(to: Access<L>, bytes: number, byte: number): void;
}

function streamFor({ lane: { stream: own } }: Lifetime, given: Stream | undefined): GpuStream {
  return given === undefined ? own.implied() : own.table.check(given);
}

/** The checks that open every transfer. */
function begin(method: string, extent: Extent, options: TransferOptions, keys: readonly string[]): Access {
  extent.checkLive();
  checkOptions(method, options, keys);
  const { offset = 0 } = options;
  const buffer = extent.whole;
  const stream = streamFor(buffer, options.stream);
  return { buffer, offset: extent.start + checkInteger("offset", offset), stream };
}

export function write(mover: Mover, extent: Extent, data: HostData, options: TransferOptions): void {
  const to = begin("write()", extent, options, TRANSFER_OPTIONS);
  const bytes = hostBytes("The data to write", data);
  to.buffer.checkWritable();
  if (checkRange("write", extent.bytes, options.offset ?? 0, bytes.length) > 0) mover.upload(to, bytes);
}

export function read(mover: Mover, extent: Extent, into: HostData | undefined, options: RangeOptions): HostData {
  const from = begin("read()", extent, options, RANGE_OPTIONS);
  from.stream.checkWaitable("read on");
  const [result, bytes] = readTarget(extent.bytes, into, options.offset ?? 0, options.byteLength);
  if (bytes.length > 0) mover.download(from, bytes);
  return result;
}

export async function readAsync(
  mover: Mover,
  extent: Extent,
  into: HostData | undefined,
  options: RangeOptions,
): Promise<HostData> {
  const from = begin("readAsync()", extent, options, RANGE_OPTIONS);
  from.stream.checkWaitable("read on");
  const [result, bytes] = readTarget(extent.bytes, into, options.offset ?? 0, options.byteLength);
  if (bytes.length > 0) await mover.downloadAsync(from, bytes);
  return result;
}

export function fill(mover: Mover, extent: Extent, byte: number, options: RangeOptions): void {
  const to = begin("fill()", extent, options, RANGE_OPTIONS);
  to.buffer.checkWritable();
  checkInteger("The byte to fill with", byte, 0, 255);
  const bytes = checkRange("fill", extent.bytes, options.offset ?? 0, options.byteLength);
  if (bytes > 0) mover.fill(to, bytes, byte);
}

export function copy(into: Extent, outOf: Extent, options: CopyOptions): void {
  into.checkLive();
  checkOptions("copyFrom()", options, COPY_OPTIONS);
  outOf.checkLive();
  into.whole.checkWritable();
  const { offset = 0, sourceOffset = 0, stream: given } = options;
  const target = into.whole;
  const source = outOf.whole;
  const bytes = checkRange("copy", outOf.bytes, sourceOffset, options.byteLength, "sourceOffset");
  checkRange("copy", into.bytes, offset, bytes);
  const [start, sourceStart] = [into.start + offset, outOf.start + sourceOffset];
  if (source === target && Math.abs(start - sourceStart) < bytes) {
    throw new RangeError(`Cannot copy ${bytes} bytes from offset ${sourceStart} to ${start}: the ranges overlap`);
  }
  // Either side's GPU may run the copy. By default it is the target's, unless that is on the host.
  const toGpu = target.lane.stream.context;
  const fromGpu = source.lane.stream.context;
  const onSource = given instanceof GpuStream && given.context === fromGpu;
  const stream = streamFor(onSource || (target.onHost && !source.onHost) ? source : target, given);
  // Every GPU reaches pinned memory, but not every other GPU's.
  const [needed, chosen] = [target.onHost ? fromGpu : toGpu, stream.context].map(({ ordinal }) => ordinal);
  if (target.onHost !== source.onHost && chosen !== needed) {
    throw new TypeError(
      `A copy between pinned memory and GPU ${needed} needs a stream of that GPU, not of GPU ${chosen}`,
    );
  }
  const from = source.noteUse(stream) + sourceStart;
  const to = target.noteUse(stream) + start;
  if (bytes === 0) return;
  stream.context.call((driver) => {
    if (toGpu.ordinal === fromGpu.ordinal || target.onHost || source.onHost) {
      driver.copy(to, from, bytes, stream.handle);
    } else driver.copyPeer(to, toGpu.ordinal, from, fromGpu.ordinal, bytes, stream.handle);
  });
}
