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
import { conflict, type StandingKind, type StandingUse, type Use, Uses } from "./uses.ts";

/** Past this many ranges, a footprint keeps only the span of its reads and that of its writes. */
const MOST_RANGES = 8;

/** Memory that is given to no one else while a graph is open. */
export interface Held {
  graphClosed(): void;
}

function span(uses: readonly Use[]): Use {
  const start = Math.min(...uses.map((use) => use.start));
  return { start, end: Math.max(...uses.map((use) => use.end)), writes: uses[0].writes };
}

/** What every run of a graph does to the memory of one record. */
class Footprint implements StandingUse {
  ranges: Use[] = [];
  readonly record: Uses;
  readonly #graph: GpuGraph;
  readonly #stale: Set<Footprint>;

  constructor(record: Uses, graph: GpuGraph, stale: Set<Footprint>) {
    this.record = record;
    this.#graph = graph;
    this.#stale = stale.add(this);
  }

  get kind(): StandingKind {
    return this.ranges.some(({ writes }) => writes) ? "graphWrites" : "graphReads";
  }

  add(use: Use): void {
    const touches = ({ start, end, writes }: Use) => writes === use.writes && start <= use.end && use.start <= end;
    const ranges = [...this.ranges.filter((range) => !touches(range)), span([use, ...this.ranges.filter(touches)])];
    this.ranges = ranges.length <= MOST_RANGES
      ? ranges
      : [...Map.groupBy(ranges, ({ writes }) => writes).values()].map(span);
  }

  conflictsWith(use: Use): boolean {
    return this.ranges.some((range) => conflict(range, use));
  }

  /** Has the graph's next run follow what is in the record, and stands there from then on. */
  refresh(): void {
    for (const use of this.ranges) {
      this.record.finishHostReads(use);
      for (const fence of this.record.recorded(use)) this.#graph.require(fence);
    }
    this.record.stand(this.kind, this);
    this.#stale.delete(this);
  }

  giveWay(): void {
    const { lastRun } = this.#graph;
    if (lastRun !== undefined) { for (const use of this.ranges) this.record.add(use, [lastRun]); }
    this.#stale.add(this);
  }

  /** A closed graph is in no stream's list, so other graphs have to find its last run in the record. */
  close(): void {
    this.record.withdraw(this.kind, this);
    const { lastRun } = this.#graph;
    if (lastRun === undefined || lastRun.timeline.hasPassed(lastRun.value)) return;
    for (const use of this.ranges) this.record.recallGraphs(use);
    this.giveWay();
  }
}

const byGraph = new WeakMap<GpuGraph, GraphUses>();
/** For each stream, the open graph that ran on it last. The earlier ones are linked from that. */
const latestRuns = new WeakMap<Driver, Map<Timeline, GraphUses>>();

/** The memory that one graph uses and holds. */
export class GraphUses implements GraphListener {
  readonly held = new Set<Held>();
  readonly #graph: GpuGraph;
  readonly #footprints = new Map<Uses, Footprint>();
  readonly #stale = new Set<Footprint>();
  /** During the capture, a record of its own for each buffer, which orders the graph's branches. */
  readonly #inner = new Map<Uses, Uses>();
  readonly #conflicts = new WeakMap<GraphUses, boolean>();
  readonly #latestRuns: Map<Timeline, GraphUses>;
  /** Its place in the list of the stream that it last ran on. `number` counts all graphs' launches. */
  #run: { timeline: Timeline; number: number; earlier?: GraphUses; later?: GraphUses } | undefined;
  static #launches = 0;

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
    if (!this.#footprints.has(record)) this.#footprints.set(record, new Footprint(record, this.#graph, this.#stale));
    this.#footprints.get(record)!.add(use);
  }

  /** Orders a use that is being captured after those that the capture has made on its other streams. */
  order(record: Uses, stream: GpuStream, { start, end, writes }: Use): void {
    if (!this.#inner.has(record)) this.#inner.set(record, new Uses());
    this.#inner.get(record)!.order(stream, start, end, writes);
  }

  conflictsWith(record: Uses, use: Use): boolean {
    return this.#footprints.get(record)?.conflictsWith(use) ?? false;
  }

  rangesIn(record: Uses): readonly Use[] {
    return this.#footprints.get(record)?.ranges ?? [];
  }

  /** The ends of the capture's uses of some memory. */
  captureFences(record: Uses): Fence[] {
    return this.#inner.get(record)?.recorded({ start: 0, end: Infinity, writes: true }) ?? [];
  }

  forget(memory: Held, record: Uses): void {
    this.held.delete(memory);
    this.#stale.delete(this.#footprints.get(record)!);
    this.#footprints.delete(record);
    this.#inner.delete(record);
  }

  captured(): void {
    this.#inner.clear();
  }

  launching({ timeline }: GraphStream): void {
    for (const footprint of this.#stale) footprint.refresh();
    for (const [other, latest] of this.#latestRuns) {
      if (other !== timeline) this.#followGraphs(latest, timeline);
    }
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
    return this.#footprints.values().some(({ record, ranges }) =>
      ranges.some((use) => other.conflictsWith(record, use))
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
    for (const footprint of this.#footprints.values()) footprint.close();
    for (const collection of [this.#footprints, this.#stale, this.#inner, this.held]) collection.clear();
    cleanUpEach(held, (memory) => memory.graphClosed());
  }
}
