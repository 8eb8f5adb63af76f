// Gives back what Workers that have ended left on the GPU, and their pinned memory.
import { CudaError } from "../../../ffi/errors.ts";
import { libc } from "../../../ffi/libc.ts";
import { roundDown, roundUp } from "../../util/size.ts";
import { type Driver as AnyDriver, type Handle, NULL_STREAM } from "../driver.ts";
import { type Entry, type Kind, KINDS, type Orphan, settleOrphans } from "./journal.ts";

interface Driver extends AnyDriver {
  unpin(address: number): void;
  adoptEvent(event: Handle, listener: number, peers: readonly number[]): void;
}

/** The pages under an open view are only unlocked: the view may have been transferred to a thread that still runs. */
function releasePinned(driver: Driver, { handle, bytes }: Entry, all: readonly Entry[]): void {
  const { getpagesize, munmap } = libc();
  const end = Number(handle) + bytes;
  let next = Number(handle);
  const unmapUpTo = (address: number) => address > next && munmap(BigInt(next), BigInt(address - next));
  const views = all.filter((view) => view.kind === "view" && view.handle >= next && view.handle < end);
  driver.unpin(next);
  for (const view of views.sort((a, b) => Number(a.handle - b.handle))) {
    unmapUpTo(roundDown(Number(view.handle), getpagesize()));
    next = roundUp(Number(view.handle) + view.bytes, getpagesize());
  }
  unmapUpTo(end);
}

function releaseSharedEvent(driver: Driver, { handle }: Entry, all: readonly Entry[]): void {
  const sockets = (kind: Kind) =>
    all.filter((entry) => entry.kind === kind && entry.bytes === Number(handle)).map((entry) => Number(entry.handle));
  const [listener] = sockets("holdersListener");
  if (listener === undefined) driver.destroyEvent(handle);
  else driver.adoptEvent(handle, listener, sockets("holder"));
}

const RELEASES: Partial<Record<Kind, (driver: Driver, entry: Entry, all: readonly Entry[]) => void>> = {
  // Captures are relaxed, so any thread may end them.
  capture: (driver, { handle }) => driver.destroyGraph(driver.endCapture(handle)),
  graph: (driver, { handle }) => driver.destroyGraph(handle),
  module: (driver, { handle }) => driver.unloadModule(handle),
  mapping: (driver, { handle, bytes }) => driver.unmapPage(Number(handle), bytes),
  page: (driver, { handle }) => driver.releasePage(handle),
  range: (driver, { handle, bytes }) => driver.freeRange(Number(handle), bytes),
  poolMemory: (driver, { handle }) => driver.freeAsync(Number(handle), NULL_STREAM),
  pool(driver, { handle }): void {
    driver.syncStream(NULL_STREAM);
    driver.trimPool(handle);
    driver.destroyPool(handle);
  },
  memory: (driver, { handle }) => driver.free(Number(handle)),
  pinned: releasePinned,
  stream: (driver, { handle }) => driver.destroyStream(handle),
  event: (driver, { handle }) => driver.destroyEvent(handle),
  sharedEvent: releaseSharedEvent,
  hold: (driver, { handle }) => driver.closeDescriptor(Number(handle)),
  descriptor: (driver, { handle }) => driver.closeDescriptor(Number(handle)),
};

/** Runs a step on an entry's GPU. Returns false if it does, or if CUDA fails it. */
function attempt(driver: Driver, context: bigint, step: () => unknown): boolean {
  try {
    if (context !== 0n) driver.setContext(context);
    return step() !== false;
  } catch (error) {
    if (!(error instanceof CudaError)) throw error;
    return false;
  }
}

/** Whether all the work that the Worker queued has finished, or with `wait` has been waited for. */
function finished(driver: Driver, entries: readonly Entry[], wait: boolean): boolean {
  const over = (stream: bigint) => wait ? driver.syncStream(stream) : driver.streamIdle(stream);
  const contexts = new Set(entries.flatMap(({ context }) => context === 0n ? [] : context));
  return [...contexts].every((context) =>
    attempt(driver, context, () => !driver.nullStreamBarred() && over(NULL_STREAM))
  ) &&
    entries.every(({ kind, context, handle }) => {
      if (kind === "stream") return attempt(driver, context, () => over(handle));
      if (kind === "foreignWork") return wait && attempt(driver, context, () => driver.waitForAll());
      if (kind !== "event") return true;
      // A stream that was closed has left an event behind its work. One that CUDA will not query was in a capture.
      let passed = true;
      attempt(driver, context, () => wait ? driver.syncEvent(handle) : passed = driver.eventDone(handle));
      return passed;
    });
}

/** These hold up other threads and processes, and need not wait for any work. */
const URGENT: readonly Kind[] = ["capture", "descriptor"];

function release(driver: Driver, entries: readonly Orphan[]): void {
  for (const entry of entries.toSorted((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind))) {
    entry.strikeOut();
    attempt(driver, entry.context, () => RELEASES[entry.kind]?.(driver, entry, entries));
  }
}

function settle(driver: Driver, entries: readonly Orphan[], wait: boolean): boolean {
  const rest = entries.filter(({ kind }) => !URGENT.includes(kind));
  release(driver, entries.filter(({ kind }) => URGENT.includes(kind)));
  if (!finished(driver, rest, wait)) return false;
  release(driver, rest);
  return true;
}

/** Returns whether there was anything. Without `wait`, a Worker whose work is still running is left for later. */
export function reclaim(driver: Driver, wait: boolean): boolean {
  if (Deno.build.os !== "linux") return false;
  return settleOrphans((entries) => {
    const previous = driver.currentContext();
    try {
      return settle(driver, entries, wait);
    } finally {
      driver.setContext(previous);
    }
  });
}
