// Many copies between two buffers, as one kernel that reads a table of them from pinned memory.
import { Access } from "../device/arguments.ts";
import { MOST_ROW_BYTES, ROW_BYTES } from "../device/transfer_kernels.ts";
import { bringInOperands } from "../device/residency.ts";
import { checkOptions, show } from "../util/check.ts";
import type { CopyRange, CopyRangesOptions } from "./api.ts";
import { checkRange } from "./bounds.ts";
import { CHECK_BACKED, type Endpoint, type Staging, streamForCopy, USE_PART } from "./copies.ts";

/** A bitmap of more blocks would take longer to clear than the ranges to sort. */
const MOST_BLOCKS = 2 ** 20;
const KEYS = ["offset", "sourceOffset", "byteLength"];

/** The ranges that are not empty, as columns. V8 inlines no callback of a typed array, so they are walked with loops. */
interface Ranges {
  readonly targets: Float64Array;
  readonly sources: Float64Array;
  readonly lengths: Float64Array;
  /** How many rows of the table they take. */
  readonly rows: number;
  readonly allOfOneLength: boolean;
}

function isOffset(value: unknown): value is number {
  return Number.isInteger(value) && value as number >= 0;
}

function refuse(range: CopyRange, index: number, target: Endpoint, source: Endpoint): never {
  try {
    checkOptions("a range", range, KEYS);
    if (range.byteLength === undefined) throw new TypeError("It has no byteLength");
    checkRange("copy", source.byteLength, range.sourceOffset ?? 0, range.byteLength, "sourceOffset");
    checkRange("copy", target.byteLength, range.offset ?? 0, range.byteLength);
  } catch (error) {
    (error as Error).message = `Range ${index} of copyRanges(): ${(error as Error).message}`;
    throw error;
  }
  throw new TypeError(`Range ${index} of copyRanges() is not valid: ${show(range)}`);
}

function checkRanges(target: Endpoint, source: Endpoint, given: Iterable<CopyRange>): Ranges {
  if (typeof given !== "object" || given?.[Symbol.iterator] === undefined) {
    throw new TypeError(`copyRanges() takes a list of { ${KEYS.join(", ")} }, not ${show(given)}`);
  }
  const all: readonly CopyRange[] = Array.isArray(given) ? given : [...given];
  const columns = new Float64Array(KEYS.length * all.length);
  const [targets, sources, lengths] = KEYS.map((_, i) => columns.subarray(i * all.length));
  const targetBytes = target.byteLength;
  const sourceBytes = source.byteLength;
  let count = 0;
  let rows = 0;
  let allOfOneLength = true;
  for (let i = 0; i < all.length; i++) {
    const range = all[i];
    const { offset, sourceOffset, byteLength } = range ?? {};
    const to = offset ?? 0;
    const from = sourceOffset ?? 0;
    // A key that is missing may have been misspelt.
    if (offset === undefined || sourceOffset === undefined) checkOptions(`range ${i} of copyRanges()`, range, KEYS);
    const valid = isOffset(to) && isOffset(from) && isOffset(byteLength);
    if (!valid || to + byteLength > targetBytes || from + byteLength > sourceBytes) refuse(range, i, target, source);
    if (byteLength === 0) continue;
    targets[count] = to;
    sources[count] = from;
    lengths[count++] = byteLength;
    rows += Math.ceil(byteLength / MOST_ROW_BYTES);
    allOfOneLength &&= byteLength === lengths[0];
  }
  return {
    targets: targets.subarray(0, count),
    sources: sources.subarray(0, count),
    lengths: lengths.subarray(0, count),
    rows,
    allOfOneLength,
  };
}

/** Ranges in order of their starts, and in order of their ends. */
class Sorted {
  readonly starts: Float64Array;
  readonly ends: Float64Array;

  constructor(starts: Float64Array, lengths: Float64Array) {
    this.starts = starts.slice().sort();
    this.ends = starts.map((start, i) => start + lengths[i]).sort();
  }

  /** An offset that is in two of them. */
  findOverlap(): number | undefined {
    return this.starts.find((start, i) => i > 0 && start < this.ends[i - 1]);
  }

  /** An offset that is in one of these and in one of the others, which lie `shift` further on. */
  findShared(other: Sorted, shift: number): number | undefined {
    let at = 0;
    for (let i = 0; i < this.starts.length; i++) {
      while (at < other.ends.length && other.ends[at] + shift <= this.starts[i]) at++;
      if (other.starts[at] + shift < this.ends[i]) return Math.max(this.starts[i], other.starts[at] + shift);
    }
    return undefined;
  }
}

