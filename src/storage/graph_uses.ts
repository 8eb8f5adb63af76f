// Orders a graph against plain work and other graphs, in a time that does not depend on how many buffers it uses.
//
// After a launch, the graph's footprint stands in each buffer's record. Plain work that conflicts with one enters the
// graph's last run there, and leaves the footprint stale. The next launch looks only at the stale ones. Graphs do not
// disturb each other's footprints: whether two conflict is worked out once, and each stream lists its latest runs.
import type { Driver } from "../device/driver.ts";
import type { GpuGraph, GraphListener, GraphStream } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Fence, Timeline } from "../device/timeline.ts";
import { cleanUpEach } from "../util/each.ts";
import { IntervalSet } from "../util/interval_set.ts";
import { type StandingKind, type StandingUse, type Use, Uses } from "./uses.ts";

/** Another library, whose work on some bytes is on a stream and in no record. */
export interface Borrower {
  readonly stream: GpuStream;
  readonly start: number;
  readonly end: number;
}

/** Memory that is given to no one else while a graph is open. */
export interface Held {
  readonly borrowers: readonly Borrower[] | undefined;
  graphClosed(): void;
}

/** One thing that every run of a graph does to some bytes. */
class Footprint implements StandingUse {
  readonly start: number;
  readonly end: number;
  readonly writes: boolean;
  readonly record: Uses;
  readonly #graph: GpuGraph;
  readonly #stale: Set<Footprint>;

  constructor(record: Uses, use: Use, graph: GpuGraph, stale: Set<Footprint>) {
    this.start = use.start;
    this.end = use.end;
    this.writes = use.writes;
    this.record = record;
    this.#graph = graph;
    this.#stale = stale.add(this);
  }

