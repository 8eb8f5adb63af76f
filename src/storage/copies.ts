// The reads, writes, fills and copies that a GPU does: their checks, their stream, and their way through pinned memory.
import { Access, type Operand } from "../device/arguments.ts";
import { bringInOperands } from "../device/residency.ts";
import { GpuStream } from "../device/stream.ts";
import { wordOfByte } from "../util/bytes.ts";
import { checkInteger, checkOptions } from "../util/check.ts";
import { MiB } from "../util/size.ts";
import type { CopyOptions, RangeOptions, TransferOptions } from "./api.ts";
import { checkFill, checkRange, checkRead, checkWrite, type HostData } from "./bounds.ts";
import { PinnedStorage } from "./pinned_storage.ts";

/** A larger write blocks instead: locking that much memory would take longer than the copy. */
const MAX_STAGED_WRITE = 4 * MiB;
/** So does any write while this much is queued, which keeps a fast producer from locking all host memory. */
const MAX_QUEUED = 64 * MiB;

export const USE_PART: unique symbol = Symbol("usePart");
export const CHECK_BACKED: unique symbol = Symbol("checkBacked");
export const PAGES_MAY_GO: unique symbol = Symbol("pagesMayGo");

/** A live buffer, as one end of a transfer. */
export interface Endpoint extends Operand {
  readonly byteLength: number;
  readonly [PAGES_MAY_GO]: boolean;
  /** Like `USE_ON`, for some of its bytes and a stream of any device. With `partly`, not all of those are touched. */
  [USE_PART](stream: GpuStream, access: Access, offset: number, bytes: number, partly?: "partly"): number;
  /** Throws unless all of some ranges have pages. */
  [CHECK_BACKED](offsets: ArrayLike<number>, lengths: ArrayLike<number>): void;
}

/** Pinned memory with a limit, which all of an owner's transfers to and from files share. */
export interface SlotPool {
  awaitPinned(bytes: number, signal: AbortSignal | undefined): Promise<PinnedStorage>;
  tryPinned(bytes: number): PinnedStorage | undefined;
  /** As `StorageOwner.borrow`. */
  borrow(): () => void;
}

/** Pinned memory for the transfers of an owner's buffers: CUDA may block on JavaScript's own, or read it later. */
export interface Staging {
  readonly fileSlots: SlotPool;
  stage(bytes: number): PinnedStorage;
  /** Whether more than `bytes` of it is freed, but still waiting for its copies. */
  stagingExceeds(bytes: number): boolean;
}

/** CUDA makes no graph of a copy or a fill whose pages are away, so there a kernel does the work. */
function needsKernel(stream: GpuStream, ...ends: Endpoint[]): boolean {
  return stream.graph !== undefined && ends.some((end) => end[PAGES_MAY_GO]);
}

/** Makes sure that one end of a transfer has its pages. */
function prepare(stream: GpuStream, buffer: Endpoint, offset: number, bytes: number): void {
  buffer[CHECK_BACKED]([offset], [bytes]);
  bringInOperands(stream, [buffer]);
}

/** Begins a piece of work that uses one buffer, and returns the address of its bytes. */
function begin(stream: GpuStream, buffer: Endpoint, access: Access, offset: number, bytes: number): number {
  prepare(stream, buffer, offset, bytes);
  stream.beginWork();
  return buffer[USE_PART](stream, access, offset, bytes);
}

export function write(buffer: Endpoint, staging: Staging, data: HostData, options: TransferOptions): void {
  const { offset, bytes } = checkWrite(buffer.byteLength, data, options);
  const stream = buffer.stream.resolve(options.stream);
  const address = begin(stream, buffer, Access.overwrite, offset, bytes.length);
  if (bytes.length === 0) return;
  // On an idle stream the direct copy has nothing to wait for.
  const direct = stream.graph === undefined &&
    (bytes.length > MAX_STAGED_WRITE || stream.timeline.idle() || staging.stagingExceeds(MAX_QUEUED));
  if (direct) {
    stream.context.call((driver) => driver.upload(address, bytes, stream.handle));
    return stream.timeline.complete();
  }
  const staged = staging.stage(bytes.length);
  try {
    new Uint8Array(staged.memory()).set(bytes);
    const from = staged.use(stream, Access.read, 0, bytes.length);
    // Staging may have recorded an event, which the use that was noted above would take for its end.
    buffer[USE_PART](stream, Access.overwrite, offset, bytes.length);
    const how = needsKernel(stream, buffer) ? "copyByKernel" : "copy";
    stream.context.call((driver) => driver[how](address, from, bytes.length, stream.handle));
  } finally {
    staged.dropHandle();
  }
}

function streamForRead(buffer: Endpoint, options: RangeOptions): GpuStream {
  const stream = buffer.stream.resolve(options.stream);
  stream.checkWaitable("read on");
  return stream;
}

