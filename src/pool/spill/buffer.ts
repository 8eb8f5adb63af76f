// What a program holds of a spillable buffer, and the ordinary buffers that `hold()` gives.
import { Access } from "../../device/arguments.ts";
import type { GpuGraph } from "../../device/graph.ts";
import { bringIn, bringInOperands } from "../../device/residency.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Timeline } from "../../device/timeline.ts";
import { UNIT } from "../../heap/block.ts";
import type { Entry } from "../../observe/stack.ts";
import { type Home, PoolBuffer } from "../../storage/buffer.ts";
import type { GraphUses } from "../../storage/graph_uses.ts";
import { Storage, type StorageOwner } from "../../storage/storage.ts";
import { View } from "../../storage/view.ts";
import { checkBoolean, checkNoMore, checkOptions } from "../../util/check.ts";
import { roundUp } from "../../util/size.ts";
import type { HoldOptions, SpillableBuffer } from "../api.ts";
import type { PoolCore } from "../core.ts";
import { FrameMapping } from "./frames.ts";
import { Spill } from "./spill.ts";
import { SpillableStorage } from "./storage.ts";

export function allocateSpillable(
  core: PoolCore,
  bytes: number,
  stream: unknown,
  entry: Entry,
): SpillableBuffer {
  const buffer = reserveSpillable(core, bytes, stream, entry);
  const storage = PoolBuffer.viewOf(buffer).storage as SpillableStorage;
  return core.finishing(buffer, () => (core.spilling as Spill).giveFrames(storage));
}

/** A spillable buffer that gets its pages only when it is first used. */
export function reserveSpillable(
  core: PoolCore,
  bytes: number,
  stream: unknown,
  entry: Entry,
): PoolBuffer & SpillableBuffer {
  const given = core.request(bytes, stream, "host", entry);
  const pager = core.memory.openPager();
  const pageBytes = roundUp(bytes, pager.granularity);
  const request = { ...given, units: pageBytes / UNIT, placement: undefined };
  if (!core.allocator.possible(request)) core.giveUp(request);
  const addressBytes = Math.max(pageBytes, pager.granularity);
  const base = pager.reserveAddresses(addressBytes);
  if (base === undefined) throw core.explain(request);
  const spill = core.spilling as Spill | undefined ?? new Spill(core);
  const storage = new SpillableStorage(core, request, new FrameMapping(pager, base, addressBytes), spill);
  spill.add(storage);
  return SpillablePoolBuffer.over(request.cache as Home, new View(storage));
}

class SpillablePoolBuffer extends PoolBuffer implements SpillableBuffer {
  #liveStorage(): SpillableStorage {
    const view = PoolBuffer.viewOf(this);
    view.checkLive();
    return view.storage as SpillableStorage;
  }

  get resident(): boolean {
    const { storage, freed } = PoolBuffer.viewOf(this);
    const { missingBytes, prefetched, owner } = storage as SpillableStorage;
    return !freed && !owner.closed && !owner.asleep && (missingBytes === 0 || prefetched === "moving");
  }

  prefetch(...extra: unknown[]): void {
    checkNoMore("prefetch() takes no stream (it uses one of the pool's)", extra);
    const storage = this.#liveStorage();
    storage.residency.prefetch(storage);
  }

  hold(options: HoldOptions = {}): PoolBuffer {
    checkOptions("hold()", options, ["stream", "readOnly"]);
    const readOnly = checkBoolean("readOnly", options.readOnly ?? false);
    this.#liveStorage();
    const stream = this.stream.resolve(options.stream);
    bringInOperands(stream, [this]);
    const parent = this.#liveStorage();
    const { start, bytes } = PoolBuffer.viewOf(this);
    stream.beginWork();
    parent.use(stream, readOnly ? Access.read : Access.update, start, start + bytes);
    const held = new HeldStorage(new Hold(parent, stream), { stream, start, bytes, readOnly });
    return PoolBuffer.over({ stream, owner: parent.owner, fast: false }, new View(held));
  }

  override subarray(begin: number, end?: number): SpillablePoolBuffer {
    const part = PoolBuffer.viewOf(this).subarray(begin, end);
    return SpillablePoolBuffer.over((part.storage as SpillableStorage).home as Home, part);
  }

  override get [Symbol.toStringTag](): string {
    return "SpillableBuffer";
  }
}

