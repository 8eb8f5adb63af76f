// Blocks, regions and lists are rows of one Int32Array, which all of a thread's pools share. A row is named by its
// index. Beside linked objects, this spares a cache hit V8's type checks and the garbage collector's write barriers.
//
// V8 loads an imported or exported name anew at every use, but compiles a `const` in. So the files that a cache hit
// runs through copy what they import into constants.

export type Block = number & { readonly row: "block" };
export type FreeList = number & { readonly row: "free list" };
export type RegionRow = number & { readonly row: "region" };

/** One field of every block. */
type Column<T> = Record<Block, T>;

interface Table {
  /** Every row's fields, for the rows that are not blocks. */
  fields: Int32Array;
  /** While a block is free, its neighbours in a bin. `next` comes first, so that a bin's head can pass for a block. */
  next: Column<Block>;
  previous: Column<Block>;
  units: Column<number>;
  /** From the start of its region, in units. */
  offset: Column<number>;
  region: Column<RegionRow>;
  list: Column<FreeList>;
  /** Its neighbours by address. */
  left: Column<Block>;
  right: Column<Block>;
}

/** Rows begin at multiples of this, and the first is never handed out. */
export const BLOCK_FIELDS = 8;
/** 16 MiB of addresses, which hold half a million blocks. The system gives memory only to the part that is used. */
const FIRST_LENGTH = 2 ** 22;
/** Indexes stay small integers up to here, which is 130 million blocks. */
const MOST_LENGTH = 2 ** 30;

/** Each column is the same array seen from one field further on. They are equally long, so one bounds check serves all. */
function newTable(length: number): Table {
  const memory = new ArrayBuffer(4 * (length + BLOCK_FIELDS));
  const column = <T>(field: number) => new Int32Array(memory, 4 * field, length) as Int32Array & Column<T>;
  const fields = column<Block>(0);
  return {
    fields,
    next: fields,
    previous: column(1),
    units: column(2),
    offset: column(3),
    region: column(4),
    list: column(5),
    left: column(6),
    right: column(7),
  };
}

const current = newTable(FIRST_LENGTH);
let end = BLOCK_FIELDS;
let users = 0;

/** Its columns are replaced as it grows, so keep none across a `claim`. Until then they are constants to V8. */
export const table: Readonly<Table> = current;

/** Rows of one length. Those that are given back are chained through their first field, and used again. */
export class Rows {
  static readonly #kinds: Rows[] = [];
  readonly #length: number;
  #spare = 0;

  constructor(length: number) {
    this.#length = Math.ceil(length / BLOCK_FIELDS) * BLOCK_FIELDS;
    Rows.#kinds.push(this);
  }

  /** A row, with whatever its last user left in it. */
  claim(): number {
    const row = this.#spare;
    if (row === 0) return extend(this.#length) | 0;
    this.#spare = current.fields[row];
    return row;
  }

  claimZeroed(): number {
    const row = this.claim();
    current.fields.fill(0, row, row + this.#length);
    return row;
  }

  release(row: number): void {
    current.fields[row] = this.#spare;
    this.#spare = row;
  }

  /** How many fields of the table are in use. It walks the spare rows. */
  static fieldsInUse(): number {
    let fields = end - BLOCK_FIELDS;
    for (const kind of Rows.#kinds) {
      for (let row = kind.#spare; row !== 0; row = current.fields[row]) fields -= kind.#length;
    }
    return fields;
  }

  /** Starts the table afresh. No row may be in use. */
  static reset(): void {
    if (current.fields.length > FIRST_LENGTH) Object.assign(current, newTable(FIRST_LENGTH));
    end = BLOCK_FIELDS;
    for (const kind of Rows.#kinds) kind.#spare = 0;
  }
}

function extend(length: number): number {
  const { fields } = current;
  if (end + length > fields.length) {
    if (fields.length === MOST_LENGTH) throw new RangeError("This thread's pools cannot keep track of more buffers");
    Object.assign(current, newTable(2 * fields.length)).fields.set(fields);
  }
  end += length;
  return end - length;
}

/** Counts a user of the table, until the result is called. A table that has grown shrinks when the last has gone. */
export function useTable(): () => void {
  users++;
  return () => {
    if (--users === 0 && Rows.fieldsInUse() === 0) Rows.reset();
  };
}
