import type { GpuStream } from "../../device/stream.ts";
import type { Block } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import type { ReserveChange } from "../growth/reserve.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import type { BufferRecord, BufferUsers, NewBuffer, Observer } from "./observer.ts";
import { captureStack } from "./stack.ts";

/** A pool's observers, and the buffers' records that they share. While it has any, the pool takes its careful paths. */
export class Observers {
  /** For live and pending blocks: all of them if there is an observer, and otherwise those with a label. */
  readonly records = new Map<Block, BufferRecord>();
  readonly #all: Observer[] = [];
  readonly #stacks: boolean;

  constructor(stacks: boolean) {
    this.#stacks = stacks;
  }

  add(observer: Observer): void {
    this.#all.push(observer);
  }

  get any(): boolean {
    return this.#all.length > 0;
  }

  #newRecord(address: number, bytes: number, stream?: GpuStream): BufferRecord {
    const frames = this.#stacks && stream !== undefined ? captureStack() : [];
    return { address, bytes, stream: stream?.handle ?? 0n, frames, label: "", freed: false };
  }

  recordOf(block: Block, bytes: number, stream: GpuStream): BufferRecord {
    let record = this.records.get(block);
    if (record === undefined) this.records.set(block, record = this.#newRecord(addressOf(block), bytes, stream));
    return record;
  }

  allocated(buffer: NewBuffer, bytes: number): void {
    for (const observer of this.#all) observer.allocated?.(this.recordOf(buffer.block, bytes, buffer.stream), buffer);
  }

  aboutToFree(block: Block, users: BufferUsers | null): void {
    for (const observer of this.#all) observer.aboutToFree?.(block, users);
  }

  /** Returns whether an observer withholds the block, and will shelve it later. */
  freed(block: Block): boolean {
    const record = this.records.get(block);
    if (record === undefined) return false;
    record.freed = true;
    for (const observer of this.#all) observer.freed?.(record, block);
    return this.#all.some((observer) => observer.withheld?.has(block));
  }

  /** A freed block is about to be shelved. */
  reusable(block: Block): void {
    const record = this.records.get(block);
    if (record === undefined) return;
    this.records.delete(block);
    for (const observer of this.#all) observer.reusable?.(record);
  }

  reserveChanged(change: ReserveChange, address: number, bytes: number): void {
    for (const observer of this.#all) observer.reserveChanged?.(change, this.#newRecord(address, bytes));
  }

  failed(error: OutOfMemoryError, stream: GpuStream): void {
    const request = this.#newRecord(0, error.requestedBytes, stream);
    for (const observer of this.#all) observer.failed?.(request, error);
  }

  withheld(): Block[] {
    return this.#all.flatMap((observer) => [...observer.withheld ?? []]);
  }

  letGo(thorough: boolean): void {
    for (const observer of this.#all) observer.letGo?.(thorough);
  }

  report(): void {
    for (const observer of this.#all) observer.report?.();
  }

  close(): void {
    const live = [...this.records.values()].filter(({ freed }) => !freed);
    // The guards are last, and the only ones that can fail, so they go first.
    for (const observer of this.#all.toReversed()) observer.close?.(live);
    this.records.clear();
  }
}