  get #kind(): StandingKind {
    return this.writes ? "graphWrites" : "graphReads";
  }

  /** Has the graph's next run follow what is in the record, and stands there from then on. */
  refresh(): void {
    this.record.checkTransfers(this);
    this.record.finishHostReads(this);
    for (const fence of this.record.recorded(this)) this.#graph.require(fence);
    this.record.stand(this.#kind, this);
    this.#stale.delete(this);
  }

  displaced(): void {
    const { lastRun } = this.#graph;
    if (lastRun !== undefined) this.record.add(this, [lastRun]);
    this.#stale.add(this);
  }

  /** A closed graph is in no stream's list, so other graphs have to find its last run in the record. */
  close(): void {
    if (!this.#stale.has(this)) this.record.withdraw(this.#kind, this);
    const { lastRun } = this.#graph;
    if (lastRun === undefined || lastRun.timeline.hasPassed(lastRun.value)) return;
    this.record.recordGraphs(this);
    this.displaced();
  }
}

const ALL = { start: 0, end: Infinity, writes: true };

const byGraph = new WeakMap<GpuGraph, GraphUses>();
/** For each stream, the open graph that ran on it last. The earlier ones are linked from that. */
const latestRuns = new WeakMap<Driver, Map<Timeline, GraphUses>>();

/** The memory that one graph uses and holds. */
export class GraphUses implements GraphListener {
  readonly held = new Set<Held>();
  readonly #graph: GpuGraph;
  readonly #footprints = new Map<Uses, IntervalSet<Footprint>>();
  readonly #stale = new Set<Footprint>();
  /** During the capture, a record of its own for each buffer, which orders the graph's branches. */
  readonly #inner = new Map<Uses, Uses>();
  readonly #conflicts = new WeakMap<GraphUses, boolean>();
  readonly #latestRuns: Map<Timeline, GraphUses>;
  /** Its place in the list of the stream that it last ran on. `number` counts all graphs' launches. */
  #run: { timeline: Timeline; number: number; earlier?: GraphUses; later?: GraphUses } | undefined;
  static #launches = 0;
  /** Counts the changes of any memory's borrowers, so that a launch need not look at all that its graph holds. */
  static borrowings = 0;
  #borrowed = { at: 0, streams: new Set<GpuStream>() };

  private constructor(graph: GpuGraph) {
    const { driver } = graph.context;
    if (!latestRuns.has(driver)) latestRuns.set(driver, new Map());
    this.#graph = graph;
    this.#latestRuns = latestRuns.get(driver)!;
    graph.listen(this);
  }

  static of(graph: GpuGraph): GraphUses {
    if (!byGraph.has(graph)) byGraph.set(graph, new GraphUses(graph));
    return byGraph.get(graph)!;
  }

  /** Notes that every run does this. */
  add(record: Uses, use: Use): void {
    if (!this.#footprints.has(record)) this.#footprints.set(record, new IntervalSet());
    const covers = ({ start, end, writes }: Use) => start <= use.start && use.end <= end && (writes || !use.writes);
    if (use.start === use.end || this.usesOf(record, use).some(covers)) return;
    this.#footprints.get(record)!.add(new Footprint(record, use, this.#graph, this.#stale));
  }

  /** What its runs do to some memory, by default to all of a record's. */
  usesOf(record: Uses, bytes: Use = ALL): readonly Footprint[] {
    return this.#footprints.get(record)?.overlapping(bytes) ?? [];
  }

  #allFootprints(): Footprint[] {
    return [...this.#footprints.keys()].flatMap((record) => this.usesOf(record));
  }

  /** Orders a use that is being captured after those that the capture has made on its other streams. */
  order(record: Uses, stream: GpuStream, { start, end, writes }: Use): void {
    if (!this.#inner.has(record)) this.#inner.set(record, new Uses());
    this.#inner.get(record)!.order(stream, start, end, writes);
  }

  /** The ends of the capture's work that a use would have to follow, by default of all that uses the memory. */
  captureFences(record: Uses, use: Use = ALL): Fence[] {
    return this.#inner.get(record)?.recorded(use) ?? [];
  }

  forget(memory: Held, record: Uses): void {
    this.held.delete(memory);
    for (const footprint of this.usesOf(record)) this.#stale.delete(footprint);
    this.#footprints.delete(record);
    this.#inner.delete(record);
  }

  captured(): void {
    this.#inner.clear();
  }

  launching({ timeline }: GraphStream): void {
    for (const footprint of this.#stale) footprint.refresh();
    if (GraphUses.borrowings > 0) this.#followBorrowers();
    for (const [other, latest] of this.#latestRuns) {
      if (other !== timeline) this.#followGraphs(latest, timeline);
    }
  }

  #followBorrowers(): void {
    if (this.#borrowed.at !== GraphUses.borrowings) {
      const streams = [...this.held].flatMap(({ borrowers = [] }) => borrowers.map(({ stream }) => stream));
      this.#borrowed = { at: GraphUses.borrowings, streams: new Set(streams) };
    }
    for (const { timeline } of this.#borrowed.streams) this.#graph.require(timeline.now());
  }

  /** Finds the latest run in a stream's list that conflicts. Those before its own last run were followed then. */
  #followGraphs(latest: GraphUses, timeline: Timeline): void {
    const since = this.#run?.number ?? 0;
    for (let other: GraphUses | undefined = latest; other !== undefined; other = other.#run!.earlier) {
      const run = other.#graph.lastRun!;
      if (other.#run!.number <= since || timeline.follows(run)) return;
      if (!this.#conflicts.has(other)) this.#conflicts.set(other, this.#overlaps(other));
      if (this.#conflicts.get(other)) return this.#graph.require(run);
    }
  }

  #overlaps(other: GraphUses): boolean {
    return this.#allFootprints().some((ours) =>
      other.usesOf(ours.record, ours).some((theirs) => ours.writes || theirs.writes)
    );
  }

  launched(): void {
    const { timeline } = this.#graph.lastRun!;
    this.#unlist();
    const earlier = this.#latestRuns.get(timeline);
    if (earlier !== undefined) earlier.#run!.later = this;
    this.#run = { timeline, number: ++GraphUses.#launches, earlier, later: undefined };
    this.#latestRuns.set(timeline, this);
  }

  #unlist(): void {
    if (this.#run === undefined) return;
    const { timeline, earlier, later } = this.#run;
    if (earlier !== undefined) earlier.#run!.later = later;
    if (later !== undefined) later.#run!.earlier = earlier;
    else if (earlier !== undefined) this.#latestRuns.set(timeline, earlier);
    else this.#latestRuns.delete(timeline);
    this.#run = undefined;
  }

  closed(): void {
    const held = [...this.held];
    this.#unlist();
    for (const footprint of this.#allFootprints()) footprint.close();
    for (const collection of [this.#footprints, this.#stale, this.#inner, this.held]) collection.clear();
    cleanUpEach(held, (memory) => memory.graphClosed());
  }
}
