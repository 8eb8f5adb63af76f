// Finds which of a log's columns is which: from its header, or from a row if it has none.
import { Action, type RecordedEvent } from "../analysis/recording.ts";
import type { Splitter } from "./csv.ts";

export const ACTIONS = new Map<string, RecordedEvent["action"]>([
  ["allocate", Action.allocate],
  ["free", Action.free],
  ["deallocate", Action.free],
  ["allocate failure", Action.outOfMemory],
  ["allocate_failure", Action.outOfMemory],
]);

/** In RMM's own order. Its early logs have no thread. */
const COLUMNS = ["thread", "time", "action", "pointer", "size", "stream"] as const;
export const REQUIRED = ["action", "pointer", "size"] as const;

/** The index of each column, or -1. */
export interface LogLayout extends Readonly<Record<typeof COLUMNS[number], number>> {
  readonly width: number;
  readonly split: Splitter;
}

function layoutOf(names: readonly string[], split: Splitter): LogLayout {
  const columns = Object.fromEntries(COLUMNS.map((name) => [name, names.indexOf(name)]));
  return { ...columns, width: names.length, split } as LogLayout;
}

export function rmmLayout(hasThread: boolean, split: Splitter): LogLayout {
  return layoutOf(COLUMNS.slice(hasThread ? 0 : 1), split);
}

/** For a table whose columns are lined up with spaces. */
function splitAtSpaces(line: string): string[] {
  return line.trim().replace(/allocate\s+failure/i, "allocate_failure").split(/\s+/);
}

export function namesIn(line: string, split: Splitter): string[] {
  return split(line).map((name) => name.trim().toLowerCase());
}

/** For a line that names at least two columns. It may lack a required one. */
export function layoutFromHeader(line: string, splitters: readonly Splitter[]): LogLayout | undefined {
  if (!/action|pointer|size/i.test(line)) return undefined;
  for (const split of [...splitters, splitAtSpaces]) {
    const names = namesIn(line, split);
    const known = COLUMNS.filter((name) => names.includes(name)).length;
    // A sentence may have the same words, among many others.
    if (split === splitAtSpaces ? known >= 3 && names.length < 2 * known : known >= 2) return layoutOf(names, split);
  }
}

export function looksLikePointer(text: string): boolean {
  return /^(0x[\da-f]|\(nil\))/i.test(text);
}

/** For a row in RMM's order, however it was saved. */
export function layoutFromRow(line: string, splitters: readonly Splitter[]): LogLayout | undefined {
  if (!/allocate|free/i.test(line)) return undefined;
  for (const split of splitters) {
    const fields = namesIn(line, split);
    const action = fields.findIndex((field) => ACTIONS.has(field));
    if (action !== 1 && action !== 2) continue;
    if (/^\d/.test(fields[action - 1]) && looksLikePointer(fields[action + 1] ?? "")) {
      return rmmLayout(action === 2, split);
    }
  }
}
