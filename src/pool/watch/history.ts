import type { SnapshotEvent } from "../../insight/snapshot.ts";
import type { Tenant } from "./tenant.ts";

export const MOST_EVENTS = 10_000_000;

interface Entry {
  readonly action: SnapshotEvent["action"];
  readonly subject: Tenant;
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

  add(action: Entry["action"], subject: Tenant, more?: Partial<SnapshotEvent>): void {
    this.#entries[this.#count++ % this.#capacity] = { action, subject, time: performance.now(), more };
  }

  /** Oldest first. Labels are read only now, since a buffer gets its label after it is allocated. */
  events(): SnapshotEvent[] {
    const oldest = this.#count % this.#capacity;
    return [...this.#entries.slice(oldest), ...this.#entries.slice(0, oldest)].map((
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
      ...more,
    }));
  }
}
