// A sparse buffer is a virtual range whose pages the program commits and decommits itself.
import type { Dedicated } from "../allocator/memory.ts";
import { UNIT } from "../heap/block.ts";
import type { Entry } from "../observe/stack.ts";
import { type Home, PoolBuffer } from "../storage/buffer.ts";
import { View } from "../storage/view.ts";
import { checkInteger } from "../util/check.ts";
import { roundDown, roundUp } from "../util/size.ts";
import type { SparseBuffer } from "./api.ts";
import type { PoolRequest } from "./buffers.ts";
import type { PoolCore } from "./core.ts";
import { PiecewiseStorage } from "./piecewise.ts";

class SparseStorage extends PiecewiseStorage {
  declare readonly owner: PoolCore;
  readonly dedicated: Dedicated;
  /** All its pages are of the least size, so that each can go by itself. */
  readonly #pageBytes: number;
  #decommits = 0;

  constructor(core: PoolCore, request: PoolRequest, dedicated: Dedicated) {
    super(core, request, dedicated.range.base);
    this.dedicated = dedicated;
    this.#pageBytes = dedicated.range.pager.granularity;
    // Its pages are unmapped by the host, which has to wait for all that its stream has queued.
    this.exposed = true;
  }

  /** The addresses of the pages between two offsets, which are rounded outwards. */
  *#pagesIn(start: number, end: number): Generator<number> {
    const step = this.#pageBytes;
    for (let at = roundDown(start, step); at < end && start < end; at += step) yield this.address + at;
  }

  /** The GPU would refuse too, but with a fault that ends its use for the whole process. */
  override checkBacked(start: number, end: number): void {
    this.#checkCommitted(start, end, "use");
    const graph = this.stream.table.capturing?.graph;
    let checkedAt = this.#decommits;
    graph?.listen({
      launching: () => {
        if (checkedAt !== this.#decommits) this.#checkCommitted(start, end, "launch a graph that copies or fills");
        checkedAt = this.#decommits;
      },
    });
  }

  #checkCommitted(start: number, end: number, action: string): void {
    const missing = this.#pagesIn(start, end).find((page) => !this.pieces.has(page));
    if (missing === undefined) return;
    throw new RangeError(
      `Cannot ${action} bytes ${start} to ${end} of ${this.describe("a sparse buffer")}: the page at ` +
        `${missing - this.address} is not committed`,
    );
  }

  commit(start: number, end: number, entry: Entry, checkLive: () => void): void {
    const { owner: core, dedicated, dedicated: { range } } = this;
    const step = this.#pageBytes;
    const first = this.address + roundDown(start, step);
    const last = this.address + roundUp(end, step);
    const stream = this.stream.closed ? core.device.defaultStream : this.stream;
    // More than the pool could hold is refused without a look at each page.
    const possible = last - first <= core.memory.capacity;
    const bytes = possible
      ? step * [...this.#pagesIn(start, end)].filter((page) => !this.pieces.has(page)).length
      : last - first;
    if (bytes === 0 || start === end) return;
    this.account?.checkRoom(dedicated.usedBytes + bytes);
    const placement = {
      missingBytes: () => possible ? range.missingBytes(first, last) : bytes,
      take: () => {
        checkLive();
        this.account?.checkRoom(dedicated.usedBytes + bytes);
        return range.commit(first, last, step, "check") ? this.block : undefined;
      },
    };
    core.obtain({ ...core.request(0, stream, "host", entry), bytes, units: bytes / UNIT, size: "large", placement });
    for (const page of this.#pagesIn(start, end)) {
      if (!this.pieces.has(page)) this.addPiece(dedicated, page, step, step);
    }
    this.account?.setBytes(dedicated.usedBytes);
  }

  decommit(start: number, end: number): void {
    const step = this.#pageBytes;
    const first = this.address + roundUp(start, step);
    // No one can use the rest of its last page.
    const last = this.address + (end === this.bytes ? roundUp(end, step) : roundDown(end, step));
    if (first >= last) return;
    this.checkDroppable(first - this.address, last - this.address);
    const fences = this.fences().filter(({ timeline, value }) => !timeline.over(value));
    this.#removePieces(first, last);
    this.dedicated.range.decommit(first, last, fences);
    this.#decommits++;
    this.account?.setBytes(this.dedicated.usedBytes);
    this.owner.waiters.wake();
    this.owner.collectPages();
  }

  #removePieces(first: number, last: number): void {
    for (const { address } of this.dedicated.range.slots(first, last)) {
      if (this.pieces.has(address)) this.removePiece(this.dedicated, address, this.#pageBytes);
    }
  }

  giveBack(): void {
    this.#removePieces(this.address, Infinity);
    this.owner.memory.closeDedicated(this.dedicated, this.owner.withSleep(this.fences()));
  }
}

export function allocateSparse(core: PoolCore, bytes: number, stream: unknown, entry: Entry): SparseBuffer {
  const request = { ...core.request(0, stream, "host", entry), bytes: checkInteger("The size in bytes", bytes) };
  const dedicated = core.memory.openDedicated(bytes, 0);
  if (dedicated === undefined) throw core.explain(request);
  dedicated.piecewise = true;
  const storage = new SparseStorage(core, request, dedicated);
  const { graph } = request.cache.stream;
  if (graph !== undefined) storage.holdFor(graph);
  return SparsePoolBuffer.over(request.cache as Home, new View(storage));
}

class SparsePoolBuffer extends PoolBuffer implements SparseBuffer {
  get committedBytes(): number {
    const { storage, freed } = PoolBuffer.viewOf(this);
    return freed || storage.owner.closed ? 0 : (storage as SparseStorage).dedicated.usedBytes;
  }

  #checked(action: string, begin: number, end: number): SparseStorage {
    const view = PoolBuffer.viewOf(this);
    view.checkLive();
    checkInteger(`The begin of the bytes to ${action}`, begin, 0, view.bytes);
    checkInteger(`The end of the bytes to ${action}`, end, begin, view.bytes);
    return view.storage as SparseStorage;
  }

  commit(begin: number, end: number = this.byteLength): void {
    this.#checked("commit", begin, end).commit(begin, end, this.commit, () => PoolBuffer.viewOf(this).checkLive());
  }

  decommit(begin: number, end: number = this.byteLength): void {
    this.#checked("decommit", begin, end).decommit(begin, end);
  }

  override get [Symbol.toStringTag](): string {
    return "SparseBuffer";
  }
}
