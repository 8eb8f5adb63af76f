// A buffer's reads, writes, fills and copies: their checks, and the choice of stream.
import { checkInteger, checkOptions } from "../../check.ts";
import type { Stream } from "../../device/api.ts";
import { GpuStream } from "../../device/stream.ts";
import type { CopyOptions, RangeOptions, TransferOptions } from "../types.ts";
import type { Lifetime } from "./lifetime.ts";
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
function begin(method: string, buffer: Lifetime, options: TransferOptions, keys: readonly string[]): Access {
  buffer.checkLive();
  checkOptions(method, options, keys);
  const { offset = 0 } = options;
  return { buffer, offset, stream: streamFor(buffer, options.stream) };
}

export function write(mover: Mover, buffer: Lifetime, data: HostData, options: TransferOptions): void {
  const to = begin("write()", buffer, options, TRANSFER_OPTIONS), bytes = hostBytes("The data to write", data);
  if (checkRange("write", buffer.bytes, to.offset, bytes.length) > 0) mover.upload(to, bytes);
}

export function read(mover: Mover, buffer: Lifetime, into: HostData | undefined, options: RangeOptions): HostData {
  const from = begin("read()", buffer, options, RANGE_OPTIONS);
  from.stream.checkWaitable("read on");
  const [result, bytes] = readTarget(buffer.bytes, into, from.offset, options.byteLength);
  if (bytes.length > 0) mover.download(from, bytes);
  return result;
}

export async function readAsync(
  mover: Mover,
  buffer: Lifetime,
  into: HostData | undefined,
  options: RangeOptions,
): Promise<HostData> {
  const from = begin("readAsync()", buffer, options, RANGE_OPTIONS);
  from.stream.checkWaitable("read on");
  const [result, bytes] = readTarget(buffer.bytes, into, from.offset, options.byteLength);
  if (bytes.length > 0) await mover.downloadAsync(from, bytes);
  return result;
}

export function fill(mover: Mover, buffer: Lifetime, byte: number, options: RangeOptions): void {
  const to = begin("fill()", buffer, options, RANGE_OPTIONS);
  checkInteger("The byte to fill with", byte, 0, 255);
  const bytes = checkRange("fill", buffer.bytes, to.offset, options.byteLength);
  if (bytes > 0) mover.fill(to, bytes, byte);
}

export function copy(target: Lifetime, source: Lifetime, options: CopyOptions): void {
  target.checkLive();
  checkOptions("copyFrom()", options, COPY_OPTIONS);
  source.checkLive();
  const { offset = 0, sourceOffset = 0, stream: given } = options;
  const bytes = checkRange("copy", source.bytes, sourceOffset, options.byteLength, "sourceOffset");
  checkRange("copy", target.bytes, offset, bytes);
  if (source === target && Math.abs(offset - sourceOffset) < bytes) {
    throw new RangeError(`Cannot copy ${bytes} bytes from offset ${sourceOffset} to ${offset}: the ranges overlap`);
  }
  // Either side's GPU may run the copy. By default it is the target's, unless that is on the host.
  const toGpu = target.lane.stream.context, fromGpu = source.lane.stream.context;
  const onSource = given instanceof GpuStream && given.context === fromGpu;
  const stream = streamFor(onSource || (target.onHost && !source.onHost) ? source : target, given);
  const from = source.noteUse(stream) + sourceOffset, to = target.noteUse(stream) + offset;
  if (bytes === 0) return;
  stream.context.call((driver) => {
    if (toGpu.ordinal === fromGpu.ordinal || target.onHost || source.onHost) {
      driver.copy(to, from, bytes, stream.handle);
    } else driver.copyPeer(to, toGpu.ordinal, from, fromGpu.ordinal, bytes, stream.handle);
  });
}
