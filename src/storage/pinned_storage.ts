// Pinned memory, which the host uses too. The host cannot wait in stream order, so it blocks.
import { type Fence, unpassed, whenReached } from "../device/timeline.ts";
import { BlockStorage } from "./block_storage.ts";
import { GraphUses } from "./graph_uses.ts";
import type { StandingUse, Use } from "./uses.ts";

const owners = new WeakMap<ArrayBufferLike, PinnedStorage>();

/** The pinned buffers of one pool that JavaScript has a view of. */
export interface HostViews {
  readonly open: Set<PinnedStorage>;
  /** Addresses that must stay valid for good, because JavaScript can still reach them. */
  readonly abandoned: number[];
}

function waitFor(fences: readonly Fence[]): void {
  for (const { timeline, value } of fences) timeline.wait(value);
}

export class PinnedStorage extends BlockStorage {
  #memory: ArrayBuffer | undefined;

  /** The storage that a typed array is a view of, if it is of any. */
  static ownerOf(view: ArrayBufferView): PinnedStorage | undefined {
    return owners.get(view.buffer);
  }

  override get onHost(): boolean {
    return true;
  }

  get #views(): HostViews {
    return (this.home.owner as { views: HostViews }).views;
  }

  /** Its bytes, not a copy. It waits for nothing. */
  memory(): ArrayBuffer {
    if (this.bytes === 0) return new ArrayBuffer(0);
    if (this.#memory === undefined) {
      this.#memory = this.stream.context.driver.hostView(this.address, this.bytes);
      this.#views.open.add(this);
      owners.set(this.#memory, this);
    }
    if (this.#memory.detached) throw new TypeError("The pinned buffer's ArrayBuffer was transferred away");
    return this.#memory;
  }

  /** Waits until the host may read and write some bytes. Work through a raw address is the program's to wait for. */
  prepareView(start: number, end: number): void {
    const use = this.useOf(true, start, end);
    this.#beginHostUse(use);
    this.#block(this.uses.before(use));
  }

  #beginHostUse(use: Use): void {
    const graph = this.lastCapture;
    if (graph !== undefined && GraphUses.of(graph).captureFences(this.uses, use).length > 0) {
      throw new TypeError(
        `Cannot touch ${this.describe()} from the host: the capture has used those bytes, and its work has yet to run`,
      );
    }
    this.uses.checkTransfers(use);
    this.uses.finishHostReads(use);
  }

  #block(fences: readonly Fence[]): void {
    // The host is likely to come again, and should then wait for no more than the copy.
    if (this.stream.table.concurrent) { for (const { timeline } of fences) timeline.expectFollowers(); }
    waitFor(fences);
  }

  /** What a read or a write by the host has to wait for. Work through a raw address may do either. */
  #beforeHost(start: number, end: number, writes: boolean): Fence[] {
    const use = this.useOf(writes, start, end);
    this.#beginHostUse(use);
    return unpassed(this.uses.before({ ...use, writes: writes || this.exposed }), this.rawWork());
  }

  /** Some of its bytes, once the earlier work that conflicts with a read or a write of them has finished. */
  settled(start: number, bytes: number, writes: boolean): Uint8Array {
    this.#block(this.#beforeHost(start, start + bytes, writes));
    this.stream.context.checkHealthy();
    return new Uint8Array(this.memory(), start, bytes);
  }

  /** Reads once the earlier writes have finished. A later write that comes before then has to wait for this. */
  async readAsync(start: number, into: Uint8Array): Promise<void> {
    const use = this.useOf(false, start, start + into.length);
    const source = new Uint8Array(this.memory(), start, into.length);
    // With events of their own, the wait covers no later work.
    const fences = this.#beforeHost(start, start + into.length, false)
      .map(({ timeline, value }) => ({ timeline, value: timeline.signal(value) }));
    const { promise, resolve, reject } = Promise.withResolvers<void>();
    let outstanding = true;
    const read: StandingUse = {
      ...use,
      displaced: () => {
        if (!outstanding) return;
        outstanding = false;
        this.uses.withdraw("hostReads", read);
        try {
          waitFor(fences);
          this.stream.context.checkHealthy();
          resolve(into.set(source));
        } catch (error) {
          reject(error);
        }
      },
    };
    this.uses.stand("hostReads", read);
    whenReached(fences).then(read.displaced, read.displaced);
    await promise;
  }

  /** Empties its views. Returns false if the memory was transferred, and whoever has it would crash without it. */
  dropView(): boolean {
    if (!this.#views.open.delete(this)) return true;
    this.uses.finishHostReads(this.useOf(true));
    const escaped = this.#memory!.detached;
    if (escaped) this.#views.abandoned.push(this.address);
    else this.stream.context.driver.dropHostView(this.address, this.#memory!);
    return !escaped;
  }

  override end(): boolean {
    super.end();
    return this.dropView();
  }
}
