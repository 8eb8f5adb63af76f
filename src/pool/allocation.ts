import type { Stream } from "../device/api.ts";
import type { GpuGraph } from "../device/graph.ts";
import { type Operand, USE_ON } from "../device/kernel.ts";
import { GpuStream } from "../device/stream.ts";
import type { Fence } from "../device/timeline.ts";
import { type Block, NONE } from "../heap/heap.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { Users } from "./users.ts";

export const FREED: Block = -1;

/** A buffer's identity and lifetime: which block it has, who uses it, and freeing it. */
export class Allocation implements Operand {
  readonly #lane: Lane;
  readonly #bytes: number;
  /** Its stream's clock when it was allocated. */
  readonly #born: number;
  /** NONE for an empty buffer. */
  #block: Block;
  #users: Users | null = null;
  #pointer: Deno.PointerValue = null;

  constructor(lane: Lane, block: Block, bytes: number, born = lane.stream.clock) {
    this.#lane = lane;
    this.#bytes = bytes;
    this.#born = born;
    this.#block = block;
  }

  get byteLength(): number {
    return this.#bytes;
  }

  get stream(): GpuStream {
    return this.#lane.stream;
  }

  get address(): number {
    if (this.#block <= NONE || !this.#lane.plain) this.#expose();
    return this.rawAddress();
  }

  get pointer(): Deno.PointerValue {
    if (this.#block <= NONE || !this.#lane.plain) this.#expose();
    return this.#pointer ??= Deno.UnsafePointer.create(BigInt(this.rawAddress()));
  }

  protected rawAddress(): number {
    return this.#block === NONE ? 0 : this.#lane.heap.address(this.#block);
  }

  /** An address read during a capture is likely to end up in the graph, through another library. */
  #expose(): void {
    this.checkLive();
    const { capture } = this.core.context;
    if (capture !== undefined) this.#holdFor(capture);
  }

  free(): void {
    const block = this.#block, lane = this.#lane;
    if (block <= NONE || !lane.plain || this.#users !== null) return this.#freeCarefully();
    this.#block = FREED;
    lane.put(block, this.#bytes);
  }

  #freeCarefully(): void {
    const block = this.#block, lane = this.#lane, core = lane.core;
    if (block === FREED) throw new TypeError(`Double free: this buffer of ${this.#bytes} bytes was freed before`);
    // Closing the pool took the memory already.
    if (core.closed) return void (this.#block = FREED);
    if (lane.stream.graph !== undefined) this.#holdFor(lane.stream.graph);
    // The driver calls come first, so that if one fails the buffer is still whole.
    if (core.cache.pending.backlogged) core.cache.pending.poll();
    const fences = this.userFences();
    this.#block = FREED;
    core.put(lane, this.beforeFree(block), this.#bytes, this.#users, fences);
    this.#users = null;
  }

  [Symbol.dispose](): void {
    if (this.#block !== FREED) this.free();
  }

  recordStream(stream: Stream): void {
    this.checkLive();
    // Another GPU's stream may use pinned memory, or copy from this one.
    const table = stream instanceof GpuStream && this.onHost ? stream.table : this.core.device.streams;
    this.share(table.check(stream));
  }

  [USE_ON](stream: GpuStream): number {
    const lane = this.#lane;
    if (this.#block > NONE && lane.plain && stream === lane.stream && lane.ordered) {
      return lane.heap.address(this.#block);
    }
    this.checkLive();
    if (stream.context !== lane.stream.context && !this.onHost) {
      const [ours, theirs] = [lane.stream.context.ordinal, stream.context.ordinal];
      throw new TypeError(`The buffer belongs to another Device (GPU ${ours}) than the stream (GPU ${theirs})`);
    }
    return this.share(stream);
  }

  /** Notes a use on an open stream of any device, and returns the address. */
  protected share(stream: GpuStream): number {
    const own = this.#lane.stream, core = this.core;
    if (stream.context.driver !== own.context.driver) {
      throw new TypeError("Cannot mix a simulated device's buffers or streams with a real one's");
    }
    if (this.#block === NONE) return 0;
    const known = stream.graph === undefined && this.#users?.streams.includes(stream);
    if (!this.onHost && !known) stream.catchUp(own, this.#born);
    if (stream.graph !== undefined) this.#holdFor(stream.graph);
    else if (stream !== own || this.onHost) this.ensureUsers().addStream(stream);
    if (stream !== own) this.#users!.scratchOf = undefined;
    if (stream.context !== own.context && !core.visitors.has(stream)) {
      for (const old of core.visitors) if (old.closed && old.timeline.idle()) core.visitors.delete(old);
      core.visitors.add(stream);
    }
    return this.rawAddress();
  }

  #holdFor(graph: GpuGraph): Users {
    const users = this.ensureUsers();
    users.addGraph(graph);
    this.core.graphs.track(graph);
    return users;
  }

  /** Ties a buffer that was just allocated in a capture to its graph. */
  adopt(graph: GpuGraph): void {
    this.#holdFor(graph).scratchOf = this.onHost ? undefined : graph;
  }

  protected ensureUsers(): Users {
    return this.#users ??= new Users();
  }

  protected userFences(): Fence[] {
    return this.#users?.fences() ?? [];
  }

  /** A subclass's last word on a free. It returns the block to give back, or NONE to keep it for good. */
  protected beforeFree(block: Block): Block {
    return block;
  }

  protected get core(): PoolCore {
    return this.#lane.core;
  }

  protected get onHost(): boolean {
    return this.core.settings.backend === "pinned";
  }

  protected checkLive(): void {
    if (this.#block === FREED) throw new TypeError(`Use after free: this buffer of ${this.#bytes} bytes was freed`);
    if (this.core.closed) throw new TypeError(`The pool of this buffer of ${this.#bytes} bytes is closed`);
  }

  get [Symbol.toStringTag](): string {
    return this.onHost ? "PinnedBuffer" : "DeviceBuffer";
  }

  [Symbol.for("Deno.customInspect")](): string {
    const where = this.#block === FREED || this.core.closed ? "freed" : `at 0x${this.rawAddress().toString(16)}`;
    return `${this[Symbol.toStringTag]} { ${this.#bytes} bytes, ${where} }`;
  }
}
