// The buffers that other libraries have been given. A deleter only leaves a mark, so this looks for those.
import type { ExportedTensor } from "../../../ffi/dlpack.ts";
import { Access } from "../../device/arguments.ts";
import type { Context } from "../../device/context.ts";
import type { GpuStream } from "../../device/stream.ts";
import { type Borrower, GraphUses } from "../../storage/graph_uses.ts";
import type { Storage } from "../../storage/storage.ts";
import type { View } from "../../storage/view.ts";
import { cleanUpEach } from "../../util/each.ts";
import { PATIENCE, visitInTurn } from "../../util/rotation.ts";

const POLL_MS = 10;

interface Export extends Borrower {
  readonly tensor: ExportedTensor;
  /** An owning view, and the buffer's own storage. Those differ for the hold of a spillable one. */
  readonly view: View;
  readonly storage: Storage;
  readonly giveBack: () => void;
}

/** Makes both the buffer's stream and the consumer's wait for the earlier uses, since either may get raw work. */
export function handOver({ storage, start, bytes }: View, consumer: GpuStream): void {
  for (const stream of new Set([storage.stream, consumer])) {
    if (stream.closed) continue;
    stream.beginWork();
    storage.use(stream, storage.writable ? Access.update : Access.read, start, start + bytes);
  }
  storage.expose();
}

function setBorrowers(storage: Storage, borrowers: Borrower[]): void {
  storage.borrowers = borrowers.length > 0 ? borrowers : undefined;
  GraphUses.borrowings++;
}

export class Exports {
  readonly #context: Context;
  readonly #all = new Set<Export>();
  #timer: ReturnType<typeof setInterval> | undefined;

  private constructor(context: Context) {
    this.#context = context;
  }

  static of(context: Context): Exports {
    return (context.exports ??= new Exports(context)) as Exports;
  }

  add(given: Omit<Export, "giveBack">): void {
    const { storage } = given;
    const entry = { ...given, giveBack: storage.owner.borrow() };
    this.#all.add(entry);
    storage.keepers++;
    setBorrowers(storage, [...storage.borrowers ?? [], entry]);
    if (this.#timer !== undefined) return;
    this.#timer = setInterval(() => this.#poll(), POLL_MS);
    Deno.unrefTimer(this.#timer);
  }

  #poll(): void {
    try {
      this.collect();
    } catch (error) {
      reportError(error);
    }
  }

  /** Takes back the buffers whose deleters have been called. With `patience`, it stops after so many that are in use. */
  collect(patience = Infinity): boolean {
    if (this.#context.capture !== undefined) return false;
    const deleted: Export[] = [];
    visitInTurn(this.#all, patience, (each) => each.tensor.deleted && deleted.push(each) > 0);
    if (this.#all.size === 0) {
      clearInterval(this.#timer);
      this.#timer = undefined;
    }
    cleanUpEach(deleted, (each) => this.#takeBack(each));
    return deleted.length > 0;
  }

  /** For a loop that never lets the timer run. */
  collectSome(): void {
    this.collect(PATIENCE);
  }

  #takeBack(entry: Export): void {
    const { tensor, view, view: { start, bytes }, storage, stream, giveBack } = entry;
    setBorrowers(storage, storage.borrowers!.filter((other) => other !== entry));
    tensor.free();
    try {
      // The consumer's work may still be queued.
      storage.uses.add(view.storage.useOf(true, start, start + bytes), [stream.timeline.now()]);
      view.free();
      storage.dropKeeper();
    } finally {
      giveBack();
    }
  }
}
