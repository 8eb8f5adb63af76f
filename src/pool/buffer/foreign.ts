// The lifetimes of memory that no pool of this device allocated.
import type { GpuStream } from "../../device/stream.ts";
import { type Block, NONE } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import type { Terms } from "../../device/sharing/exchange.ts";
import type { Lane } from "../cache/lane.ts";
import { Lifetime, type OwningPool } from "./lifetime.ts";

/** Another owner's shared buffer. Its mapping stays for as long as streams and graphs may use it, like any block. */
export class ImportedLifetime extends Lifetime {
  readonly #readOnly: boolean;

  constructor(pool: OwningPool, lane: Lane, block: Block, { offset, byteLength, readOnly }: Terms) {
    super(pool, lane, block, byteLength, addressOf(block) + offset);
    this.#readOnly = readOnly;
    this.freeCarefully();
  }

  /** The GPU would refuse the write too, but with a fault that ends its use for the whole process. */
  override checkWritable(): void {
    if (this.#readOnly) throw new TypeError(`Cannot write to ${this.describe()}: it was shared with readOnly`);
  }
}

/** Another library's memory. It has no block, so nothing is held or given back: only streams are put in order. */
export class WrappedLifetime extends Lifetime {
  /** Its stream's clock then. */
  readonly #wrappedAt: number;

  constructor(pool: OwningPool, lane: Lane, address: number, bytes: number) {
    super(pool, lane, NONE, bytes, address);
    this.freed = false;
    this.#wrappedAt = lane.stream.clock;
  }

  override noteUse(stream: GpuStream): number {
    super.noteUse(stream);
    stream.catchUp(this.lane.stream, this.#wrappedAt);
    return this.address;
  }

  override free(): void {
    if (this.freed) throw new TypeError(`Double free: ${this.describe()} was freed before`);
    this.end();
  }
}
