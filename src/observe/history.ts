import type { SnapshotEvent } from "./snapshot_format.ts";
import type { BufferRecord } from "./record.ts";

interface Entry {
  readonly action: SnapshotEvent["action"];
  readonly subject: BufferRecord;
  readonly time: number;
  readonly more: Partial<SnapshotEvent> | undefined;
}

/** The latest events, in a ring. */
export class History {
  readonly #capacity: number;
  readonly #entries: Entry[] = [];
  #count = 0;

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  add(action: Entry["action"], subject: BufferRecord, more?: Partial<SnapshotEvent>): void {
    this.#entries[this.#count++ % this.#capacity] = { action, subject, time: performance.now(), more };
  }

  /**
   * Oldest first, and ending with the frees that are `completed` though the pool has yet to notice. Labels are read only
   * now, since a buffer gets its label after it is allocated.
   */
  events(completed: readonly BufferRecord[]): SnapshotEvent[] {
    const oldest = this.#count % this.#capacity;
    const now = performance.now();
    const latest = completed.map((subject): Entry => ({
      action: "free_completed",
      subject,
      time: now,
      more: undefined,
    }));
    return [...this.#entries.slice(oldest), ...this.#entries.slice(0, oldest), ...latest].slice(-this.#capacity).map((
      { action, subject, time, more },
    ) => ({
      action,
      ...action !== "oom" && { addr: subject.address },
      size: subject.bytes,
      stream: Number(subject.stream),
      time_us: Math.round(1000 * (performance.timeOrigin + time)),
      // A free repeats no stack, which would triple the size of a saved snapshot.
      frames: action.startsWith("free") ? [] : subject.frames.map((frame) => ({ ...frame })),
      ...subject.label && { user_metadata: subject.label },
      ...action === "free_completed" && subject.heldByGraph && { held_by_graph: true },
      ...more,
    }));
  }
}
