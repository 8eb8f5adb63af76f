// The record of uses: which work has last written, and has since read, each part of some memory.
import type { GpuStream } from "../device/stream.ts";
import { type Fence, keepUnpassed, type Timeline, unpassed } from "../device/timeline.ts";
import { IntervalSet } from "../util/interval_set.ts";
import { partitionPoint } from "../util/search.ts";

/** What a piece of work does to the bytes from `start` up to `end`. */
export interface Use {
  readonly start: number;
  readonly end: number;
  readonly writes: boolean;
}

/**
 * A use that is kept out of the record until another conflicts with it. A graph's are, so that a launch need not visit
 * each of its buffers; and so are a `readAsync` of pinned memory that the host has yet to make, and a file's transfer.
 */
export interface StandingUse extends Use {
  /** Enters itself in the record, or finishes; it no longer stands by then. A transfer throws, and stays. */
  displaced(): void;
}

export type StandingKind = "graphReads" | "graphWrites" | "hostReads" | "transfers";

interface Part {
  readonly start: number;
  readonly end: number;
  readonly writes: readonly Fence[];
  readonly reads: readonly Fence[];
}

/** Past this many parts, neighbours are joined. That may add a wait, and never loses one. */
const MOST_PARTS = 1024;

function join(start: number, end: number, parts: readonly Pick<Part, "writes" | "reads">[]): Part {
  const writes: Fence[] = [];
  const reads: Fence[] = [];
  for (const part of parts) {
    keepUnpassed(writes, part.writes);
    keepUnpassed(reads, part.reads);
  }
  return { start, end, writes, reads };
}

export class Uses {
  /** In order, and with no overlap. */
  #parts: Part[] = [];
  /** The latest use. One that repeats it before its stream's next event changes nothing. */
  #latest: Use & { readonly timeline: Timeline; readonly value: number; work: number } | undefined;
  #standing: Partial<Record<StandingKind, IntervalSet<StandingUse>>> | undefined;

  /** How many entries it has, for tests of its bound. */
  get size(): number {
    return this.#parts.reduce((sum, { writes, reads }) => sum + 1 + writes.length + reads.length, 0);
  }

  /** Makes a stream wait for the earlier uses that conflict with the one that it is about to queue, and notes that. */
  order(stream: GpuStream, start: number, end: number, writes: boolean): void {
    const timeline = stream.current;
    const latest = this.#latest;
    const repeats = latest !== undefined && latest.timeline === timeline && latest.value === timeline.nextValue;
    if (repeats && latest.start <= start && end <= latest.end && (latest.writes || !writes)) {
      latest.work = timeline.work;
      return;
    }

    const wanted = { start, end, writes };
    this.finishHostReads(wanted);
    for (const fence of this.before(wanted)) stream.followUse(fence);
    const use = { start, end, writes, timeline, value: timeline.nextValue, work: timeline.work };
    // A write has just waited for all the uses of its bytes, so it can stand for them.
    if (writes) this.#replace({ start, end, writes: [use], reads: [] });
    else this.add(use, [use]);
    this.#latest = use;
  }

  /** The work that a use has to follow. */
  before(use: Use): Fence[] {
    this.recordGraphs(use);
    return this.recorded(use);
  }

  /** The same, without the graphs that stand. */
  recorded(use: Use): Fence[] {
    const fences: Fence[] = [];
    for (const { writes, reads } of this.#parts.slice(...this.#overlapping(use))) {
      keepUnpassed(fences, writes);
      if (use.writes) keepUnpassed(fences, reads);
    }
    return fences;
  }

  /** Notes a use beside the earlier ones. */
  add(use: Use, fences: readonly Fence[]): void {
    const added = use.writes ? { writes: fences, reads: [] } : { writes: [], reads: fences };
    this.#replace(join(use.start, use.end, [...this.#parts.slice(...this.#overlapping(use)), added]));
  }

  /** The indexes of the first part that overlaps some bytes, and of the first after them. */
  #overlapping({ start, end }: Part | Use): [number, number] {
    const parts = this.#parts;
    return [partitionPoint(parts, (part) => part.end <= start), partitionPoint(parts, (part) => part.start < end)];
  }

  #replace(part: Part): void {
    if (part.start === part.end) return;
    const parts = this.#parts;
    const [first, after] = this.#overlapping(part);
    const pieces = [part];
    if (first < after && parts[first].start < part.start) pieces.unshift({ ...parts[first], end: part.start });
    if (first < after && parts[after - 1].end > part.end) pieces.push({ ...parts[after - 1], start: part.end });
    parts.splice(first, after - first, ...pieces);
    this.#latest = undefined;
    if (parts.length > MOST_PARTS) this.#halve();
  }

  #halve(): void {
    const busy = this.#parts.filter(({ writes, reads }) => unpassed(writes, reads).length > 0);
    const step = busy.length > MOST_PARTS / 2 ? 2 : 1;
    this.#parts = [];
    for (let at = 0; at < busy.length; at += step) {
      const group = busy.slice(at, at + step);
      this.#parts.push(join(group[0].start, group.at(-1)!.end, group));
    }
  }

  stand(kind: StandingKind, use: StandingUse): void {
    ((this.#standing ??= {})[kind] ??= new IntervalSet()).add(use);
    this.#latest = undefined;
  }

  withdraw(kind: StandingKind, use: StandingUse): void {
    this.#standing?.[kind]?.delete(use);
  }

  /** Enters the runs of the graphs that conflict with a use. Each of those looks at the record before its next run. */
  recordGraphs(use: Use): void {
    this.#displace("graphWrites", use);
    if (use.writes) this.#displace("graphReads", use);
  }

  /** Whether a file is being read into some of its bytes, or written from them. */
  get inTransfer(): boolean {
    return this.#standing?.transfers !== undefined && this.#standing.transfers.size > 0;
  }

  /** Throws if a use conflicts with such a transfer. */
  checkTransfers(use: Use): void {
    this.#standing?.transfers?.overlapping(use).find(({ writes }) => writes || use.writes)?.displaced();
  }

  /** Makes the host's outstanding reads now, if a use would spoil them. */
  finishHostReads(use: Use): void {
    if (use.writes) this.#displace("hostReads", use);
  }

  #displace(kind: StandingKind, use: Use): void {
    for (const other of this.#standing?.[kind]?.overlapping(use, true) ?? []) other.displaced();
  }
}
