// The buffers that other libraries have been given. A deleter only leaves a mark, so this looks for those.
import type { ExportedTensor } from "../../../ffi/dlpack.ts";
import { Access } from "../../device/arguments.ts";
import type { Context } from "../../device/context.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Storage } from "../../storage/storage.ts";
import { View } from "../../storage/view.ts";
import { cleanUpEach } from "../../util/each.ts";
import { PATIENCE, visitInTurn } from "../../util/rotation.ts";

const POLL_MS = 10;

interface Export {
  readonly tensor: ExportedTensor;
  /** An owning view, and the buffer's own storage. Those differ for the hold of a spillable one. */
  readonly view: View;
  readonly storage: Storage;
  readonly stream: GpuStream;
  readonly giveBack: () => void;
}

/** Makes both the buffer's stream and the consumer's wait for the earlier uses, since either may get raw work. */
export function handOver({ storage, start, bytes }: View, consumer: GpuStream): void {
  for (const stream of new Set([storage.stream, consumer])) {
    if (stream.closed) continue;
    stream.beginWork();
    storage.use(stream, Access.update, start, start + bytes);
  }
  storage.expose();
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
    const { storage, stream } = given;
    this.#all.add({ ...given, giveBack: storage.owner.borrow() });
    storage.borrowers = [...storage.borrowers ?? [], stream];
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

  #takeBack({ tensor, view, storage, stream, giveBack }: Export): void {
    const { start, bytes } = view;
    const others = storage.borrowers!.toSpliced(storage.borrowers!.indexOf(stream), 1);
    storage.borrowers = others.length > 0 ? others : undefined;
    tensor.free();
    try {
      // The consumer's work may still be queued.
      storage.uses.add(view.storage.useOf(true, start, start + bytes), [stream.timeline.now()]);
      view.free();
      if (storage.takenBecause !== undefined) new View(storage).take(storage.takenBecause);
    } finally {
      giveBack();
    }
  }
}
