import type { SnapshotFrame } from "../../observe/snapshot_format.ts";

const DEPTH = 32;
const MOST_REMEMBERED = 10_000;

/** A frame with its column, since a minified program is all on one line. */
interface Place extends SnapshotFrame {
  readonly column: number;
}

/** V8 words the stack only when it is first read. */
interface Trace {
  readonly stack?: unknown;
}

/** The frames below the latest call of `callee`. */
function traceBelow(callee: () => unknown, depth: number): Trace {
  const trace = {};
  const usualDepth = Error.stackTraceLimit;
  Error.stackTraceLimit = depth;
  Error.captureStackTrace(trace, callee);
  Error.stackTraceLimit = usualDepth;
  return trace;
}

function placesIn(stack: string): Place[] {
  return [...stack.matchAll(/^ +at (?:async )?(?:(.+?) \()?(.+?):(\d+):(\d+)\)?$/gm)].map(
    ([, name = "<anonymous>", filename, line, column]) => ({
      name,
      filename,
      line: Number(line),
      column: Number(column),
    }),
  );
}

/** Where the pool's code begins and ends. A bundle keeps modules in the order in which they run. */
const marks: Trace[] = [];

function mark(): void {
  marks.push(traceBelow(mark, 1));
}

mark();

/** For the last line of pool.ts, which imports this file first. */
export const markEndOfOwnCode: () => void = mark;

function precedes(a: Place, b: Place): boolean {
  return (a.line - b.line || a.column - b.column) < 0;
}

/** Goes by the marks' frames and not by `import.meta.url`, since a source map renames frames. */
function ownCodeTest(): (place: Place) => boolean {
  const [start, end] = marks.flatMap(({ stack }) => placesIn(String(stack)));
  // The program words its stacks in some way of its own.
  if (end === undefined) return () => false;
  if (start.filename === end.filename) {
    return (place) => place.filename === end.filename && precedes(start, place) && precedes(place, end);
  }
  const folder = end.filename.replace(/[^/\\]*$/, "");
  return ({ filename }) => filename.startsWith(folder);
}

let isOwnCode: ((place: Place) => boolean) | undefined;
const known = new Map<string, readonly SnapshotFrame[]>();

/** The caller's stack, less the pool's own frames. Equal stacks give the same array. */
export function captureStack(): readonly SnapshotFrame[] {
  const stack = String(traceBelow(captureStack, DEPTH).stack);
  let frames = known.get(stack);
  if (frames === undefined) {
    if (known.size === MOST_REMEMBERED) known.clear();
    const isOwn = isOwnCode ??= ownCodeTest();
    frames = placesIn(stack)
      .filter((place) => !isOwn(place) && !place.filename.startsWith("ext:"))
      .map(({ filename, line, name }) => ({ filename, line, name }));
    known.set(stack, frames);
  }
  return frames;
}

export function formatStack(frames: readonly SnapshotFrame[]): string {
  return frames.map(({ name, filename, line }) => `    at ${name} (${filename}:${line})`).join("\n");
}
