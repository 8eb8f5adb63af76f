import { UNIT, unitsFor } from "../heap/block.ts";
import type { Entry } from "../observe/stack.ts";
import { type Home, PoolBuffer } from "../storage/buffer.ts";
import { View } from "../storage/view.ts";
import { checkInteger, checkOptions } from "../util/check.ts";
import { parseSize } from "../util/size.ts";
import type { ResizableBuffer, ResizableOptions } from "./api.ts";
import type { DedicatedStorage } from "./buffers.ts";
import type { PoolCore } from "./core.ts";
import { allocateDedicated, pagesFor } from "./dedicated.ts";

/** What all the handles of a resizable buffer have in common, by its storage. */
const states = new WeakMap<DedicatedStorage, { readonly maxByteLength: number; resizing: boolean }>();

export function allocateResizable(
  core: PoolCore,
  bytes: number,
  options: ResizableOptions,
  entry: Entry,
): ResizableBuffer {
  core.checkOpen();
  checkOptions("allocateResizable()", options, ["maxByteLength", "stream"]);
  const maxByteLength = core.checkLargest(
    "maxByteLength",
    parseSize("maxByteLength", options.maxByteLength, core.memory.totalBytes),
  );
  if (checkInteger("The size in bytes", bytes) > maxByteLength) {
    throw new RangeError(`Cannot allocate ${bytes} bytes with a maxByteLength of ${maxByteLength}`);
  }
  const request = core.request(bytes, options.stream, "host", entry);
  const { graph } = request.cache.stream;
  if (graph !== undefined && core.allocator.captures.heap !== undefined) {
    throw new TypeError("A resizable buffer cannot be in graph memory. Allocate it beforehand, outside the capture.");
  }
  const storage = allocateDedicated(core, request, { mostBytes: maxByteLength });
  states.set(storage, { maxByteLength, resizing: false });
  if (graph !== undefined) storage.holdFor(graph);
  const buffer = ResizablePoolBuffer.over(request.cache as Home, new View(storage));
  return core.finishing(buffer, () => core.announce(storage, request));
}

/** A buffer that grows and shrinks in place. */
class ResizablePoolBuffer extends PoolBuffer implements ResizableBuffer {
  get #storage(): DedicatedStorage {
    return PoolBuffer.viewOf(this).storage as DedicatedStorage;
  }

  override get byteLength(): number {
    return this.#storage.bytes;
  }

  get maxByteLength(): number {
    return states.get(this.#storage)!.maxByteLength;
  }

  resize(bytes: number): void {
    const storage = this.#storage;
    const state = states.get(storage)!;
    PoolBuffer.viewOf(this).checkLive();
    if (checkInteger("The size in bytes", bytes) > state.maxByteLength) {
      throw this.#refusal(RangeError, bytes, `its maxByteLength is ${state.maxByteLength}`);
    }
    if (state.resizing) throw this.#refusal(TypeError, bytes, "it is being resized already");
    if (bytes < storage.bytes) this.#checkShrinkable(bytes);
    if (bytes === storage.bytes) return;
    state.resizing = true;
    try {
      this.#moveEnd(storage.owner as PoolCore, bytes);
    } finally {
      state.resizing = false;
    }
  }

  #checkShrinkable(bytes: number): void {
    if (this.stream.graph !== undefined) throw this.#refusal(TypeError, bytes, "its stream is being captured");
    this.#storage.checkDroppable(bytes, this.#storage.bytes);
    if (this.#storage.graphs > 0) {
      throw this.#refusal(TypeError, bytes, "an open graph uses it, and may reach its end. Close the graph first");
    }
  }

  #refusal(Kind: ErrorConstructor, bytes: number, why: string): Error {
    return new Kind(`Cannot resize ${this.#storage.describe()} to ${bytes} bytes: ${why}`);
  }

  #moveEnd(core: PoolCore, bytes: number): void {
    const storage = this.#storage;
    const { dedicated, dedicated: { range, usedBytes } } = storage;
    const { recorder, debug } = core;
    const stream = this.stream.closed ? core.device.defaultStream : this.stream;
    const request = core.request(Math.max(0, bytes - storage.bytes), stream, "host", this.resize);
    const units = unitsFor(bytes + 2 * core.guardBytes);
    const moreUnits = units - usedBytes / UNIT;
    const record = core.recordOf(storage)!;

    // The driver calls come first, so that if one fails the buffer is as it was.
    debug?.check(record, storage.fences());
    if (bytes > storage.bytes) {
      const placement = pagesFor(range, units * UNIT, () => {
        PoolBuffer.viewOf(this).checkLive();
        storage.account?.checkRoom(bytes);
      });
      storage.account?.checkRoom(bytes);
      core.obtain({ ...request, units: moreUnits, size: "large", placement });
    } else {
      const fences = storage.fences().filter(({ timeline, value }) => !timeline.over(value));
      // Should it grow again, raw work on its stream must not overtake the other streams in the tail.
      if (!this.stream.closed) { for (const fence of fences) stream.follow(fence); }
      range.decommit(range.base + units * UNIT, range.base + range.bytes, fences);
      core.waiters.wake();
    }

    core.memory.cache.usage.resize(moreUnits, moreUnits * UNIT - (bytes - storage.bytes));
    dedicated.usedBytes = units * UNIT;
    storage.resize(bytes);
    storage.account?.setBytes(bytes);
    // Recordings know only allocations and frees, so a change of size is one of each.
    debug?.forget(record);
    recorder.freed(record);
    recorder.reusable(record);
    core.announce(storage, request);
    // The new guards are in no record of uses.
    if (debug !== undefined && stream.context.capture === undefined) stream.synchronize();
    core.collectPages();
    debug?.findings.deliver();
  }

  override get [Symbol.toStringTag](): string {
    return "ResizableBuffer";
  }
}
