import { Access } from "../device/arguments.ts";
import type { GpuGraph } from "../device/graph.ts";
import type { Evictable } from "../device/residency.ts";
import { GpuStream } from "../device/stream.ts";
import { type Fence, type Timeline, unpassed } from "../device/timeline.ts";
import { show } from "../util/check.ts";
import { SweptSet } from "../util/swept_set.ts";
import { type Birthplace, CaptureBirth } from "./capture_birth.ts";
import { type Borrower, GraphUses, type Held } from "./graph_uses.ts";
import { type Use, Uses } from "./uses.ts";

/** A buffer that has not been read since it was allocated. No stamp is negative. */
export const NEVER = -1;

/** Whoever the memory goes back to: a pool, or the device for memory from elsewhere. */
export interface StorageOwner {
  readonly closed: boolean;
  readonly asleep: boolean;
  /** A graph has to be closed before the memory goes, and another device's stream waited for. */
  noteGraph(graph: GpuGraph): void;
  noteStream(timeline: Timeline): void;
  noteLabel(storage: Storage): void;
  /** Keeps all its memory, even past its own close and its device's, until the result is called. */
  borrow(): () => void;
  /** For an owner that can sleep: it must not until the result is disposed of. */
  beginTransfer?(): Disposable;
  /** The last handle is being freed. It calls `storage.end()`, unless it throws. */
  free(storage: Storage): void;
  /** The last graph that held a freed storage has been closed. */
  release(storage: Storage): void;
}

export interface StorageOptions {
  readonly owner: StorageOwner;
  readonly stream: GpuStream;
  readonly address: number;
  readonly bytes: number;
  /** Its stream's stamps at its allocation or latest write, and at its latest read. Default: now, and never. */
  readonly writtenAt?: number;
  readonly readAt?: number;
  /** For memory that other storages stand for too: their common record, and where in that it begins. */
  readonly shared?: { readonly uses: Uses; readonly origin: number };
  readonly readOnly?: boolean;
}

function isOver(stream: GpuStream): boolean {
  return stream.closed && stream.timeline.over(stream.timeline.nextValue);
}

/** Memory with a count of handles and a record of uses. A buffer on one stream, with one handle, needs none. */
export class Storage implements Held {
  readonly owner: StorageOwner;
  readonly stream: GpuStream;
  readonly address: number;
  bytes: number;
  label = "";
  /** How many handles own it, and how many open graphs hold it. */
  handles = 1;
  graphs = 0;
  /** Counts the frees of views that have subarrays, so that those need not look at their parents on every use. */
  parentsEnded = 0;
  /** Why it was freed, if the program did not do that. Each handle may then still be freed once. */
  takenBecause: string | undefined;
  /** Whether the program has its address, and so may queue work on it that is in no record. */
  exposed = false;
  /** Whether the program has really read it. Memory that the host unmaps is `exposed` from the start. */
  addressRead = false;
  /** The other libraries that have been given some of it, and have yet to let go. */
  borrowers: Borrower[] | undefined;
  /** How many of its handles stand for those, or for holds. Work through them cannot be refused, so they outlast `take`. */
  keepers = 0;
  birth: CaptureBirth | undefined;
  /** The latest graph to have captured a use of it. */
  protected lastCapture: GpuGraph | undefined;
  readonly #readOnly: boolean;
  readonly #origin: number;
  /** Until there is a record, these stamps are all that is known, and all that is needed. */
  #writtenAt: number;
  #readAt: number;
  #uses: Uses | undefined;
  /** The most bytes that it has had. */
  #extent: number;
  /** The other streams that have used it, and the latest of them. */
  #visitors: SweptSet<GpuStream> | undefined;
  #lastVisitor: GpuStream | undefined;
  /** Once it is freed, the end of the work that may have its address. */
  #rawWork: Fence[] | undefined;
  #transferring = false;
  #onFreed: (() => void)[] | undefined;

  constructor({ owner, stream, address, bytes, writtenAt, readAt, shared, readOnly }: StorageOptions) {
    this.owner = owner;
    this.stream = stream;
    this.address = address;
    this.bytes = this.#extent = bytes;
    this.#writtenAt = writtenAt ?? stream.timeline.stamp;
    this.#readAt = readAt ?? NEVER;
    this.#uses = shared?.uses;
    this.#origin = shared?.origin ?? 0;
    this.#readOnly = readOnly ?? false;
  }

  get freed(): boolean {
    return this.handles === 0;
  }

  get writable(): boolean {
    return !this.#readOnly;
  }

  /** Whether the host uses it directly, and every GPU can reach it. */
  get onHost(): boolean {
    return false;
  }

  /** What has to be brought back before it is used, if its bytes may be away from the GPU. */
  get evictable(): Evictable | undefined {
    return undefined;
  }

  /** Whether its addresses may lose their pages while it is live. */
  get pagesMayGo(): boolean {
    return false;
  }

  /** For memory with gaps: throws unless some bytes, which are about to be copied or filled, have pages. */
  checkBacked?(start: number, end: number): void;

  /** Whether only its own stream has used it, and that outside any capture. */
  get private(): boolean {
    return this.#uses === undefined && this.graphs === 0;
  }

