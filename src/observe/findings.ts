import { formatSize } from "../util/size.ts";
import type { BufferRecord } from "./record.ts";
import { formatStack } from "./stack.ts";

/** Something that `debug` mode found. */
export interface DebugReport {
  /** What went wrong. */
  readonly kind: "overrun" | "write-after-free" | "leak";
  /** The details, with the stack that allocated the buffer. */
  readonly message: string;
}

function describe({ label, bytes }: BufferRecord): string {
  return `${label ? `buffer ${JSON.stringify(label)}` : "a buffer"} of ${bytes} bytes`;
}

/** Words what the `debug` mode finds, and keeps it until the pool is in order and can be interrupted. */
export class Findings {
  readonly #onReport: ((report: DebugReport) => void) | undefined;
  #corruptions: DebugReport[] = [];
  readonly #leaks: string[] = [];

  constructor(onReport?: (report: DebugReport) => void) {
    this.#onReport = onReport;
  }

  /** `offset` is from the buffer's start. */
  addOverrun(record: BufferRecord, offset: number): void {
    const where = offset < 0 ? "before its start" : "past its end";
    this.#add("overrun", `Overrun: ${describe(record)} was written ${where}, at offset ${offset}.`, record);
  }

  addWriteAfterFree(record: BufferRecord, offset: number): void {
    this.#add("write-after-free", `Write after free: ${describe(record)} was written at offset ${offset}.`, record);
  }

  #add(kind: DebugReport["kind"], text: string, { frames }: BufferRecord): void {
    this.#corruptions.push({ kind, message: `${text} It was allocated\n${formatStack(frames)}` });
  }

  addLeaks(records: readonly BufferRecord[], how: string): void {
    for (const [frames, group] of Map.groupBy(records, (record) => record.frames)) {
      const labels = [...new Set(group.flatMap(({ label }) => label ? JSON.stringify(label) : []))].slice(0, 5);
      const size = formatSize(group.reduce((sum, { bytes }) => sum + bytes, 0));
      const what = `${group.length} buffer${group.length === 1 ? "" : "s"} (${[size, ...labels].join(", ")})`;
      this.#leaks.push(`Leak: ${what} never freed, and ${how}. Allocated\n${formatStack(frames)}`);
    }
  }

  deliverLeaks(): void {
    for (const message of this.#leaks.splice(0)) {
      if (this.#onReport === undefined) console.warn(`gpupool: ${message}`);
      else this.#onReport({ kind: "leak", message });
    }
  }

  deliver(): void {
    this.deliverLeaks();
    const reports = this.#corruptions;
    if (reports.length === 0) return;
    this.#corruptions = [];
    if (this.#onReport === undefined) throw new Error(reports.map(({ message }) => message).join("\n"));
    for (const report of reports) this.#onReport(report);
  }
}
