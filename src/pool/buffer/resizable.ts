// The handle of a buffer that grows and shrinks in place. It refuses misuse; allocator/resize.ts moves the end.
import { checkInteger } from "../../util/check.ts";
import type { GpuGraph } from "../../device/graph.ts";
import { type Block, NONE } from "../../heap/block.ts";
import { resize, type ResizeParts } from "../allocator/resize.ts";
import type { Lane } from "../cache/lane.ts";
import type { ResizableBuffer } from "../types.ts";
import { type MemoryKind, PoolBuffer } from "./buffer.ts";
import { Lifetime, type OwningPool } from "./lifetime.ts";

class ResizableLifetime extends Lifetime {
  /** A graph comes back to its addresses, so the capture cannot reuse them. */
  override allocatedIn(graph: GpuGraph): void {
    this.holdFor(graph);
  }
}

interface Extras {
  readonly pool: OwningPool;
  readonly parts: ResizeParts;
  readonly maxByteLength: number;
}

export class ResizablePoolBuffer extends PoolBuffer implements ResizableBuffer {
  readonly #lifetime: Lifetime;
  readonly #parts: ResizeParts;
  readonly #maxByteLength: number;
  #resizing = false;

  constructor(lane: Lane<MemoryKind>, block: Block, bytes: number, { pool, parts, maxByteLength }: Extras) {
    super(lane, NONE, bytes);
    this.#lifetime = new ResizableLifetime(pool, lane, block, bytes);
    this.#lifetime.freeCarefully();
    this.#parts = parts;
    this.#maxByteLength = maxByteLength;
    PoolBuffer.attach(this, this.#lifetime);
  }

  override get byteLength(): number {
    return this.#lifetime.bytes;
  }

  get maxByteLength(): number {
    return this.#maxByteLength;
  }

  resize(bytes: number): void {
    const lifetime = this.#lifetime;
    lifetime.checkLive();
    if (checkInteger("The size in bytes", bytes) > this.#maxByteLength) {
      throw this.#refusal(RangeError, bytes, `its maxByteLength is ${this.#maxByteLength}`);
    }
    if (this.#resizing) throw this.#refusal(TypeError, bytes, "it is being resized already");
    if (bytes < lifetime.bytes) this.#checkShrinkable(bytes);
    if (bytes === lifetime.bytes) return;
    // With its own stream gone, `debug` writes the guards on the default one.
    if (this.stream.closed && this.#parts.guardBytes > 0) lifetime.recordStream(this.stream.table.default);
    this.#resizing = true;
    try {
      resize(this.#parts, lifetime, this, bytes);
    } finally {
      this.#resizing = false;
    }
  }

  #checkShrinkable(bytes: number): void {
    if (this.stream.graph !== undefined) throw this.#refusal(TypeError, bytes, "its stream is being captured");
    if ([...this.#lifetime.users!.graphs].some((graph) => !graph.closed)) {
      throw this.#refusal(TypeError, bytes, "an open graph uses it, and may reach its end. Close the graph first");
    }
  }

  #refusal(Kind: ErrorConstructor, bytes: number, why: string): Error {
    return new Kind(`Cannot resize ${this.#lifetime.describe()} to ${bytes} bytes: ${why}`);
  }

  override get [Symbol.toStringTag](): string {
    return "ResizableBuffer";
  }
}
