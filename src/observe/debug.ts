import type { Context } from "../device/context.ts";
import type { GpuStream } from "../device/stream.ts";
import { type Fence, waitUntilOver } from "../device/timeline.ts";
import { type Block, UNIT } from "../heap/block.ts";
import { firstOther } from "../util/bytes.ts";
import { MiB, roundUp } from "../util/size.ts";
import type { Findings } from "./findings.ts";
import type { BufferRecord } from "./record.ts";

/** Before a buffer. The guard after it is this and the padding. */
export const GUARD_BYTES = UNIT;
const GUARD = 0xfd;
/** Reads as NaN in every floating-point type, so a read after free shows too. */
const POISON = 0xff;
const QUARANTINE_BYTES = 64 * MiB;
const QUARANTINE_BLOCKS = 1024;
/** Memory is read back in pieces that stay in the processor's cache. */
const CHUNK = MiB / 2;

/** A freed buffer's memory, which is `NONE` if it is no block of the cache, and the step that gives it back. */
interface Withheld {
  readonly block: Block;
  readonly release: () => void;
}

function guardedBytes({ bytes }: BufferRecord): number {
  return roundUp(bytes + 2 * GUARD_BYTES, UNIT);
}

/** The `debug` mode: guard bytes around live buffers, poison in freed ones, and reports of those never freed. */
export class Debug {
  readonly findings: Findings;
  /** For its own reads and fills. */
  readonly stream: GpuStream;
  /** Freed buffers, poisoned and kept from reuse for a while, oldest first. */
  readonly quarantine = new Map<BufferRecord, Withheld>();
  quarantinedBytes = 0;
  /** While the pool sleeps, there is nothing to read. */
  absent = false;
  readonly #context: Context;
  /** The live buffers whose guards are whole, as far as is known. Those allocated in a capture have none. */
  readonly #guarded = new Set<BufferRecord>();
  readonly #chunk = new Uint8Array(CHUNK);
  #closed = false;
  readonly #collected: BufferRecord[] = [];
  readonly #registry = new FinalizationRegistry<BufferRecord>((record) => {
    // One collection finds many, which are reported together.
    if (record.freed || this.#closed || this.#collected.push(record) > 1) return;
    queueMicrotask(() => {
      this.findings.addLeaks(this.#collected.splice(0), "collected");
      this.findings.deliverLeaks();
    });
  });

  constructor(stream: GpuStream, findings: Findings) {
    this.#context = stream.context;
    this.stream = stream;
    this.findings = findings;
  }

  /** Writes a new buffer's guards, and watches for the collection of its `storage`. */
  allocated(record: BufferRecord, storage: WeakKey, stream: GpuStream): void {
    this.#registry.register(storage, record);
    if (this.#context.capture !== undefined || stream.timeline.frozen) return;
    this.#writeGuards(record, stream);
    this.#guarded.add(record);
  }

  /** Reading on the default stream could break a capture, which then gets the memory unchecked. */
  get #readable(): boolean {
    return this.#context.capture === undefined && !this.absent && !this.stream.timeline.frozen;
  }

  #fill(address: number, byte: number, bytes: number, stream: GpuStream): void {
    this.#context.call((driver) => driver.fill(address, byte, bytes, stream.handle));
  }

  #writeGuards(record: BufferRecord, stream: GpuStream): void {
    const end = GUARD_BYTES + record.bytes;
    this.#fill(record.address, GUARD, GUARD_BYTES, stream);
    this.#fill(record.address + end, GUARD, guardedBytes(record) - end, stream);
  }

  /** Poisons a buffer that has woken without its bytes, so that a program which relies on them shows it. */
  discarded(record: BufferRecord, stream: GpuStream): void {
    if (!this.#guarded.has(record)) return;
    this.#fill(record.address, POISON, guardedBytes(record), stream);
    this.#writeGuards(record, stream);
  }

  /** Checks the guards of a buffer that is about to be freed or resized. Returns whether it could. */
  check(record: BufferRecord, fences: readonly Fence[]): boolean {
    if (!this.#guarded.has(record) || !this.#readable) return false;
    this.#context.drainOwn();
    waitUntilOver(fences);
    this.#checkGuards(record);
    return true;
  }

  /** Makes room in the quarantine for a buffer that `check` has passed, and poisons it. */
  poison(record: BufferRecord): void {
    this.#evict(QUARANTINE_BYTES - guardedBytes(record), QUARANTINE_BLOCKS - 1);
    this.#guarded.delete(record);
    this.#fill(record.address, POISON, guardedBytes(record), this.stream);
    this.stream.synchronize();
  }

  forget(record: BufferRecord): void {
    this.#guarded.delete(record);
  }

  withhold(record: BufferRecord, memory: Withheld): void {
    this.quarantine.set(record, memory);
    this.quarantinedBytes += guardedBytes(record);
  }

  /** Empties the quarantine, and if `thorough` checks the live buffers too. */
  letGo(thorough: boolean): void {
    if (thorough && this.#readable) {
      this.#context.drainOwn();
      for (const record of this.#guarded) this.#checkGuards(record);
    }
    this.#evict(0, 0);
  }

  /** Checks and releases the oldest freed buffers, until no more than this is held. */
  #evict(bytes: number, blocks: number): void {
    let drained = false;
    for (const [record, { release }] of this.quarantine) {
      if (this.quarantinedBytes <= bytes && this.quarantine.size <= blocks) return;
      // A stray write may be queued on any stream.
      if (!drained) this.#context.drainOwn();
      drained = true;
      if (this.#readable) this.#checkPoison(record);
      this.quarantine.delete(record);
      this.quarantinedBytes -= guardedBytes(record);
      release();
    }
  }

  #checkGuards(record: BufferRecord): void {
    const end = GUARD_BYTES + record.bytes;
    const before = this.#firstChange(record.address, GUARD_BYTES, GUARD);
    const after = this.#firstChange(record.address + end, guardedBytes(record) - end, GUARD);
    if (before < 0 && after < 0) return;
    this.#guarded.delete(record);
    this.findings.addOverrun(record, after >= 0 ? record.bytes + after : before - GUARD_BYTES);
  }

  #checkPoison(record: BufferRecord): void {
    const at = this.#firstChange(record.address, guardedBytes(record), POISON);
    if (at >= 0) this.findings.addWriteAfterFree(record, at - GUARD_BYTES);
  }

  /** The offset of the first byte that is not `expected`, or -1. The work that matters must have finished. */
  #firstChange(address: number, bytes: number, expected: number): number {
    for (let done = 0; done < bytes; done += CHUNK) {
      const part = this.#chunk.subarray(0, bytes - done);
      this.#context.call((driver) => driver.download(part, address + done, this.stream.handle));
      const at = firstOther(part, expected);
      if (at >= 0) return done + at;
    }
    return -1;
  }

  /** The pool's memory is still there. */
  close(records: Iterable<BufferRecord>): void {
    if (this.#closed) return;
    this.#context.ignoringFault(() => this.letGo(true));
    this.#closed = true;
    this.#guarded.clear();
    this.quarantine.clear();
    this.findings.addLeaks([...records].filter(({ freed }) => !freed), "still live at close");
  }
}
