// A pool's buffers, from the block that the allocator gives to the one that it takes back, off the fast path.
import type { Allocator } from "../allocator/allocator.ts";
import type { Dedicated } from "../allocator/memory.ts";
import type { Request } from "../allocator/request.ts";
import type { StreamCache } from "../allocator/stream_cache.ts";
import { Access } from "../device/arguments.ts";
import type { GpuGraph } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Fence, Timeline } from "../device/timeline.ts";
import { type Block, bytesOf, NONE, paddingOf, stampOf, unitsIn, unitsOf } from "../heap/block.ts";
import { addressOf } from "../heap/region.ts";
import { type Debug, GUARD_BYTES } from "../observe/debug.ts";
import { type BufferRecord, newRecord } from "../observe/record.ts";
import { Recorder } from "../observe/recorder.ts";
import type { SnapshotFrame } from "../observe/snapshot_format.ts";
import { poolRegionOf } from "../resources/free_lists.ts";
import { BlockStorage } from "../storage/block_storage.ts";
import { type BlockOwner, PoolBuffer } from "../storage/buffer.ts";
import type { SlotPool } from "../storage/copies.ts";
import type { Dependents } from "../storage/dependents.ts";
import { PinnedPoolBuffer } from "../storage/pinned_buffer.ts";
import { type HostViews, PinnedStorage } from "../storage/pinned_storage.ts";
import type { Storage, StorageOwner } from "../storage/storage.ts";
import { PiecewiseStorage } from "./piecewise.ts";
import { preserveAcrossRuns } from "./survivor.ts";

export interface PoolRequest extends Request {
  /** Where the program made it, if stacks are recorded. */
  readonly frames: readonly SnapshotFrame[];
}

/** The storage of a buffer with a virtual range of its own. Its block is `NONE`. */
export class DedicatedStorage extends BlockStorage {
  declare dedicated: Dedicated;
  /** Whether other processes may go on using it after it is freed. */
  shared = false;
}

function dedicatedOf(storage: Storage): Dedicated | undefined {
  return storage instanceof DedicatedStorage ? storage.dedicated : undefined;
}

function bytesHeldBy(storage: BlockStorage): number {
  return dedicatedOf(storage)?.usedBytes ?? bytesOf(storage.block);
}

/** The half of a pool that its buffers call. */
export abstract class Buffers implements StorageOwner, BlockOwner {
  closed = false;
  /** True from the call of `sleep` until `wake` has succeeded. */
  asleep = false;
  /** The stream of sleep's copies, while the pool's pages may be away. */
  sleepStream: GpuStream | undefined;
  /** Whether every buffer gets a record. */
  observed = false;
  debug: Debug | undefined;
  readonly recorder = new Recorder();
  readonly views: HostViews = { open: new Set(), abandoned: [] };
  /** The live buffers in graph memory, which may not outlive the capture. */
  readonly confined = new Set<BlockStorage>();
  abstract readonly allocator: Allocator;
  abstract readonly dependents: Dependents;
  abstract readonly waiters: { wake(): void };
  abstract readonly handlers: { readonly running: boolean };

  abstract allocateStorage(bytes: number, stream: GpuStream): Storage;
  abstract readonly fileSlots: SlotPool;

  abstract borrow(): () => void;
  abstract stage(bytes: number): PinnedStorage;
  abstract stagingExceeds(bytes: number): boolean;

  /** On each side of a buffer. */
  get guardBytes(): number {
    return this.debug === undefined ? 0 : GUARD_BYTES;
  }

  reopen(home: StreamCache): boolean {
    if (!this.closed) this.allocator.memory.cache.activate(home);
    return home.fast;
  }

  newStorage(home: StreamCache, block: Block, bytes: number, readAt: number): BlockStorage {
    const known = block !== NONE && !this.closed;
    const address = known ? addressOf(block) + this.guardBytes : 0;
    const writtenAt = known ? stampOf(block) : undefined;
    const Kind = this.allocator.memory.cache.onHost ? PinnedStorage : BlockStorage;
    return new Kind(home, block, { owner: this, stream: home.stream, address, bytes, writtenAt, readAt });
  }

