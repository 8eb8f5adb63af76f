import type { SnapshotFrame } from "../../insight/snapshot.ts";

const DEPTH = 32;
const OWN_CODE = new URL("../", import.meta.url).href;
const MOST_REMEMBERED = 10_000;

const known = new Map<string, readonly SnapshotFrame[]>();

/** The caller's stack, less the pool's own frames. Equal stacks give the same array. */
export function captureStack(): readonly SnapshotFrame[] {
  const depth = Error.stackTraceLimit;
  Error.stackTraceLimit = DEPTH;
  const stack = String(new Error().stack);
  Error.stackTraceLimit = depth;
  let frames = known.get(stack);
  if (frames === undefined) {
    if (known.size === MOST_REMEMBERED) known.clear();
    frames = [...stack.matchAll(/^ +at (?:async )?(?:(.+?) \()?(.+?):(\d+):\d+\)?$/gm)]
      .map(([, name = "<anonymous>", filename, line]) => ({ filename, line: Number(line), name }))
      .filter(({ filename }) => !filename.startsWith(OWN_CODE) && !filename.startsWith("ext:"));
    known.set(stack, frames);
  }
  return frames;
}

export function formatStack(frames: readonly SnapshotFrame[]): string {
  return frames.map(({ name, filename, line }) => `    at ${name} (${filename}:${line})`).join("\n");
}
