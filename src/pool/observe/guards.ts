import { firstOther } from "../../util/bytes.ts";
import type { Context } from "../../device/context.ts";
import type { GpuStream } from "../../device/stream.ts";
import { type Block, bytesOf, NONE, UNIT } from "../../heap/block.ts";
import { MiB } from "../../util/size.ts";
import type { Findings } from "./findings.ts";
import type { BufferRecord, BufferUsers, NewBuffer, Observer } from "./observer.ts";

/** Before a buffer. The guard after it is this and the padding. */
export const GUARD_BYTES = UNIT;
const GUARD = 0xfd;
/** Reads as NaN in every floating-point type, so a read after free shows too. */
const POISON = 0xff;
const QUARANTINE_BYTES = 64 * MiB;
const QUARANTINE_BLOCKS = 1024;
/** Memory is read back in pieces that stay in the processor's cache. */
const CHUNK = MiB / 2;

/** The `debug` mode: guard bytes around live buffers, poison in freed ones, and reports of those never freed. */
export class Guards implements Observer {
  /** The quarantine: freed blocks, poisoned and kept from reuse for a while, oldest first. */
  readonly withheld = new Set<Block>();
  #withheldBytes = 0;
  readonly #context: Context;
  /** For its own reads and fills. */
  readonly #stream: GpuStream;
  readonly #findings: Findings;
  readonly #shelve: (block: Block) => void;
  /** The live blocks whose guards are written, and those in quarantine. Those allocated in a capture have none. */
  readonly #guarded = new Map<Block, BufferRecord>();
  /** The buffers whose guards are spoilt: by an overrun that is reported already, or by the poison. */
  readonly #spoilt = new WeakSet<BufferRecord>();
  readonly #chunk = new Uint8Array(CHUNK);
  #justPoisoned = NONE;
  #closed = false;
  /** While the pool sleeps, there is nothing to read. */
  #absent = false;
  readonly #collected: BufferRecord[] = [];
  readonly #registry = new FinalizationRegistry<BufferRecord>((record) => {
    // One collection finds many, which are reported together.
    if (record.freed || this.#closed || this.#collected.push(record) > 1) return;
    queueMicrotask(() => {
      this.#findings.addLeaks(this.#collected.splice(0), "collected");
      this.#findings.deliverLeaks();
    });
  });

  /** `shelve` takes back a block from quarantine, which is idle. */
  constructor(stream: GpuStream, findings: Findings, shelve: (block: Block) => void) {
    this.#context = stream.context;
    this.#stream = stream;
    this.#findings = findings;
    this.#shelve = shelve;
  }

  /** Writes a new buffer's guards, and watches for its being dropped. */
  allocated(record: BufferRecord, { block, stream, handle }: NewBuffer): void {
    this.#registry.register(handle, record);
    if (this.#context.capture !== undefined) return;
    this.#writeGuards(block, record, stream);
    this.#guarded.set(block, record);
  }

  #writeGuards(block: Block, record: BufferRecord, stream: GpuStream): void {
    const end = GUARD_BYTES + record.bytes;
    this.#context.call((driver) => {
      driver.fill(record.address, GUARD, GUARD_BYTES, stream.handle);
      driver.fill(record.address + end, GUARD, bytesOf(block) - end, stream.handle);
    });
  }

  aboutToResize(block: Block): void {
    const record = this.#guarded.get(block);
    if (record === undefined || this.#context.capture !== undefined) return;
    this.#context.drain();
    this.#checkGuards(block, record);
  }

  setAbsent(absent: boolean): void {
    this.#absent = absent;
  }

  /** Poisons them, so that a program which relies on their old bytes shows it. */
  discarded(blocks: readonly Block[]): void {
    for (const block of blocks) {
      const record = this.#guarded.get(block);
      if (record === undefined) continue;
      this.#poison(block, record);
      this.#writeGuards(block, record, this.#stream);
    }
    if (blocks.length > 0) this.#stream.synchronize();
  }

  #poison(block: Block, { address }: BufferRecord): void {
    this.#context.call((driver) => driver.fill(address, POISON, bytesOf(block), this.#stream.handle));
  }

  /** Checks and poisons a block, unless a graph or a capture is involved with it. */
  aboutToFree(block: Block, users: BufferUsers | null): void {
    const context = this.#context;
    const record = this.#guarded.get(block);
    const inGraph = context.capture !== undefined || [...users?.graphs ?? []].some((graph) => !graph.closed);
    if (record === undefined || inGraph || this.#absent) return;
    context.ignoringFault(() => {
      context.drain();
      for (const { timeline, ticket } of users?.fences() ?? []) timeline.waitUntilOver(ticket);
      this.#evict(QUARANTINE_BYTES - bytesOf(block), QUARANTINE_BLOCKS - 1);
      this.#checkGuards(block, record);
      if (users?.shared) return;
      this.#spoilt.add(record);
      this.#poison(block, record);
      this.#stream.synchronize();
      this.#justPoisoned = block;
    });
  }

  freed(_record: BufferRecord, block: Block): void {
    if (block !== this.#justPoisoned) return void this.#guarded.delete(block);
    this.#justPoisoned = NONE;
    this.withheld.add(block);
    this.#withheldBytes += bytesOf(block);
  }

  letGo(thorough: boolean): void {
    if (thorough && !this.#absent) {
      this.#context.drain();
      for (const [block, record] of this.#guarded) this.#checkGuards(block, record);
    }
    this.#evict(0, 0);
  }

  /** Checks and releases the oldest freed blocks, until no more than this is held. */
  #evict(bytes: number, blocks: number): void {
    let drained = false;
    for (const block of this.withheld) {
      if (this.#withheldBytes <= bytes && this.withheld.size <= blocks) return;
      // A stray write may be queued on any stream.
      if (!drained) this.#context.drain();
      drained = true;
      // Reading on the default stream could break a capture, which then gets the memory unchecked.
      if (this.#context.capture === undefined && !this.#absent) this.#checkPoison(block, this.#guarded.get(block)!);
      this.#guarded.delete(block);
      this.withheld.delete(block);
      this.#withheldBytes -= bytesOf(block);
      this.#shelve(block);
    }
  }

  #checkGuards(block: Block, record: BufferRecord): void {
    if (this.#spoilt.has(record)) return;
    const end = GUARD_BYTES + record.bytes;
    const before = this.#firstChange(record.address, GUARD_BYTES, GUARD);
    const after = this.#firstChange(record.address + end, bytesOf(block) - end, GUARD);
    if (before < 0 && after < 0) return;
    this.#spoilt.add(record);
    this.#findings.addOverrun(record, after >= 0 ? record.bytes + after : before - GUARD_BYTES);
  }

  #checkPoison(block: Block, record: BufferRecord): void {
    const at = this.#firstChange(record.address, bytesOf(block), POISON);
    if (at >= 0) this.#findings.addWriteAfterFree(record, at - GUARD_BYTES);
  }

  /** The offset of the first byte that is not `expected`, or -1. The work that matters must have finished. */
  #firstChange(address: number, bytes: number, expected: number): number {
    for (let done = 0; done < bytes; done += CHUNK) {
      const part = this.#chunk.subarray(0, bytes - done);
      this.#context.call((driver) => driver.download(part, address + done, this.#stream.handle));
      const at = firstOther(part, expected);
      if (at >= 0) return done + at;
    }
    return -1;
  }

  report(): void {
    this.#findings.deliver();
  }

  close(live: readonly BufferRecord[]): void {
    this.#closed = true;
    this.#context.ignoringFault(() => this.letGo(true));
    this.#guarded.clear();
    this.withheld.clear();
    this.#findings.addLeaks(live, "still live at close");
  }
}
