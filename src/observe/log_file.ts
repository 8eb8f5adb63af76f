import { IN_WORKER } from "../../ffi/thread.ts";
import type { BufferRecord } from "./record.ts";

/** A Worker gets no event before it is terminated, so there no line waits. */
const FLUSH_AT = IN_WORKER ? 0 : 64 * 1024;
/** A signal ends the program with no event at all, so lines wait no longer than this while the event loop turns. */
const FLUSH_AFTER_MS = 100;
/** An uncaught error ends the program without an unload event. */
const ENDINGS = ["unload", "error", "unhandledrejection"];

/** Writes allocations and frees in RMM's CSV format. */
export class LogFile {
  readonly #path: string | URL;
  #file: Deno.FsFile | undefined;
  #text = "Thread,Time,Action,Pointer,Size,Stream\n";
  #timer: ReturnType<typeof setTimeout> | undefined;
  readonly #onExit = () => this.flush();

  constructor(path: string | URL) {
    this.#path = path;
    const file = this.#file = Deno.openSync(path, { write: true, create: true });
    if (!file.tryLockSync(true)) {
      file.close();
      throw new TypeError(`Cannot log to ${path}: another pool is writing to it. Give each pool a log of its own.`);
    }
    try {
      file.truncateSync();
    } catch {
      // It is a pipe or a device, which can take several pools' lines.
      file.unlockSync();
    }
    for (const event of ENDINGS) addEventListener(event, this.#onExit);
  }

  add(action: "allocate" | "free" | "allocate failure", { address, bytes, stream }: BufferRecord): void {
    const micros = Math.floor(1000 * (performance.timeOrigin + performance.now()));
    const time = `${new Date(micros / 1000).toISOString().slice(11, 19)}.${String(micros % 1e6).padStart(6, "0")}`;
    this.#text += `${Deno.pid},${time},${action},0x${address.toString(16)},${bytes},0x${stream.toString(16)}\n`;
    if (this.#text.length > FLUSH_AT || action === "allocate failure") this.flush();
    else if (this.#timer === undefined) Deno.unrefTimer(this.#timer = setTimeout(() => this.flush(), FLUSH_AFTER_MS));
  }

  flush(): void {
    let bytes = new TextEncoder().encode(this.#text);
    this.#text = "";
    clearTimeout(this.#timer);
    this.#timer = undefined;
    try {
      while (this.#file !== undefined && bytes.length > 0) bytes = bytes.subarray(this.#file.writeSync(bytes));
    } catch (error) {
      // A full disk must not fail an allocation that has already been made.
      console.error(`gpupool: stopped writing the log ${this.#path}: ${(error as Error).message}`);
      this.close();
    }
  }

  close(): void {
    if (this.#text !== "") this.flush();
    this.#file?.close();
    this.#file = undefined;
    for (const event of ENDINGS) removeEventListener(event, this.#onExit);
  }
}