export function read(buffer: Endpoint, into: HostData | undefined, options: RangeOptions): HostData {
  const { offset, bytes, result } = checkRead("read()", buffer.byteLength, into, options);
  const stream = streamForRead(buffer, options);
  if (bytes.length === 0) return result;
  const address = begin(stream, buffer, Access.read, offset, bytes.length);
  stream.context.call((driver) => driver.download(bytes, address, stream.handle));
  stream.timeline.complete();
  return result;
}

export async function readAsync(
  buffer: Endpoint,
  staging: Staging,
  into: HostData | undefined,
  options: RangeOptions,
): Promise<HostData> {
  const { offset, bytes, result } = checkRead("readAsync()", buffer.byteLength, into, options);
  const stream = streamForRead(buffer, options);
  if (bytes.length === 0) return result;
  const target = PinnedStorage.ownerOf(bytes);
  const pinned = target ?? staging.stage(bytes.length);
  try {
    const start = target === undefined ? 0 : bytes.byteOffset;
    prepare(stream, buffer, offset, bytes.length);
    const [from, to] = stream.noteUses(() => [
      buffer[USE_PART](stream, Access.read, offset, bytes.length),
      pinned.use(stream, Access.overwrite, start, start + bytes.length),
    ]);
    stream.context.call((driver) => driver.copy(to, from, bytes.length, stream.handle));
    // The view is made while the GPU works, so that the caller does not wait for that too.
    const arrived = new Uint8Array(pinned.memory());
    await stream.done();
    if (target !== undefined) return result;
    if (pinned.owner.closed) throw new TypeError("The pool was closed before readAsync() finished");
    bytes.set(arrived);
    return result;
  } finally {
    if (target === undefined) pinned.dropHandle();
  }
}

export function fill(buffer: Endpoint, value: unknown, options: RangeOptions): void {
  const { offset, length, word } = checkFill(buffer.byteLength, value, options);
  const stream = buffer.stream.resolve(options.stream);
  const address = begin(stream, buffer, Access.overwrite, offset, length);
  if (length === 0) return;
  const byte = word & 255;
  if (word === wordOfByte(byte) && !needsKernel(stream, buffer)) {
    return stream.context.call((driver) => driver.fill(address, byte, length, stream.handle));
  }
  stream.context.call((driver) => driver.fillByKernel(address, word >>> 0, length, stream.handle));
}

/** Either side's GPU may run a copy. By default it is one that is capturing, or else the target's if that is on a GPU. */
export function streamForCopy(target: Endpoint, source: Endpoint, named: unknown): GpuStream {
  const wanted = named ?? target.stream.table.capturing ?? source.stream.table.capturing;
  const onSource = wanted instanceof GpuStream && wanted.context !== target.stream.context;
  const stream = (onSource || (target.onHost && !source.onHost) ? source : target).stream.resolve(named);
  // Every GPU reaches pinned memory, but not every other GPU's.
  const needed = (target.onHost ? source : target).stream.context.ordinal;
  const chosen = stream.context.ordinal;
  if (target.onHost === source.onHost || chosen === needed) return stream;
  throw new TypeError(
    `A copy between pinned memory and GPU ${needed} needs a stream of that GPU, not of GPU ${chosen}`,
  );
}

export function copy(target: Endpoint, source: Endpoint, options: CopyOptions): void {
  checkOptions("copyFrom()", options, ["offset", "sourceOffset", "byteLength", "stream"]);
  const { offset = 0, sourceOffset = 0 } = options;
  const bytes = checkRange("copy", source.byteLength, sourceOffset, options.byteLength, "sourceOffset");
  checkRange("copy", target.byteLength, checkInteger("offset", offset), bytes);
  const stream = streamForCopy(target, source, options.stream);
  source[CHECK_BACKED]([sourceOffset], [bytes]);
  target[CHECK_BACKED]([offset], [bytes]);
  bringInOperands(stream, [target, source]);
  const [from, to] = stream.noteUses(() => [
    source[USE_PART](stream, Access.read, sourceOffset, bytes),
    target[USE_PART](stream, Access.overwrite, offset, bytes),
  ]);
  if (bytes === 0) return;
  if (Math.abs(to - from) < bytes) {
    throw new RangeError(`Cannot copy ${bytes} bytes from offset ${sourceOffset} to ${offset}: the ranges overlap`);
  }
  const toGpu = target.stream.context.ordinal;
  const fromGpu = source.stream.context.ordinal;
  const how = needsKernel(stream, target, source) ? "copyByKernel" : "copy";
  stream.context.call((driver) => {
    if (toGpu === fromGpu || target.onHost || source.onHost) driver[how](to, from, bytes, stream.handle);
    else driver.copyPeer(to, toGpu, from, fromGpu, bytes, stream.handle);
  });
}