interface Span {
  readonly start: number;
  readonly bytes: number;
}

/** Whether the targets are different blocks of one array, as in a paged cache. Seeing that takes no sorting. */
function writesDistinctBlocks({ targets, lengths, allOfOneLength }: Ranges, span: Span): boolean {
  const blocks = span.bytes / lengths[0];
  if (!allOfOneLength || blocks > MOST_BLOCKS) return false;
  const taken = new Uint32Array(Math.ceil(blocks / 32));
  for (let i = 0; i < targets.length; i++) {
    const block = (targets[i] - span.start) / lengths[0];
    if (!Number.isInteger(block) || taken[block >> 5] & 1 << block) return false;
    taken[block >> 5] |= 1 << block;
  }
  return true;
}

function spanOf(starts: Float64Array, lengths: Float64Array): Span {
  let start = Infinity;
  let end = 0;
  for (let i = 0; i < starts.length; i++) {
    start = Math.min(start, starts[i]);
    end = Math.max(end, starts[i] + lengths[i]);
  }
  return { start, bytes: end - start };
}

function writeTable(words: Uint32Array, { targets, sources, lengths }: Ranges, to: number, from: number): void {
  let at = 0;
  for (let i = 0; i < lengths.length; i++) {
    for (let done = 0; done < lengths[i]; done += MOST_ROW_BYTES) {
      const target = to + targets[i] + done;
      const source = from + sources[i] + done;
      words[at++] = target;
      words[at++] = target * 2 ** -32;
      words[at++] = source;
      words[at++] = source * 2 ** -32;
      words[at++] = Math.min(MOST_ROW_BYTES, lengths[i] - done);
      words[at++] = 0;
    }
  }
}

function overlapAt(offset: number, what: string): RangeError {
  return new RangeError(`Cannot copy ranges that overlap: offset ${offset} of the target is ${what}`);
}

export function copyRanges(
  target: Endpoint,
  source: Endpoint,
  staging: Staging,
  given: Iterable<CopyRange>,
  options: CopyRangesOptions,
): void {
  checkOptions("copyRanges()", options, ["stream"]);
  const ranges = checkRanges(target, source, given);
  const { targets, sources, lengths, rows } = ranges;
  const stream = streamForCopy(target, source, options.stream);
  if (lengths.length === 0) return;
  const writes = spanOf(targets, lengths);
  const reads = spanOf(sources, lengths);
  const twice = writesDistinctBlocks(ranges, writes) ? undefined : new Sorted(targets, lengths).findOverlap();
  if (twice !== undefined) throw overlapAt(twice, "written twice");
  target[CHECK_BACKED](targets, lengths);
  source[CHECK_BACKED](sources, lengths);
  bringInOperands(stream, [target, source]);
  const table = staging.stage(rows * ROW_BYTES);
  try {
    // Between the ranges, the target keeps its bytes.
    const [from, to] = stream.noteUses(() => [
      source[USE_PART](stream, Access.read, reads.start, reads.bytes) - reads.start,
      target[USE_PART](stream, Access.overwrite, writes.start, writes.bytes, "partly") - writes.start,
    ]);
    const near = from + reads.start < to + writes.start + writes.bytes &&
      to + writes.start < from + reads.start + reads.bytes;
    const both = near ? new Sorted(targets, lengths).findShared(new Sorted(sources, lengths), from - to) : undefined;
    if (both !== undefined) throw overlapAt(both, "both read and written");

    const toGpu = target.stream.context.ordinal;
    const fromGpu = source.stream.context.ordinal;
    if (toGpu !== fromGpu && !target.onHost && !source.onHost) {
      // A kernel cannot reach another GPU's memory.
      return stream.context.call((driver) =>
        lengths.forEach((bytes, i) =>
          driver.copyPeer(to + targets[i], toGpu, from + sources[i], fromGpu, bytes, stream.handle)
        )
      );
    }
    writeTable(new Uint32Array(table.memory()), ranges, to, from);
    const address = table.use(stream, Access.read, 0, table.bytes);
    stream.context.call((driver) => driver.copyRanges(address, rows, stream.handle));
  } finally {
    table.dropHandle();
  }
}
