import { checkString, show } from "../../util/check.ts";
import type { Stream } from "../../device/api.ts";
import { GpuGraph } from "../../device/graph.ts";
import { GpuStream } from "../../device/stream.ts";
import type { Timeline } from "../../device/timeline.ts";
import { allocatedAt, type Block, NONE } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import type { Freeable } from "../allocator/free.ts";
import type { Confined } from "../allocator/graphs.ts";
import type { Lane } from "../cache/lane.ts";
import { Users } from "./users.ts";

/** What a buffer's lifetime needs of its pool. */
export interface OwningPool {
  readonly state: { readonly closed: boolean; readonly asleep: boolean };
  /** From the start of a block to its buffer. */
  readonly guardBytes: number;
  /** Opens a lane's fast paths again, if nothing speaks against it. */
  activate(lane: Lane): void;
  setLabel(buffer: Freeable, label: string): void;
  /** A graph is to be closed with the pool. */
  track(graph: GpuGraph): void;
  /** Another device's stream is to be waited for before the pool closes. */
  noteVisitor(timeline: Timeline): void;
  free(buffer: Freeable): void;
  /** Frees it without a driver call, and without giving its block back. */
  evict(buffer: Freeable): void;
}

/** The bytes that a handle stands for: all of a buffer, or a part of one. */
export interface Extent {
  readonly whole: Lifetime;
  /** Where in the whole it begins. */
  readonly start: number;
  readonly bytes: number;
  readonly freed: boolean;
  label: string;
  /** Throws unless it can be used now. */
  checkLive(): void;
  /** Its address, for a program to read. */
  exposeAddress(): number;
  /** Notes that a kernel on `stream` is about to use it, and returns its address. */
  useInKernel(stream: GpuStream): number;
  recordStream(stream: Stream): void;
  free(): void;
}

/** A buffer from its allocation to its free: which block it has, and which streams and graphs use it. */
export class Lifetime implements Extent, Freeable, Confined {
  readonly lane: Lane;
  bytes: number;
  /** `NONE` for an empty buffer, and once freed. */
  block: Block;
  users: Users | null = null;
  freed: boolean;
  /** Why it was freed, if the program did not do that. The program may then still free it once. */
  takenBecause: string | undefined;
  /** Hears of its free. It must not call the driver. */
  onEnd: (() => void) | undefined;
  protected readonly pool: OwningPool;
  readonly #address: number;
  #label = "";

  /** `address` is for memory that is not where the pool would have put it. */
  constructor(pool: OwningPool, lane: Lane, block: Block, bytes: number, address?: number) {
    this.pool = pool;
    this.lane = lane;
    this.bytes = bytes;
    this.block = block;
    this.freed = block === NONE && bytes > 0;
    this.#address = address ?? (block === NONE || pool.state.closed ? 0 : addressOf(block) + pool.guardBytes);
  }

  get whole(): this {
    return this;
  }

  get start(): number {
    return 0;
  }

  get poolClosed(): boolean {
    return this.pool.state.closed;
  }

  /** Whether the GPU of any device can reach it. */
  get onHost(): boolean {
    return false;
  }

  get label(): string {
    return this.#label;
  }

  set label(label: string) {
    this.checkLive();
    this.#label = checkString("A label", label);
    if (this.block === NONE) return;
    this.pool.setLabel(this, label);
    // The plain free would leave the label on the block.
    this.freeCarefully();
  }

  /** Keeps its free off the plain path. */
  freeCarefully(): void {
    this.ensureUsers();
  }

  /** An address read during a capture is likely to end up in the graph. */
  exposeAddress(): number {
    if (this.block !== NONE && this.lane.plain) return this.#address;
    this.checkLive();
    this.pool.activate(this.lane);
    const capture = GpuGraph.capturedOn(this.lane.stream.context);
    if (capture !== undefined) this.holdFor(capture).exposed = true;
    return this.#address;
  }

  /** For the pool's own use, which says nothing about who uses the memory. */
  get address(): number {
    return this.#address;
  }