  get uses(): Uses {
    return this.#uses ?? this.#beginRecord();
  }

  /** From here on its own stream's uses go into the record too, and the stamps stay as they are. */
  #beginRecord(): Uses {
    if (this.#uses !== undefined) return this.#uses;
    this.#uses = new Uses();
    if (this.#readAt !== NEVER) this.#uses.add(this.useOf(false), [this.stream.timeline.fenceAt(this.#readAt)]);
    return this.#uses;
  }

  useOf(writes: boolean, start = 0, end = this.#extent): Use {
    return { start: this.#origin + start, end: this.#origin + end, writes };
  }

  /** The work from before its record began. Pinned memory has none, since it is idle when it is allocated. */
  #earlierWork(): Fence[] {
    return this.onHost ? [] : [this.stream.timeline.fenceAt(this.#writtenAt)];
  }

  /** Orders a stream after the earlier uses of some bytes that conflict with this one. Returns their address. */
  use(stream: GpuStream, access: Access, start: number, end: number, partly?: "partly"): number {
    const { bytes } = this;
    const whole = end - start === bytes && partly === undefined;
    const writes = access !== Access.read && !this.#readOnly;
    if (this.#uses?.inTransfer && !this.#transferring && stream.graph === undefined && start < end) {
      this.#uses.checkTransfers(this.useOf(writes, start, end));
    }
    // The GPU would refuse too, but with a fault that ends its use for the whole process.
    if (this.#readOnly && access === Access.overwrite) {
      throw new TypeError(`Cannot write to ${this.describe()}: it was shared with readOnly`);
    }
    const own = stream === this.stream;
    if (this.birth !== undefined) this.#admit(stream, access, whole);
    if (!own && stream !== this.#lastVisitor) this.#welcome(stream);
    if (start === end) return 0;
    if (this.borrowers !== undefined) this.#followBorrowers(stream);
    // With one stream in use, the parts of a buffer need not be told apart.
    const inParts = !whole && (stream.table.concurrent || this.onHost);
    if (stream.graph !== undefined) this.#capture(stream, this.useOf(writes, start, end));
    else if (this.#uses !== undefined || inParts || this.onHost) {
      this.uses.order(stream, this.#origin + (inParts ? start : 0), this.#origin + (inParts ? end : bytes), writes);
    } else if (writes) this.#writtenAt = stream.timeline.stamp;
    else this.#readAt = stream.timeline.stamp;
    return this.address + start;
  }

  /** The same for a file's transfer, which has claimed those bytes. */
  useForTransfer(stream: GpuStream, access: Access, start: number, end: number): number {
    this.#transferring = true;
    try {
      return this.use(stream, access, start, end);
    } finally {
      this.#transferring = false;
    }
  }

  /** Their work is in no record. */
  #followBorrowers(stream: GpuStream): void {
    for (const borrower of this.borrowers!) stream.follow(borrower.stream.timeline.now());
  }

  #admit(stream: GpuStream, access: Access, whole: boolean): void {
    if (this.birth!.admit(stream, access, whole)) return;
    throw new TypeError(
      `Cannot use ${this.describe()} on a stream outside its capture: it is in graph memory. Make that stream wait ` +
        "for an event of the capturing one first.",
    );
  }

  #welcome(stream: GpuStream): void {
    if (stream.context.driver !== this.stream.context.driver) {
      throw new TypeError("Cannot mix a simulated device's buffers or streams with a real one's");
    }
    if (this.address === 0) return;
    this.#beginRecord();
    // Work through its address has most likely made its bytes, and is in no record.
    const afterRawWork = this.addressRead && !this.onHost && !this.#visitors?.has(stream) && stream.graph === undefined;
    for (const fence of afterRawWork ? [this.stream.timeline.now()] : this.#earlierWork()) stream.followUse(fence);
    if (stream.graph !== undefined) return;
    (this.#visitors ??= new SweptSet(isOver)).add(stream);
    this.owner.noteStream(stream.timeline);
    this.#lastVisitor = stream;
  }

  #capture(stream: GpuStream, use: Use): void {
    const graph = this.holdFor(stream.graph!);
    this.lastCapture = stream.graph;
    graph.order(this.uses, stream, use);
    graph.add(this.uses, use);
  }

  /** Keeps the memory for a graph, whose first run follows the work from before the record. */
  holdFor(graph: GpuGraph): GraphUses {
    const graphUses = GraphUses.of(graph);
    if (graph.closed || graphUses.held.has(this)) return graphUses;
    this.#beginRecord();
    for (const fence of this.#earlierWork()) graph.require(fence);
    graphUses.held.add(this);
    this.graphs++;
    this.owner.noteGraph(graph);
    return graphUses;
  }

  /** Ties it to the capture that has just allocated it. */
  bornIn(graph: GpuGraph, place: Birthplace): void {
    const graphUses = this.holdFor(graph);
    const all = this.useOf(true);
    this.birth = new CaptureBirth(graph, place);
    graphUses.order(this.uses, this.stream, all);
    if (place !== "recycled") return;
    graph.survivors++;
    // The temporary may have come from another of the capture's streams, whose earlier work can still be using it.
    this.uses.add(all, graph.fences());
    graphUses.add(this.uses, all);
  }

  /** Whether a free now would give its memory back to the capture that allocated it. */
  get temporary(): boolean {
    return this.birth !== undefined && !this.birth.escaped && this.birth.graph === this.stream.graph;
  }

  /** The ends of a temporary's uses in its capture. It may make its stream wait for some. */
  endCapturedUses(): Fence[] {
    const { graph, streams } = this.birth!;
    const own = this.stream;
    const fences = GraphUses.of(graph).captureFences(this.uses);
    if (!this.exposed) return fences;
    const raw = Array.from(streams, ({ current }) => current.now());
    // If the program has joined its side streams, waiting for the little that they may have queued since costs less
    // than not reusing the memory.
    if (fences.every((fence) => own.current.follows(fence))) { for (const fence of raw) own.follow(fence); }
    return fences.concat(raw);
  }

  /** Takes a freed temporary from its graph. Nothing outside that can use it, so its runs need not be ordered. */
  leaveCapture(): void {
    const { graph, place } = this.birth!;
    GraphUses.of(graph).forget(this, this.uses);
    if (place === "recycled") graph.survivors--;
    this.graphs--;
  }

  /** The program has read its address. During a capture, that is likely to end up in the graph. */
  expose(): void {
    const graph = this.stream.context.capture as GpuGraph | undefined;
    this.exposed = this.addressRead = true;
    if (graph === undefined || this.address === 0) return;
    this.holdFor(graph).add(this.uses, this.useOf(false));
  }

  /** Any device's stream will do, since another library may use the address there. */
  recordStream(named: unknown): void {
    const stream = (named instanceof GpuStream ? named : this.stream).table.check(named);
    if (this.birth !== undefined) this.#admit(stream, Access.read, false);
    const behind = stream.graph === undefined && !this.#earlierWork().every((fence) => stream.timeline.follows(fence));
    if (behind && stream.context.driver === this.stream.context.driver) stream.follow(this.stream.timeline.mark());
    if (stream !== this.stream) this.#welcome(stream);
    if (stream.graph !== undefined && this.address !== 0) this.#capture(stream, this.useOf(false));
    this.exposed = true;
  }

  /** The end of what is queued on the streams that may have its address. */
  protected rawWork(): Fence[] {
    if (!this.exposed) return [];
    return this.#rawWork ?? [this.stream, ...this.#visitors ?? []].map(({ timeline }) => timeline.now());
  }

  /** The end of all the work on some of its bytes, by default on all. */
  fences(start?: number, end?: number): Fence[] {
    return unpassed(this.#earlierWork(), this.uses.before(this.useOf(true, start, end)), this.rawWork());
  }

  /** Throws if a file's transfer or another library has bytes that are about to lose their pages. */
  checkDroppable(start: number, end: number): void {
    this.stream.context.exports?.collect();
    this.#uses?.checkTransfers(this.useOf(true, start, end));
    if (this.borrowers?.some((borrower) => borrower.start < end && start < borrower.end)) {
      throw new TypeError(
        `Cannot drop bytes ${start} to ${end} of ${this.describe()}: another library has a tensor over them`,
      );
    }
  }

  /** Frees it on the program's behalf, however many handles it has, as soon as it has no keepers. */
  take(reason: string): void {
    if (this.freed) return;
    if (this.keepers === 0) this.owner.free(this);
    this.takenBecause = reason;
  }

  /** The end of a keeper, whose handle has been dropped. */
  dropKeeper(): void {
    if (--this.keepers === 0 && this.takenBecause !== undefined) this.take(this.takenBecause);
  }

  resize(bytes: number): void {
    this.bytes = bytes;
    this.#extent = Math.max(this.#extent, bytes);
  }

  /** `listener` must not call the driver. */
  whenFreed(listener: () => void): void {
    (this.#onFreed ??= []).push(listener);
  }

  dropHandle(): void {
    if (this.handles > 1) this.handles--;
    else this.owner.free(this);
  }

  /** Ends all its handles. Returns false if the memory can still be reached, and must never be used again. */
  end(): boolean {
    this.handles = 0;
    if (this.exposed && !this.private) this.#rawWork = this.rawWork();
    if (this.#onFreed !== undefined) { for (const listener of this.#onFreed.splice(0)) listener(); }
    return true;
  }

  graphClosed(): void {
    if (this.birth?.graph.closed) this.birth = undefined;
    if (--this.graphs === 0 && this.freed) this.owner.release(this);
  }

  /** Throws if its pool is closed or asleep. */
  checkOwner(): void {
    if (this.owner.closed) throw new TypeError(`The pool or device of ${this.describe()} is closed`);
    if (this.owner.asleep) throw new TypeError(`The pool of ${this.describe()} is asleep; await pool.wake() first`);
  }

  describe(unlabelled = "this buffer"): string {
    return `${this.label === "" ? unlabelled : `the buffer ${show(this.label)}`} of ${this.bytes} bytes`;
  }
}
