import type { SnapshotEvent } from "../../observe/snapshot_format.ts";
import type { ReserveChange } from "../growth/reserve.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import type { BufferRecord, Observer } from "./observer.ts";

interface Entry {
  readonly action: SnapshotEvent["action"];
  readonly subject: BufferRecord;
  readonly time: number;
  readonly more: Partial<SnapshotEvent> | undefined;
}

/** The latest events, in a ring. */
export class History implements Observer {
  readonly #capacity: number;
  readonly #entries: Entry[] = [];
  #count = 0;

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  allocated(record: BufferRecord): void {
    this.#add("alloc", record);
  }

  freed(record: BufferRecord): void {
    this.#add("free_requested", record);
  }

  reusable(record: BufferRecord): void {
    this.#add("free_completed", record);
  }

  reserveChanged(change: ReserveChange, memory: BufferRecord): void {
    this.#add(change, memory);
  }

  failed(request: BufferRecord, error: OutOfMemoryError, budget: string | undefined): void {
    const { deviceFreeBytes, limit, liveBytes, reservedBytes, pendingBytes, reason } = error;
    if (budget !== undefined) return this.#add("oom", request, { device_free: limit - liveBytes, reason, budget });
    const graphs = pendingBytes > 0 && { graph_bytes: pendingBytes };
    this.#add("oom", request, { device_free: Math.min(deviceFreeBytes, limit - reservedBytes), reason, ...graphs });
  }

  #add(action: Entry["action"], subject: BufferRecord, more?: Partial<SnapshotEvent>): void {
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
