// A Worker that is terminated runs no more code, so it keeps a list of what it holds where other threads can find it:
// in a file in memory, named after its thread.
import { checked, cString, libc, LINUX } from "../../../ffi/libc.ts";
import { descriptors, readLink, threadHasEnded, threadId } from "../../../ffi/proc.ts";

/** In the order in which they can be given back. "foreignWork" stands for streams that cannot be listed. */
export const KINDS = [
  "capture",
  "foreignWork",
  "graph",
  "module",
  "mapping",
  "page",
  "range",
  "poolMemory",
  "pool",
  "memory",
  "stream",
  "event",
  "socket",
] as const;

export type Kind = typeof KINDS[number];

export interface Entry {
  readonly kind: Kind;
  readonly context: bigint;
  /** Or an address, or a descriptor. */
  readonly handle: bigint;
  readonly bytes: number;
}

/** Other versions of gpupool in the same process must not read it. */
const NAME = "gpupool-journal-1-";
const LINK = new RegExp(`^/memfd:${NAME}(\\d+)`);
/** A row is an entry's four fields. Kinds count from 1 there, so that a row of zeros is empty. */
const WORDS = 4;
const ROW_BYTES = 8 * WORDS;

export class Journal {
  /** Open only while it has entries. */
  #file: number | undefined;
  readonly #rows = new Map<string, number>();
  readonly #spareRows: number[] = [];

  add({ kind, context, handle, bytes }: Entry): void {
    const key = `${kind} ${handle}`;
    if (this.#rows.has(key)) return;
    if (this.#file === undefined) {
      const file = libc().memfd_create(cString(NAME + threadId()), LINUX.MFD_CLOEXEC);
      // With no descriptor to spare, the entry is merely one that cannot be reclaimed.
      if (file < 0) return;
      this.#file = file;
    }
    const row = this.#spareRows.pop() ?? this.#rows.size;
    this.#rows.set(key, row);
    this.#write(row, BigUint64Array.of(BigInt(KINDS.indexOf(kind) + 1), context, handle, BigInt(bytes)));
  }

  remove(kind: Kind, handle: bigint): void {
    const key = `${kind} ${handle}`, row = this.#rows.get(key);
    if (row === undefined) return;
    this.#write(row, new BigUint64Array(WORDS));
    this.#rows.delete(key);
    this.#spareRows.push(row);
    // Work matters only while there is something that it could be using.
    if (this.#rows.keys().some((key) => !key.startsWith("foreignWork"))) return;
    this.#rows.clear();
    libc().close(this.#file!);
    this.#file = undefined;
    this.#spareRows.length = 0;
  }

  #write(row: number, words: BigUint64Array<ArrayBuffer>): void {
    libc().pwrite(this.#file!, words, BigInt(ROW_BYTES), BigInt(row * ROW_BYTES));
  }
}

function readEntries(file: number): Entry[] {
  const entries: Entry[] = [], words = new BigUint64Array(1024 * WORDS);
  for (let at = 0, length = 1; length > 0; at += length) {
    length = checked("pread", libc().pread(file, words, BigInt(words.byteLength), BigInt(at)));
    for (let i = 0; i < length / 8; i += WORDS) {
      const [kind, context, handle, bytes] = words.subarray(i, i + WORDS);
      if (kind > 0n) entries.push({ kind: KINDS[Number(kind) - 1], context, handle, bytes: Number(bytes) });
    }
  }
  return entries;
}

function isOrphan(descriptor: number): boolean {
  const thread = Number(LINK.exec(readLink(`/proc/self/fd/${descriptor}`))?.[1]);
  return thread > 0 && threadHasEnded(thread);
}

/** Hands `settle` the entries of each thread that has ended, and discards them if it says so. Returns whether any were. */
export function settleOrphans(settle: (entries: readonly Entry[]) => boolean): boolean {
  const { open, flock, ftruncate, close } = libc();
  let any = false;
  for (const descriptor of descriptors().filter(isOrphan)) {
    // Another thread may be at the same work. Whoever locks a copy of the descriptor first does it, and empties the file.
    const own = open(cString(`/proc/self/fd/${descriptor}`), LINUX.O_RDWR | LINUX.O_CLOEXEC);
    if (own < 0) continue;
    try {
      const entries = isOrphan(own) && flock(own, LINUX.LOCK_EX | LINUX.LOCK_NB) === 0 ? readEntries(own) : [];
      if (entries.length === 0 || !settle(entries)) continue;
      ftruncate(own, 0n);
      close(descriptor);
      any = true;
    } finally {
      close(own);
    }
  }
  return any;
}
