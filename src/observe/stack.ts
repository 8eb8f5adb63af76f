import type { SnapshotFrame } from "./snapshot_format.ts";

const DEPTH = 32;
const MOST_REMEMBERED = 10_000;
const FRAME = /^ +at (?:async )?(?:(.+?) \()?(.+?):(\d+):\d+\)?$/gm;

/** The public method that a program has called. Its frames, and those above it, are gpupool's own. */
export type Entry = (...args: never[]) => unknown;

const known = new Map<string, readonly SnapshotFrame[]>();

/** The stack of the call of `entry`. Equal stacks give the same array. */
export function captureStack(entry: Entry): readonly SnapshotFrame[] {
  const trace: { stack?: unknown } = {};
  const usualDepth = Error.stackTraceLimit;
  Error.stackTraceLimit = DEPTH;
  Error.captureStackTrace(trace, entry);
  Error.stackTraceLimit = usualDepth;
  const stack = String(trace.stack);
  if (!known.has(stack)) {
    if (known.size === MOST_REMEMBERED) known.clear();
    const frames = [...stack.matchAll(FRAME)]
      .map(([, name = "<anonymous>", filename, line]) => ({ filename, line: Number(line), name }));
    known.set(stack, frames.filter(({ filename }) => !filename.startsWith("ext:")));
  }
  return known.get(stack)!;
}

export function formatStack(frames: readonly SnapshotFrame[]): string {
  return frames.map(({ name, filename, line }) => `    at ${name} (${filename}:${line})`).join("\n");
}
