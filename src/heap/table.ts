// Blocks, regions and free lists are rows of one Int32Array, which all of a thread's pools share. A row is named by its
// index. Beside linked objects, this spares a cache hit V8's type checks and the garbage collector's write barriers.

/** Rows begin at multiples of this, and the first is never handed out. */
const ALIGNMENT = 8;
/** 1 MiB, which holds 30,000 blocks. */
const FIRST_LENGTH = 2 ** 18;
/** Indexes stay small integers up to here, which is 130 million blocks. */
const MOST_LENGTH = 2 ** 30;

/** `fields` is replaced as it grows. Until then V8 compiles it in as a constant, which it never does for a `let`. */
export const table = { fields: new Int32Array(FIRST_LENGTH) };
let end = ALIGNMENT;

/** Rows of one length. Those that are given back are chained through their first field, and used again. */
export class Rows {
  static readonly #kinds: Rows[] = [];
  readonly #length: number;
  #spare = 0;

  constructor(length: number) {
    this.#length = Math.ceil(length / ALIGNMENT) * ALIGNMENT;
    Rows.#kinds.push(this);
  }

  /** A row, with whatever its last user left in it. */
  claim(): number {
    const row = this.#spare;
    if (row === 0) return extend(this.#length);
    this.#spare = table.fields[row];
    return row;
  }

  claimZeroed(): number {
    const row = this.claim();
    table.fields.fill(0, row, row + this.#length);
    return row;
  }

  release(row: number): void {
    table.fields[row] = this.#spare;
    this.#spare = row;
  }

  /** How many fields of the table are in use. It walks the spare rows, and is for finding leaks. */
  static fieldsInUse(): number {
    let fields = end - ALIGNMENT;
    for (const kind of Rows.#kinds) {
      for (let row = kind.#spare; row !== 0; row = table.fields[row]) fields -= kind.#length;
    }
    return fields;
  }

  /** Gives the table's memory back. No row may be in use. */
  static reset(): void {
    if (table.fields.length > FIRST_LENGTH) table.fields = new Int32Array(FIRST_LENGTH);
    end = ALIGNMENT;
    for (const kind of Rows.#kinds) kind.#spare = 0;
  }
}

let users = 0;

/** Counts a user of the table, until the result is called. A table that has grown shrinks when the last has gone. */
export function useTable(): () => void {
  users++;
  return () => {
    if (--users === 0 && Rows.fieldsInUse() === 0) Rows.reset();
  };
}

function extend(length: number): number {
  if (end + length > table.fields.length) {
    if (table.fields.length === MOST_LENGTH) {
      throw new RangeError("This thread's pools cannot keep track of more buffers");
    }
    const larger = new Int32Array(2 * table.fields.length);
    larger.set(table.fields);
    table.fields = larger;
  }
  end += length;
  return end - length;
}
