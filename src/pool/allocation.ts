import { checkNoMore, show } from "../check.ts";
import type { Stream } from "../device/api.ts";
import { GpuGraph } from "../device/graph.ts";
import { type Operand, USE_ON } from "../device/arguments.ts";
import { GpuStream } from "../device/stream.ts";
import type { Block } from "../heap/block.ts";
import type { PoolCore } from "./core.ts";
import type { Lane } from "./lane.ts";
import { Users } from "./users.ts";
import { GUARD_BYTES } from "./watch/guards.ts";

/** A buffer's identity and lifetime: which block it has, who uses it, and freeing it. */
export class Allocation implements Operand {
  readonly #lane: Lane;
  readonly #bytes: number;
  /** Null for an empty buffer, and once freed. */
  #block: Block | null;
  #freed: boolean;
  #label = "";
  #users: Users | null = null;
  #pointer: Deno.PointerValue = null;

  constructor(lane: Lane, block: Block | null, bytes: number) {
    this.#lane = lane;
    this.#bytes = bytes;
    this.#block = block;
    this.#freed = block === null && bytes > 0;
  }

  get byteLength(): number {
    return this.#bytes;
  }

  get stream(): GpuStream {
    return this.#lane.stream;
  }

  get label(): string {
    return this.#label;
  }

  set label(label: string) {
    this.checkLive();
    if (typeof label !== "string") throw new TypeError(`A label must be a string, not ${show(label)}`);
    this.#label = label;
    if (this.#block === null) return;
    this.core.recorder.tenantOf(this.#block, this.#bytes, this.stream).label = label;
    // Keeps its free off the plain path, which would leave the label on the block.
    this.ensureUsers();
  }

  get address(): number {
    if (this.#block === null || !this.#lane.plain) this.#expose();
    return this.rawAddress();
  }

  get pointer(): Deno.PointerValue {
    if (this.#block === null || !this.#lane.plain) this.#expose();
    return this.#pointer ??= Deno.UnsafePointer.create(BigInt(this.rawAddress()));
  }

  protected rawAddress(): number {
    return this.#block === null ? 0 : this.#block.address + (this.core.guards === undefined ? 0 : GUARD_BYTES);
  }

  /** An address read during a capture is likely to end up in the graph, through another library. */
  #expose(): void {
    this.checkLive();
    const capture = GpuGraph.capturedOn(this.core.context);
    if (capture !== undefined) this.#holdFor(capture);
  }

  free(...extra: unknown[]): void {
    checkNoMore("free() takes no stream (call recordStream() before it)", extra);
    const block = this.#block, lane = this.#lane;
    if (block === null || !lane.plain || this.#users !== null) return this.#freeCarefully();
    this.#forget();
    lane.put(block, this.#bytes);
  }

  #freeCarefully(): void {
    const block = this.#block, lane = this.#lane, core = lane.core;
    if (this.#freed) throw new TypeError(`Double free: ${this.#describe()} was freed before`);
    // Closing the pool took the memory already.
    if (core.closed) return this.#forget();
    if (lane.stream.graph !== undefined) this.#holdFor(lane.stream.graph);
    // The driver calls come first, so that if one fails the buffer is still whole.
    if (core.cache.pending.backlogged) core.cache.pending.poll();
    const fences = this.#users?.fences() ?? [];
    if (block !== null) core.guards?.inspect(block, this.#users);
    this.#forget();
    core.put(lane, this.beforeFree(block), this.#bytes, this.#users, fences);
    this.#users = null;
    core.guards?.deliver();
  }

  #forget(): void {
    this.#block = null;
    this.#freed = true;
  }

  [Symbol.dispose](): void {
    if (!this.#freed) this.free();
  }

  recordStream(stream: Stream): void {
    this.checkLive();
    // Another GPU's stream may use pinned memory, or copy from this one.
    const table = stream instanceof GpuStream && this.onHost ? stream.table : this.core.device.streams;
    this.share(table.check(stream));
  }

  [USE_ON](stream: GpuStream): number {
    const lane = this.#lane;
    if (this.#block !== null && lane.plain && stream === lane.stream && lane.ordered) {
      return this.#block.address;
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
    if (this.#block === null) return 0;
    const known = stream.graph === undefined && this.#users?.streams.includes(stream);
    if (!this.onHost && !known) stream.catchUp(own, this.#block.born);
    if (stream.graph !== undefined) this.#holdFor(stream.graph);
    else if (stream !== own || this.onHost) this.ensureUsers().addStream(stream);
    if (stream !== own) this.#users!.scratchOf = undefined;
    if (stream.context !== own.context) core.noteVisitor(stream.timeline);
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

  /** A subclass's last word on a free. It returns the block to give back, or null to keep it for good. */
  protected beforeFree(block: Block | null): Block | null {
    return block;
  }

  protected get core(): PoolCore {
    return this.#lane.core;
  }

  get onHost(): boolean {
    return this.core.settings.backend === "pinned";
  }

  protected checkLive(): void {
    if (this.#freed) throw new TypeError(`Use after free: ${this.#describe()} was freed`);
    if (this.core.closed) throw new TypeError(`The pool of ${this.#describe()} is closed`);
  }

  #describe(): string {
    return `${this.#label === "" ? "this buffer" : `the buffer ${show(this.#label)}`} of ${this.#bytes} bytes`;
  }

  get [Symbol.toStringTag](): string {
    return this.onHost ? "PinnedBuffer" : "DeviceBuffer";
  }

  [Symbol.for("Deno.customInspect")](): string {
    const where = this.#freed || this.core.closed ? "freed" : `at 0x${this.rawAddress().toString(16)}`;
    return `${this[Symbol.toStringTag]} { ${this.#label && `${show(this.#label)}, `}${this.#bytes} bytes, ${where} }`;
  }
}
