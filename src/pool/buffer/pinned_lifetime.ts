import type { GpuGraph } from "../../device/graph.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Fence } from "../../device/timeline.ts";
import type { Block } from "../../heap/block.ts";
import type { Lane } from "../cache/lane.ts";
import { Lifetime, type OwningPool } from "./lifetime.ts";

/** Which buffer a view belongs to. */
const owners = new WeakMap<ArrayBufferLike, PinnedLifetime>();

/** The buffers of one pool that JavaScript has a view of. */
export class HostViews {
  readonly open = new Set<PinnedLifetime>();
  /** Addresses that must stay valid for good, because JavaScript can still reach them. */
  readonly abandoned: number[] = [];

  dropAll(): void {
    for (const buffer of this.open) buffer.dropView();
  }
}

/**
 * The lifetime of pinned memory. The host may touch a new buffer at once, so it begins idle and needs no ordering, and
 * every stream that uses it is waited for before reuse: its own, and any other GPU's.
 */
export class PinnedLifetime extends Lifetime {
  readonly #views: HostViews;
  #memory: ArrayBuffer | undefined;

  constructor(pool: OwningPool, lane: Lane, block: Block, bytes: number, views: HostViews) {
    super(pool, lane, block, bytes);
    this.#views = views;
  }

  static ownerOf(view: ArrayBufferView): PinnedLifetime | undefined {
    return owners.get(view.buffer);
  }

  override get onHost(): boolean {
    return true;
  }

  /** Whoever has the address may queue work with it on the buffer's own stream. */
  override exposeAddress(): number {
    const address = super.exposeAddress();
    this.ensureUsers().streams.add(this.lane.stream);
    return address;
  }

  protected override orderUse(stream: GpuStream): void {
    if (stream.graph === undefined) this.ensureUsers().streams.add(stream);
  }

  /** The host writes to it during the capture, so the capture cannot reuse it. */
  override allocatedIn(graph: GpuGraph): void {
    this.holdFor(graph);
  }

  /** What has to pass before the host may touch its bytes. */
  fencesForHost(): Fence[] {
    return this.users?.fencesForHost() ?? [];
  }

  /** For a caller that has seen the last use finish, so that the block does not wait for unrelated later work. */
  forgetStreams(): void {
    this.users?.streams.clear();
  }

  /** Its bytes, not a copy. */
  memory(): ArrayBuffer {
    this.checkLive();
    if (this.bytes === 0) return new ArrayBuffer(0);
    if (this.#memory === undefined) {
      this.#memory = this.lane.stream.context.driver.hostView(this.address, this.bytes);
      this.#views.open.add(this);
      owners.set(this.#memory, this);
    }
    if (this.#memory.detached) throw new TypeError("The pinned buffer's ArrayBuffer was transferred away");
    return this.#memory;
  }

  /** Empties its views. Returns false if the memory was transferred, and whoever has it would crash without it. */
  dropView(): boolean {
    if (!this.#views.open.delete(this)) return true;
    const escaped = this.#memory!.detached;
    if (escaped) this.#views.abandoned.push(this.address);
    else this.lane.stream.context.driver.dropHostView(this.address, this.#memory!);
    return !escaped;
  }

  override end(): boolean {
    super.end();
    return this.dropView();
  }
}