  recordStream(stream: Stream): void {
    this.checkLive();
    // Any Device's stream will do, since another library may use the pointer there.
    this.noteUse((stream instanceof GpuStream ? stream : this.lane.stream).table.check(stream));
  }

  useInKernel(stream: GpuStream): number {
    const { lane } = this;
    if (this.block !== NONE && lane.plain && stream === lane.stream) return this.#address;
    this.checkLive();
    this.pool.activate(lane);
    if (!this.onHost) lane.stream.context.checkOwnsStream(stream.context, "The buffer");
    return this.noteUse(stream);
  }

  /** Notes a use on an open stream of any device, and returns its address. */
  noteUse(stream: GpuStream): number {
    const own = this.lane.stream;
    if (stream.context.driver !== own.context.driver) {
      throw new TypeError("Cannot mix a simulated device's buffers or streams with a real one's");
    }
    if (this.block === NONE) return 0;
    if (this.users?.confined && stream.graph !== own.graph) {
      throw new TypeError(
        `Cannot use ${this.describe()} on a stream outside its capture: it is in graph memory. Make that stream wait ` +
          "for an event of the capturing one first.",
      );
    }
    this.orderUse(stream);
    if (stream.graph !== undefined) this.holdFor(stream.graph);
    if (stream !== own) this.users!.noteSideUse(stream);
    if (stream.context !== own.context) this.pool.noteVisitor(stream.timeline);
    return this.#address;
  }

  /** Orders a stream after the block's last owner, and the block's next owner after the stream. */
  protected orderUse(stream: GpuStream): void {
    const own = this.lane.stream;
    const captured = stream.graph !== undefined;
    if (stream === own || (!captured && this.users?.streams.has(stream))) return;
    stream.catchUp(own, allocatedAt(this.block));
    if (!captured) this.ensureUsers().streams.add(stream);
  }

  protected holdFor(graph: GpuGraph): Users {
    const users = this.ensureUsers();
    users.graphs.add(graph);
    this.pool.track(graph);
    return users;
  }

  /** Ties a buffer that was just allocated in a capture to its graph. */
  allocatedIn(graph: GpuGraph): void {
    this.holdFor(graph).temporaryOf = graph;
  }

  protected ensureUsers(): Users {
    return this.users ??= new Users();
  }

  free(): void {
    const { lane, block } = this;
    if (this.takenBecause !== undefined) return void (this.takenBecause = undefined);
    if (this.freed) throw new TypeError(`Double free: ${this.describe()} was freed before`);
    if (block !== NONE && lane.plain && this.users === null) {
      this.end();
      return lane.put(block);
    }
    // Closing the pool took the memory already.
    if (this.pool.state.closed) return void this.end();
    if (lane.stream.graph !== undefined) this.holdFor(lane.stream.graph);
    this.pool.free(this);
  }

  evict(): void {
    this.pool.evict(this);
    this.takenBecause = "its capture failed";
  }

  end(): boolean {
    this.block = NONE;
    this.freed = true;
    this.users = null;
    this.onEnd?.();
    return true;
  }

  checkLive(): void {
    if (this.freed) {
      const because = this.takenBecause === undefined ? "" : `, because ${this.takenBecause}`;
      throw new TypeError(`Use after free: ${this.describe()} was freed${because}`);
    }
    if (this.pool.state.closed) throw new TypeError(`The pool of ${this.describe()} is closed`);
    if (this.pool.state.asleep) {
      throw new TypeError(`The pool of ${this.describe()} is asleep; await pool.wake() first`);
    }
  }

  /** Throws if it is read-only. */
  checkWritable(): void {}

  describe(unlabelled = "this buffer"): string {
    return `${this.#label === "" ? unlabelled : `the buffer ${show(this.#label)}`} of ${this.bytes} bytes`;
  }

  toString(): string {
    const where = this.freed || this.pool.state.closed ? "freed" : `at 0x${this.#address.toString(16)}`;
    return `${this.#label && `${show(this.#label)}, `}${this.bytes} bytes, ${where}`;
  }
}
