// A Worker that is terminated runs no more code, so it keeps a list of what it holds where other threads can find it:
// in a file in memory, named after its thread.
import { cString } from "../../../ffi/c_string.ts";
import { checked, libc, LINUX } from "../../../ffi/libc.ts";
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
  "pinned",
  "view",
  "stream",
  "event",
  "sharedEvent",
  "holdersListener",
  "holder",
  "hold",
  "descriptor",
] as const;

export type Kind = typeof KINDS[number];

export interface Entry {
  readonly kind: Kind;
  readonly context: bigint;
  /** Or an address, or a descriptor. */
  readonly handle: bigint;
  /** Or, for the sockets of an event's holders, that event. */
  readonly bytes: number;
}

/** Other versions of gpupool in the same process must not read it. */
const NAME = "gpupool-journal-2-";
const LINK = new RegExp(`^/memfd:${NAME}(\\d+)`);
/** A row is an entry's four fields. Kinds count from 1 there, so that a row of zeros is empty. */
const WORDS = 4;
const ROW_BYTES = 8 * WORDS;

export class Journal {
  /** Open only while the Worker holds something. */
  #file: number | undefined;
  readonly #rows = new Map<string, number>();
  readonly #spareRows: number[] = [];
  /** These are never struck out, but matter only while there is something that such work could be using. */
  readonly #foreignWork = new Map<bigint, Entry>();

  add(entry: Entry): void {
    if (entry.kind === "foreignWork") this.#foreignWork.set(entry.handle, entry);
    else if (this.#file === undefined) this.#open();
    if (this.#file !== undefined) this.#enter(entry);
  }

  #open(): void {
    const file = libc().memfd_create(cString(NAME + threadId()), LINUX.MFD_CLOEXEC);
    // With no descriptor to spare, an entry is merely one that cannot be reclaimed.
    if (file < 0) return;
    this.#file = file;
    for (const entry of this.#foreignWork.values()) this.#enter(entry);
  }

  #enter({ kind, context, handle, bytes }: Entry): void {
    const key = `${kind} ${handle}`;
    const row = this.#rows.get(key) ?? this.#spareRows.pop() ?? this.#rows.size;
    this.#rows.set(key, row);
    writeRow(this.#file!, row, BigUint64Array.of(BigInt(KINDS.indexOf(kind) + 1), context, handle, BigInt(bytes)));
  }

  remove(kind: Kind, handle: bigint): void {
    const key = `${kind} ${handle}`;
    const row = this.#rows.get(key);
    if (row === undefined) return;
    writeRow(this.#file!, row);
    this.#rows.delete(key);
    this.#spareRows.push(row);
    if (this.#rows.size > this.#foreignWork.size) return;
    libc().close(this.#file!);
    this.#file = undefined;
    this.#rows.clear();
    this.#spareRows.length = 0;
  }
}

function writeRow(file: number, row: number, words = new BigUint64Array(WORDS)): void {
  libc().pwrite(file, words, BigInt(ROW_BYTES), BigInt(row * ROW_BYTES));
}

/** An entry of a thread that has ended. */
export interface Orphan extends Entry {
  /** Call it before giving the thing back, so that no one does that again. */
  strikeOut(): void;
}

function readEntries(file: number): Orphan[] {
  const entries: Orphan[] = [];
  const words = new BigUint64Array(1024 * WORDS);
  let length = 1;
  for (let at = 0; length > 0; at += length) {
    length = checked("pread", libc().pread(file, words, BigInt(words.byteLength), BigInt(at)));
    for (let i = 0; i < length / 8; i += WORDS) {
      const [kind, context, handle, bytes] = words.subarray(i, i + WORDS);
      const strikeOut = writeRow.bind(undefined, file, at / ROW_BYTES + i / WORDS);
      if (kind > 0n) entries.push({ kind: KINDS[Number(kind) - 1], context, handle, bytes: Number(bytes), strikeOut });
    }
  }
  return entries;
}

function isOrphan(descriptor: number): boolean {
  const thread = Number(LINK.exec(readLink(`/proc/self/fd/${descriptor}`))?.[1]);
  return thread > 0 && threadHasEnded(thread);
}

/** Hands `settle` the entries of each thread that has ended, and discards them if it says so. Returns whether any were. */
export function settleOrphans(settle: (entries: readonly Orphan[]) => boolean): boolean {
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
