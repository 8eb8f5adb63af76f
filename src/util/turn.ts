/** Lets the event loop turn once. One `setImmediate` would not do: after I/O, it comes before the timers that are due. */
export function nextTurn(): Promise<void> {
  return new Promise((resolve) => setImmediate(() => setImmediate(resolve)));
}

let neverNotified: Int32Array | undefined;

/** Blocks the thread for a while, and frees its core. */
export function nap(milliseconds: number): void {
  Atomics.wait(neverNotified ??= new Int32Array(new SharedArrayBuffer(4)), 0, 0, milliseconds);
}