  /** Makes the buffer for a block that the allocator has just given. */
  deliver(request: PoolRequest, block: Block): PoolBuffer {
    const { cache, bytes } = request;
    const { graph } = cache.stream;
    const { onHost } = this.allocator.memory.cache;
    const buffer = new (onHost ? PinnedPoolBuffer : PoolBuffer)(cache as StreamCache<this>, block, bytes);
    this.allocator.count(request, block);
    if (block === NONE || (graph === undefined && !this.observed)) return buffer;
    const storage = PoolBuffer.viewOf(buffer).storage as BlockStorage;
    storage.inGraphMemory = request.placement !== undefined;
    if (storage.inGraphMemory) this.confined.add(storage);
    // The host may write to pinned memory during the capture, so that is never a temporary.
    if (graph !== undefined && onHost) storage.holdFor(graph);
    else if (graph !== undefined) {
      storage.bornIn(graph, storage.inGraphMemory ? "graph memory" : request.recycled ? "recycled" : "fresh");
    }
    return this.finishing(buffer, () => {
      if (storage.birth?.place === "recycled") this.#watchForInput(storage, graph!);
      if (this.observed) this.announce(storage, request);
    });
  }

  #watchForInput(storage: Storage, graph: GpuGraph): void {
    const { context, handle } = storage.stream;
    const point = context.call((driver) => driver.capturePoint(handle));
    storage.birth!.onInput = () =>
      preserveAcrossRuns(storage, graph, point, (stream) => this.allocateStorage(storage.bytes, stream));
  }

  /** Runs the last step of an allocation. If that throws, the buffer is freed. */
  finishing<B extends PoolBuffer>(buffer: B, step: () => unknown): B {
    try {
      step();
    } catch (error) {
      buffer.free();
      throw error;
    }
    return buffer;
  }

  /** Gives a new or a resized buffer its record, and its guards. */
  announce(storage: Storage, { cache: { stream }, frames }: PoolRequest): void {
    const record = newRecord(storage.address - this.guardBytes, storage.bytes, stream.handle, frames);
    record.label = storage.label;
    this.recorder.allocated(record);
    this.debug?.allocated(record, storage, stream);
  }

  recordOf(storage: Storage): BufferRecord | undefined {
    const { records } = this.recorder;
    return records.size === 0 ? undefined : records.get(storage.address - this.guardBytes);
  }

  #ensureRecord(storage: Storage): BufferRecord {
    const address = storage.address - this.guardBytes;
    const record = this.recordOf(storage) ?? newRecord(address, storage.bytes, storage.stream.handle);
    this.recorder.records.set(address, record);
    return record;
  }

  noteLabel(storage: Storage): void {
    if (storage instanceof PiecewiseStorage) storage.relabel();
    else if (storage.address !== 0) this.recorder.relabel(this.#ensureRecord(storage), storage.label);
  }

  noteGraph(graph: GpuGraph): void {
    this.dependents.addGraph(graph);
  }

  noteStream(timeline: Timeline): void {
    this.dependents.addStream(timeline);
  }

  free(storage: BlockStorage): void {
    const { home, block, stream } = storage;
    if (this.closed) return this.#freeAfterClose(storage);
    if (home.fast && block !== NONE && storage.private && this.recordOf(storage) === undefined) {
      storage.end();
      return home.put(block);
    }
    // An address that was read before a capture may have gone into it, unless the free is a handler's eviction.
    if (stream.graph !== undefined && storage.exposed && !this.handlers.running) storage.holdFor(stream.graph);
    if (storage instanceof PiecewiseStorage) return this.#freePiecewise(storage);
    const record = storage.graphs > 0 && !storage.temporary && storage.address !== 0
      ? this.#ensureRecord(storage)
      : this.recordOf(storage);
    // The steps that may fail come first, so that the buffer is then still live.
    const capturedUses = storage.temporary ? storage.endCapturedUses() : undefined;
    const poisoned = this.#inspect(storage, record);
    if (this.#uncount(storage, record)) {
      if (poisoned) this.debug!.withhold(record!, { block, release: () => this.#giveBack(storage, []) });
      else if (capturedUses !== undefined) this.#recycle(storage, record, capturedUses);
      else this.#dispose(storage, record);
    }
    this.waiters.wake();
    this.debug?.findings.deliver();
  }

  /** The close takes the memory. If that has been put off, it must not report this buffer as a leak. */
  #freeAfterClose(storage: BlockStorage): void {
    const record = storage instanceof PiecewiseStorage ? storage.record : this.recordOf(storage);
    if (record !== undefined) record.freed = true;
    storage.end();
  }

  #freePiecewise(storage: PiecewiseStorage): void {
    storage.uncount();
    if (storage.graphs === 0) this.release(storage);
  }

  /** The part of a free that `debug` adds. Returns whether it has poisoned the buffer. */
  #inspect(storage: BlockStorage, record: BufferRecord | undefined): boolean {
    const { debug } = this;
    let poisoned = false;
    if (debug === undefined || record === undefined || storage.graphs > 0) return false;
    storage.stream.context.ignoringFault(() => {
      if (!debug.check(record, storage.fences()) || (storage instanceof DedicatedStorage && storage.shared)) return;
      // The buffer stays live if this fails, and the poison is then one more use to wait for.
      storage.use(debug.stream, Access.overwrite, 0, storage.bytes);
      debug.poison(record);
      poisoned = true;
    });
    return poisoned;
  }

  /** Stops counting a buffer as live. Returns whether it has memory to give back. */
  #uncount(storage: BlockStorage, record: BufferRecord | undefined): boolean {
    const { block, bytes } = storage;
    const { usage } = this.allocator.memory.cache;
    const dedicated = dedicatedOf(storage);
    const unreachable = storage.end();
    this.confined.delete(storage);
    if (dedicated !== undefined) usage.remove(unitsIn(dedicated.usedBytes), dedicated.usedBytes - bytes | 0, false);
    else if (block === NONE) usage.remove(0, 0, true);
    else usage.remove(unitsOf(block), paddingOf(block), poolRegionOf(block).size === "small");
    if (record !== undefined) {
      this.recorder.freed(record);
      this.debug?.forget(record);
    }
    return unreachable && storage.address !== 0;
  }

  /** Gives a temporary back to the capture that allocated it. */
  #recycle(storage: BlockStorage, record: BufferRecord | undefined, uses: readonly Fence[]): void {
    if (record !== undefined) this.recorder.reusable(record);
    storage.leaveCapture();
    this.allocator.captures.keep(storage.block, storage.home, uses);
  }

  /** Leaves freed memory to the graphs that hold it, or else gives it back. */
  #dispose(storage: BlockStorage, record: BufferRecord | undefined): void {
    const fences = storage.graphs > 0 && !storage.exposed ? [] : storage.fences();
    this.#markEnds(storage, fences);
    if (storage.graphs === 0) return this.#giveBack(storage, fences);
    record!.heldByGraph = true;
    this.allocator.captures.freedBytes += bytesHeldBy(storage);
  }

  /** Gives a freed buffer's fences events of their own, so that it does not wait for later work too. */
  #markEnds(storage: BlockStorage, fences: readonly Fence[]): void {
    const { home, stream, exposed } = storage;
    try {
      for (const fence of fences) {
        const { timeline, value } = fence;
        // A free may be part of teardown, after another library has destroyed its stream.
        if (timeline.wouldTouchForeign(value)) continue;
        // Pages can go at once if their stream is idle, where a new event would take a while to pass.
        if (storage instanceof DedicatedStorage) timeline.over(value);
        else if (home.ordered && stream.timeline.follows(fence)) continue;
        else if (exposed || !storage.onHost || stream.table.concurrent) timeline.signal(value);
      }
    } catch {
      // A fence is valid without its event, and the program's next call meets the same failure.
    }
  }

  release(storage: BlockStorage): void {
    if (this.closed || storage.address === 0 || storage.inGraphMemory) return;
    if (storage instanceof PiecewiseStorage) {
      storage.giveBack();
      this.waiters.wake();
      return this.collectPages();
    }
    if (this.views.abandoned.includes(storage.address)) return;
    this.allocator.captures.freedBytes -= bytesHeldBy(storage);
    this.#giveBack(storage, storage.fences());
  }

  #giveBack(storage: BlockStorage, fences: readonly Fence[]): void {
    const { memory } = this.allocator;
    const record = this.recordOf(storage);
    const onReusable = record && (() => this.recorder.reusable(record));
    const dedicated = dedicatedOf(storage);
    if (dedicated === undefined) return memory.cache.release(storage.block, storage.home, fences, onReusable);
    memory.closeDedicated(dedicated, this.withSleep(fences), onReusable);
    this.collectPages();
  }

  /** Pages that are given up while the pool sleeps must outlast its copies. */
  withSleep(fences: readonly Fence[]): readonly Fence[] {
    return this.sleepStream === undefined ? fences : [...fences, this.sleepStream.timeline.now()];
  }

  /** Unmaps what has finished. If the driver fails, the release queue keeps the step for its next turn. */
  collectPages(): void {
    try {
      if (!this.asleep && !this.closed) this.allocator.memory.pager?.releases.poll({ closing: true });
    } catch {
      // The memory is freed as far as the program goes, so there is nothing that it could try again.
    }
  }

  /** Frees what a failed capture has left in graph memory. Its blocks go with the capture. */
  protected evictConfined(): void {
    for (const storage of this.confined) {
      const record = this.recordOf(storage);
      storage.takenBecause = "its capture failed";
      this.#uncount(storage, record);
      if (record !== undefined) this.recorder.reusable(record);
    }
  }
}
