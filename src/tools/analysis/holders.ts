// Adds up who holds the memory at a moment.
import { formatSize } from "../../util/size.ts";
import { callSite, formatFrame, isBackward } from "./call_site.ts";
import { type AllocationTable, isRemainder, Use } from "./allocation_table.ts";
import { BACKWARD_PASS, hasStacks, START_EARLIER } from "./gaps.ts";
import { type Origin, UNKNOWN_STREAM } from "./recording.ts";
import { formatCount } from "../../util/table.ts";

export type Grouping = "call site" | "label" | "stream" | "size";

export interface Group {
  readonly name: string;
  /** The file and line of a call site, or a size to the byte. */
  readonly detail: string;
  /** What a reader with no manual needs to be told of it. Code is set off by backquotes. */
  readonly hint?: string;
}

export interface Holding {
  liveBytes: number;
  /** NaN if the file does not say. */
  buffers: number;
  /** Freed, but pending or held by a graph. */
  heldBytes: number;
}

export const NOTHING: Readonly<Holding> = { liveBytes: 0, buffers: 0, heldBytes: 0 };

/** Sorts all of a recording's blocks into groups, once, so that a group is the same at every moment. */
export class Groups {
  readonly all: Group[] = [];
  /** By row of the allocation table's blocks, an index into `all`. */
  readonly of: Int32Array;

  constructor(table: AllocationTable, grouping: Grouping) {
    const { keyOf, describe } = RULES[grouping](table);
    const byKey = new Map<number, number>();
    const byText = new Map<string, number>();
    this.of = table.blocks.site.map((_, row) => {
      const key = keyOf(row);
      let id = byKey.get(key);
      if (id !== undefined) return id;
      const group = describe(key);
      const text = `${group.name}\n${group.detail}`;
      if (!byText.has(text)) byText.set(text, this.all.push(group) - 1);
      byKey.set(key, id = byText.get(text)!);
      return id;
    });
  }
}

/** A cheap number for each block, and the group that it stands for. Several numbers may describe one group. */
interface Rule {
  keyOf(row: number): number;
  describe(key: number): Group;
}

const BEFOREHAND = -1;

function named(name: string, detail = ""): Group {
  return { name, detail };
}

function beforehand(origin: Origin): Group {
  return { ...named("Allocated before the recording began"), hint: START_EARLIER[origin] };
}

const RULES: Record<Grouping, (table: AllocationTable) => Rule> = {
  "call site": ({ blocks: { site, since }, sites, lastMoment, origin }) => ({
    keyOf: (row) => since[row] === 0 && lastMoment > 0 && sites[site[row]].frames.length === 0 ? BEFOREHAND : site[row],
    describe(key): Group {
      if (key === BEFOREHAND) return beforehand(origin);
      const { frames } = sites[key];
      const frame = callSite(frames);
      if (frame === undefined) return named("No stack recorded");
      if (isBackward(frames)) return { name: "Backward pass", detail: frame.name, hint: BACKWARD_PASS };
      return named(frame.name, frame.file && `${frame.file}:${frame.line}`);
    },
  }),
  "label": ({ blocks, sites }) => ({
    keyOf: (row) => blocks.site[row],
    describe: (site) => named(sites[site].label || "No label"),
  }),
  "stream": ({ blocks, streams }) => ({
    keyOf: (row) => blocks.stream[row],
    describe: (stream) =>
      named(streams[stream] === "0x0" ? "Default stream" : `Stream ${streams[stream] ?? "unknown"}`),
  }),
  "size": (table) => ({
    keyOf: (row) => isRemainder(table, row) ? BEFOREHAND : table.blocks.bytes[row],
    describe(bytes): Group {
      if (bytes === BEFOREHAND) return beforehand(table.origin);
      return named(`${formatSize(bytes)} each`, bytes < 1024 ? "" : `${formatCount(bytes)} bytes`);
    },
  }),
};

/** Those that a recording has the facts for, the most telling first. */
export function groupingsOf(table: AllocationTable): Grouping[] {
  const known: Record<Grouping, boolean> = {
    "call site": hasStacks(table),
    "label": table.sites.some(({ label }) => label !== ""),
    "size": true,
    "stream": !table.streams.includes(UNKNOWN_STREAM),
  };
  return (Object.keys(known) as Grouping[]).filter((grouping) => known[grouping]);
}

/** Adds up some blocks under the numbers in `keys`, which has one for each of the allocation table's blocks. */
export function addUp(
  table: AllocationTable,
  rows: Int32Array,
  keys: Int32Array,
): Map<number, Holding> {
  const { use, bytes } = table.blocks;
  // With a million blocks, looking each up in the Map would be most of the time that a redraw takes.
  const holdings = new Map<number, Holding>();
  const byKey: Holding[] = [];
  for (let i = 0; i < rows.length; i++) {
    const row = rows[i];
    const key = keys[row];
    if (byKey[key] === undefined) holdings.set(key, byKey[key] = { ...NOTHING });
    if (use[row] !== Use.live) byKey[key].heldBytes += bytes[row];
    else {
      byKey[key].liveBytes += bytes[row];
      byKey[key].buffers += isRemainder(table, row) ? NaN : 1;
    }
  }
  return holdings;
}

/** All that a search can find of a site, in lower case. */
export function searchableText({ label, frames }: AllocationTable["sites"][number]): string {
  return [label, isBackward(frames) ? "backward pass" : "", ...frames.map(formatFrame)].join("\n").toLowerCase();
}
