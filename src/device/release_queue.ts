import { visitInTurn } from "../util/rotation.ts";
import { partitionPoint } from "../util/search.ts";
import type { Context } from "./context.ts";
import { type Fence, type Timeline, unpassed } from "./timeline.ts";

/** A step that is put off until some fences have passed. */
export interface Release {
  readonly fences: readonly Fence[];
  readonly step: () => void;
}

export interface PollOptions {
  /** How many busy streams are asked before it gives up on the rest. Default: all. */
  patience?: number;
  /** For teardown, which must not touch another library's stream. */
  closing?: boolean;
}

/**
 * Does things once the GPU has finished with them, like a Vulkan deletion queue. A step that throws stays at the head
 * and is run again by the next `poll` or `settle`, so a failure of the driver delays a clean-up but never loses it.
 */
export class ReleaseQueue {
  readonly #context: Context;
  /** With the fence that each is in line for. */
  readonly #waiting = new Map<Release, Fence | undefined>();
  /** Each release stands in line for one of its fences at a time, in the order of their values. */
  readonly #lines = new Map<Timeline, { value: number; release: Release }[]>();
  readonly #timelines = new Set<Timeline>();
  readonly #due = new Set<Release>();
  #settling = false;

  constructor(context: Context) {
    this.#context = context;
  }

  get size(): number {
    return this.#waiting.size + this.#due.size;
  }

  /** Queues a step. It makes no driver call, and runs nothing. */
  add(fences: readonly Fence[], step: () => void): Release {
    const release = { fences, step };
    this.#waiting.set(release, undefined);
    this.#enqueue(release, fences.find(({ timeline, value }) => !timeline.hasPassed(value)));
    return release;
  }

  #enqueue(release: Release, fence: Fence | undefined): void {
    if (fence === undefined) {
      if (this.#waiting.delete(release)) this.#due.add(release);
      return;
    }
    this.#waiting.set(release, fence);
    const line = this.#lines.get(fence.timeline) ?? [];
    this.#lines.set(fence.timeline, line);
    this.#timelines.add(fence.timeline);
    line.splice(partitionPoint(line, ({ value }) => value <= fence.value), 0, { value: fence.value, release });
  }

  cancel(release: Release): void {
    const fence = this.#waiting.get(release);
    this.#waiting.delete(release);
    this.#due.delete(release);
    if (fence === undefined) return;
    const line = this.#lines.get(fence.timeline)!;
    line.splice(line.findLastIndex((entry) => entry.release === release), 1);
    if (line.length > 0) return;
    this.#lines.delete(fence.timeline);
    this.#timelines.delete(fence.timeline);
  }

  /** Runs the second half of an action. If that throws, `undo` takes the first half back, now or later. */
  attempt(rest: () => void, undo: () => void): void {
    try {
      rest();
    } catch (error) {
      this.add([], undo);
      this.settle();
      throw error;
    }
  }

  /** Runs the steps whose fences have passed. Returns whether there were any. */
  poll({ patience = Infinity, closing = false }: PollOptions = {}): boolean {
    const isOver = ({ timeline, value }: Fence): boolean =>
      !(closing && timeline.wouldTouchForeign(value)) && timeline.over(value);
    visitInTurn(this.#timelines, patience, (timeline) => {
      const line = this.#lines.get(timeline)!;
      // If the last has passed, the others need no driver call.
      if (line.length > 1) isOver({ timeline, value: line.at(-1)!.value });
      let passed = 0;
      while (passed < line.length && isOver({ timeline, value: line[passed].value })) passed++;
      const next = line.slice(0, passed).map(({ release }) => release.fences.find((fence) => !isOver(fence)));
      line.splice(0, passed).forEach(({ release }, i) => this.#enqueue(release, next[i]));
      return line.length === 0 && this.#lines.delete(timeline);
    });
    return this.settle();
  }

  /** Runs the steps that are already due, in the order in which they became so. Returns whether there were any. */
  settle(): boolean {
    if (this.#settling || this.#due.size === 0) return false;
    this.#settling = true;
    try {
      for (const release of this.#due) {
        this.#context.ignoringFault(release.step);
        this.#due.delete(release);
      }
    } finally {
      this.#settling = false;
    }
    return true;
  }

  /** What has to pass for every step to run. */
  fences(): Fence[] {
    return unpassed([...this.#waiting.keys()].flatMap(({ fences }) => fences));
  }

  /** Runs every step, for a caller that knows that the work has finished. */
  drain(): void {
    for (const release of this.#waiting.keys()) this.#enqueue(release, undefined);
    this.#lines.clear();
    this.#timelines.clear();
    this.settle();
  }
}

/** Returns a test of whether `poll` would run a release now. It changes nothing, and asks about each fence once. */
export function finishedTest(): (release: Release) => boolean {
  const answers = new Map<Timeline, Map<number, boolean>>();
  return ({ fences }) =>
    fences.every(({ timeline, value }) => {
      const known = answers.get(timeline) ?? new Map<number, boolean>();
      answers.set(timeline, known);
      if (!known.has(value)) known.set(value, timeline.peek(value));
      return known.get(value);
    });
}
