import type { OutOfMemoryError } from "../allocator/out_of_memory.ts";
import type { ReserveChange } from "../vm/reserve.ts";
import type { History } from "./history.ts";
import type { LogFile } from "./log_file.ts";
import { type BufferRecord, newRecord } from "./record.ts";

/** The records of a pool's buffers, and the history and the log that they go into. */
export class Recorder {
  /** By the address of the block, from the allocation until the memory can be used again. */
  readonly records = new Map<number, BufferRecord>();
  /** The live sparse and spillable buffers, of which `records` has only the pages. */
  readonly piecewise = new Set<BufferRecord>();
  /** The live bytes under each label but "". */
  readonly labelledBytes = new Map<string, number>();
  history: History | undefined;
  log: LogFile | undefined;

  allocated(record: BufferRecord): void {
    this.records.set(record.address, record);
    this.#count(record, 1);
    this.history?.add("alloc", record);
    this.log?.add("allocate", record);
  }

  #count({ label, bytes, freed }: BufferRecord, sign: 1 | -1): void {
    if (label === "" || freed) return;
    const total = (this.labelledBytes.get(label) ?? 0) + sign * bytes;
    if (total > 0) this.labelledBytes.set(label, total);
    else this.labelledBytes.delete(label);
  }

  relabel(record: BufferRecord, label: string): void {
    this.#count(record, -1);
    record.label = label;
    this.#count(record, 1);
  }

  freed(record: BufferRecord): void {
    this.#count(record, -1);
    record.freed = true;
    this.history?.add("free_requested", record);
    this.log?.add("free", record);
  }

  /** The work that used a freed buffer has finished, or has been ordered before its next owner's. */
  reusable(record: BufferRecord): void {
    this.records.delete(record.address);
    this.history?.add("free_completed", record);
  }

  readonly reserveChanged = (change: ReserveChange, address: number, bytes: number): void => {
    this.history?.add(change, newRecord(address, bytes));
  };

  /** `budget` is the name of the one that refused the request, if one did. */
  failed(request: BufferRecord, error: OutOfMemoryError, budget?: string): void {
    const { deviceFreeBytes, limit, liveBytes, reservedBytes, pendingBytes, reason } = error;
    const details = budget !== undefined ? { device_free: limit - liveBytes, reason, budget } : {
      device_free: Math.min(deviceFreeBytes, limit - reservedBytes),
      reason,
      ...pendingBytes > 0 && { graph_bytes: pendingBytes },
    };
    this.history?.add("oom", request, details);
    this.log?.add("allocate failure", request);
  }

  /** One record for each buffer that has any. */
  buffers(): BufferRecord[] {
    return [...this.records.values().filter(({ piece }) => !piece), ...this.piecewise];
  }

  close(): void {
    this.log?.close();
    this.records.clear();
    this.piecewise.clear();
    this.labelledBytes.clear();
  }
}
