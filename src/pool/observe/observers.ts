import type { GpuStream } from "../../device/stream.ts";
import type { Block } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import type { ReserveChange, Span } from "../growth/reserve.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import type { BufferRecord, BufferUsers, NewBuffer, Observer } from "./observer.ts";
import { captureStack } from "./stack.ts";

/** A pool's observers, and the buffers' records that they share. While it has any, the pool takes its careful paths. */
export class Observers {
  /** For live and pending blocks: all of them if there is an observer, and otherwise those with a label. */
  readonly records = new Map<Block, BufferRecord>();
  readonly #all: Observer[] = [];
  readonly #stacks: boolean;
  #absent = false;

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
    const record = this.records.get(block);
    if (record !== undefined && users !== null) record.heldByGraph = [...users.graphs].some(({ closed }) => !closed);
    for (const observer of this.#all) observer.aboutToFree?.(block, users);
  }

  aboutToResize(block: Block): void {
    for (const observer of this.#all) observer.aboutToResize?.(block);
  }

  /** Recordings know only allocations and frees, so a change of size is one of each at the same address. */
  resized(buffer: NewBuffer, bytes: number): void {
    const { block, stream } = buffer;
    const old = this.records.get(block);
    if (old === undefined) return;
    this.freed(block);
    this.reusable(block);
    this.recordOf(block, bytes, stream).label = old.label;
    this.allocated(buffer, bytes);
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
    if (this.#absent) return;
    for (const observer of this.#all) observer.reserveChanged?.(change, this.#newRecord(address, bytes));
  }

  /** The pool's pages are about to go. Until they are back, changes to `reserve` are only on paper. */
  fallAsleep(reserve: readonly Span[]): void {
    for (const { address, bytes } of reserve) this.reserveChanged("segment_unmap", address, bytes);
    this.#setAbsent(true);
  }

  wakeUp(reserve: readonly Span[]): void {
    this.#setAbsent(false);
    for (const { address, bytes } of reserve) this.reserveChanged("segment_map", address, bytes);
  }

  #setAbsent(absent: boolean): void {
    this.#absent = absent;
    for (const observer of this.#all) observer.setAbsent?.(absent);
  }

  discarded(blocks: readonly Block[]): void {
    for (const observer of this.#all) observer.discarded?.(blocks);
  }

  failed(error: OutOfMemoryError, stream: GpuStream, budget?: string): void {
    const request = this.#newRecord(0, error.requestedBytes, stream);
    for (const observer of this.#all) observer.failed?.(request, error, budget);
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
