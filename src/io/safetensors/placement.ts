// Gives each tensor of a model its buffer.
import { UNIT } from "../../heap/block.ts";
import type { Entry as Caller } from "../../observe/stack.ts";
import type { PoolCore } from "../../pool/core.ts";
import { reserveSpillable } from "../../pool/spill/buffer.ts";
import type { PoolBuffer } from "../../storage/buffer.ts";
import { cleanUpEach } from "../../util/each.ts";
import { roundUp, USUAL_PAGE_BYTES } from "../../util/size.ts";
import type { Entry } from "./header.ts";

/** A spillable buffer takes whole pages, so tensors that are smaller than a page share one of up to this size. */
const MOST_PACK_BYTES = 2 * USUAL_PAGE_BYTES;

interface Pack {
  bytes: number;
  buffer?: PoolBuffer;
}

function planPacks(entries: readonly Entry[]): Map<Entry, { pack: Pack; offset: number }> {
  const places = new Map<Entry, { pack: Pack; offset: number }>();
  let pack: Pack = { bytes: 0 };
  for (const entry of entries) {
    const bytes = roundUp(entry.end - entry.begin, UNIT);
    if (bytes >= USUAL_PAGE_BYTES) continue;
    if (pack.bytes + bytes > MOST_PACK_BYTES) pack = { bytes: 0 };
    places.set(entry, { pack, offset: pack.bytes });
    pack.bytes += bytes;
  }
  return places;
}

export class Placement implements Disposable {
  readonly #allocate: (bytes: number) => PoolBuffer;
  readonly #packed: ReturnType<typeof planPacks>;
  readonly #buffers = new Map<Entry, PoolBuffer>();

  constructor(
    core: PoolCore,
    entries: readonly Entry[],
    { spillable, stream, caller }: { spillable: boolean; stream: unknown; caller: Caller },
  ) {
    this.#allocate = (bytes) =>
      spillable ? reserveSpillable(core, bytes, stream, caller) : core.allocate(bytes, stream, caller);
    this.#packed = planPacks(spillable ? entries : []);
  }

  /** Allocates it on first use. */
  bufferOf(entry: Entry): PoolBuffer {
    const known = this.#buffers.get(entry);
    if (known !== undefined) return known;
    const bytes = entry.end - entry.begin;
    const { pack, offset = 0 } = this.#packed.get(entry) ?? {};
    if (pack !== undefined && pack.buffer === undefined) {
      pack.buffer = this.#allocate(pack.bytes);
      pack.buffer.label = "small tensors";
    }
    const buffer = pack?.buffer?.subarray(offset, offset + bytes).retain() ?? this.#allocate(bytes);
    this.#buffers.set(entry, buffer);
    buffer.label = entry.name;
    return buffer;
  }

  /** Hands the buffers over to the caller. */
  finish(): void {
    this.#buffers.clear();
  }

  /** A pack goes with the last of its tensors. */
  [Symbol.dispose](): void {
    const packs = this.#packed.values().flatMap(({ pack }) => pack.buffer ? [pack.buffer] : []);
    cleanUpEach([...this.#buffers.values(), ...packs], (buffer) => buffer[Symbol.dispose]());
  }
}