/** Owns a held storage: it keeps the parent alive and on the GPU until that is freed. */
class Hold implements StorageOwner {
  readonly parent: SpillableStorage;
  /** A hold that begins in a capture has yet to bring the bytes back. Each launch of the graph does. */
  pinned: boolean;

  constructor(parent: SpillableStorage, stream: GpuStream) {
    this.parent = parent;
    this.pinned = stream.graph === undefined;
    parent.handles++;
    parent.keepers++;
    parent.pins += Number(this.pinned);
  }

  get closed(): boolean {
    return this.parent.owner.closed;
  }

  get asleep(): boolean {
    return this.parent.owner.asleep;
  }

  noteGraph(graph: GpuGraph): void {
    this.parent.holdFor(graph);
  }

  noteStream(timeline: Timeline): void {
    this.parent.owner.noteStream(timeline);
  }

  noteLabel(): void {}

  borrow(): () => void {
    return this.parent.owner.borrow();
  }

  beginTransfer(): Disposable {
    return this.parent.owner.beginTransfer();
  }

  free(held: HeldStorage): void {
    const { parent } = this;
    held.noteRawWork();
    held.end();
    parent.pins -= Number(this.pinned);
    parent.dropHandle();
    parent.dropKeeper();
    parent.owner.waiters.wake();
  }

  release(): void {}
}

/** Some bytes of a spillable buffer, with an address. It shares that buffer's record of uses. */
class HeldStorage extends Storage {
  declare readonly owner: Hold;
  readonly #start: number;
  readonly #readOnly: boolean;

  constructor(owner: Hold, options: { stream: GpuStream; start: number; bytes: number; readOnly: boolean }) {
    const { stream, start, bytes, readOnly } = options;
    const { address, uses } = owner.parent;
    super({ owner, stream, address: address + start, bytes, shared: { uses, origin: start } });
    this.#start = start;
    this.#readOnly = readOnly;
    this.exposed = true;
  }

  override get writable(): boolean {
    return !this.#readOnly;
  }

  override get pagesMayGo(): boolean {
    return true;
  }

  override get evictable(): SpillableStorage | undefined {
    return this.owner.pinned ? undefined : this.owner.parent;
  }

  override use(stream: GpuStream, access: Access, start: number, end: number): number {
    if (this.#readOnly && access === Access.overwrite) {
      throw new TypeError(`Cannot write to ${this.describe()}: it is held with readOnly`);
    }
    const address = super.use(stream, access, start, end);
    const writes = access !== Access.read && stream.graph === undefined;
    if (writes) this.owner.parent.noteWrite(this.#start + start, this.#start + end);
    return address;
  }

  override expose(): void {
    const { owner, owner: { parent } } = this;
    if (!owner.pinned && this.stream.context.capture === undefined) {
      bringIn([parent]);
      parent.use(this.stream, this.#readOnly ? Access.read : Access.update, this.#start, this.#start + this.bytes);
      parent.pins++;
      owner.pinned = true;
    }
    super.expose();
  }

  /** Work through its pointer may go into the graph, and may write. */
  override holdFor(graph: GpuGraph): GraphUses {
    const graphUses = super.holdFor(graph);
    if (!this.#readOnly && !graph.closed) graphUses.add(this.uses, this.useOf(true));
    return graphUses;
  }

  /** Enters the work through its pointer in the record, so that an eviction and later uses follow it. */
  noteRawWork(): void {
    if (this.stream.graph !== undefined) this.holdFor(this.stream.graph);
    if (!this.owner.pinned) return;
    if (!this.#readOnly) this.owner.parent.noteWrite(this.#start, this.#start + this.bytes);
    const use = this.useOf(!this.#readOnly);
    this.uses.recordGraphs(use);
    this.uses.add(use, this.rawWork());
  }
}
