// Why a request failed, and what would help. The error that a pool throws and the report of a recording both ask here.
import { roundDown, USUAL_PAGE_BYTES } from "../util/size.ts";

/** The ways in which reserved memory can be of no use to a request. */
export type Waste = "fragmentation" | "pending" | "rounding" | "graphs";

export type Cause = Waste | "live-data" | "limit" | "budget" | "other-process";

/** What is known of the moment when a request failed. */
export interface Failure {
  /** How much of the request the reserve could not grow by. */
  readonly missingBytes: number;
  readonly waste: Readonly<Record<Waste, number>>;
  /** Whether a limit, and not the GPU, kept the reserve from growing. */
  readonly capped: boolean;
  /** Whether the request would have fitted if the pool had had the GPU to itself. */
  readonly crowded: boolean;
}

export function totalWaste({ waste }: Pick<Failure, "waste">): number {
  return Object.values(waste).reduce((sum, bytes) => sum + bytes);
}

/** Waste is to blame if the request would have fitted without it. Graphs are, only if the rest of it is too little. */
export function findCause(failure: Failure): Cause {
  const { missingBytes, waste, capped, crowded } = failure;
  if (totalWaste(failure) < missingBytes) return capped ? "limit" : crowded ? "other-process" : "live-data";
  if (totalWaste(failure) - waste.graphs < missingBytes) return "graphs";
  return (["fragmentation", "pending", "rounding"] as const).reduce((a, b) => waste[b] > waste[a] ? b : a);
}

/** A cause in the terms of `OutOfMemoryError`, which programs and scripts know. */
export function reasonFor(cause: Cause, capped: boolean): "limit" | "fragmentation" | "live-data" | "other-process" {
  if (cause === "budget") return "limit";
  if (cause === "rounding") return "fragmentation";
  if (cause === "pending" || cause === "graphs") return capped ? "limit" : "live-data";
  return cause;
}

export const USE_LESS = "Keep less live: smaller batches, gradient accumulation, a 16-bit type or checkpointing.";
export const SPILL = "Buffers that take turns, as layers do, can wait on the host: use `allocateSpillable()`.";
export const FIND_OTHER = "Find the other process with `nvidia-smi`, and stop it or move it to another GPU.";
/** For holes that no backend can join, since they are smaller than a page. */
export const SEPARATE_LIFETIMES =
  "The holes are too small for an expandable reserve to join. Keep the buffers that stay " +
  "apart from those that are freed: allocate them first, or from a pool of their own.";
/** For larger holes in a reserve that is made of pages. */
export const ALREADY_PAGED = "The reserve is already expandable, so only more room or less live data helps.";

/** How much of a hole an expandable reserve could use elsewhere. */
export function wholePagesIn(holeBytes: number): number {
  return roundDown(holeBytes, USUAL_PAGE_BYTES);
}

/** What a program that uses gpupool can do about each cause. Code is set off by backquotes. */
export const ADVICE: Readonly<Record<Cause, readonly string[]>> = {
  "live-data": [USE_LESS, "Look for buffers that are never freed: `debug: true` lists them."],
  "limit": ["Raise the `limit`, evict from caches in `onPressure`, or wait for room with `allocateAsync`.", USE_LESS],
  "fragmentation": ['Use `backend: "expandable"`, which maps free pages where they are needed.'],
  "budget": ["Raise that budget's `limit`, or wait for room in it with its `allocateAsync`."],
  "pending": ["Wait for the other streams, as `allocateAsync` does."],
  "graphs": [
    "Close the graphs and graph memory that are done with.",
    "Graphs that share one `pool.graphMemory()` hold only as much as the largest.",
  ],
  "rounding": ["Allocate one buffer, and cut it up with `subarray()`. A resizable or a shared one takes whole pages."],
  "other-process": [FIND_OTHER],
};
