// Memory that may be away from the GPU, and has to come back before work on it is queued.
export const EVICTABLE: unique symbol = Symbol("evictable");

export interface Evictable {
  /** While this is above 0, it is not evicted. */
  pins: number;
  /** Queues its way back, and notes a use. It may evict others, and throws if there is no room. */
  bringIn(): void;
  /**
   * Pins it, and does `bringIn` and `lookAhead` in steps that let the event loop turn. Calling the result unpins it.
   * Callers take turns, since their buffers may not fit together.
   */
  pinGradually(signal?: AbortSignal): Promise<() => void>;
  /** Starts bringing back what is likely to be used next. */
  lookAhead(): void;
}

/** Brings back all that one piece of work uses. Queue that work before anything else is allocated. */
export function bringIn(all: readonly Evictable[]): void {
  for (const each of all) each.pins++;
  try {
    for (const each of all) each.bringIn();
    for (const each of all) each.lookAhead();
  } finally {
    for (const each of all) each.pins--;
  }
}

/** The same for those of a call's arguments that are evictable. A capture needs only their addresses. */
export function bringInOperands(stream: { readonly graph: unknown }, operands: readonly unknown[]): void {
  if (stream.graph !== undefined) return;
  const all: Evictable[] = [];
  for (const operand of operands) {
    const evictable = (operand as { [EVICTABLE]?: Evictable } | undefined)?.[EVICTABLE];
    if (evictable !== undefined) all.push(evictable);
  }
  if (all.length > 0) bringIn(all);
}
