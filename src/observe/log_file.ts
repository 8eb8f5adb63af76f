import type { BufferRecord } from "./record.ts";

/** Writes allocations and frees in RMM's CSV format. No line is buffered, since a killed program gets no last word. */
export class LogFile {
  readonly #path: string | URL;
  #file: Deno.FsFile | undefined;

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
    this.#write("Thread,Time,Action,Pointer,Size,Stream\n");
  }

  add(action: "allocate" | "free" | "allocate failure", { address, bytes, stream }: BufferRecord): void {
    const micros = Math.floor(1000 * (performance.timeOrigin + performance.now()));
    const time = `${new Date(micros / 1000).toISOString().slice(11, 19)}.${String(micros % 1e6).padStart(6, "0")}`;
    this.#write(`${Deno.pid},${time},${action},0x${address.toString(16)},${bytes},0x${stream.toString(16)}\n`);
  }

  close(): void {
    this.#file?.close();
    this.#file = undefined;
  }

  #write(line: string): void {
    let bytes = new TextEncoder().encode(line);
    try {
      while (this.#file !== undefined && bytes.length > 0) bytes = bytes.subarray(this.#file.writeSync(bytes));
    } catch (error) {
      // A full disk must not fail an allocation that has already been made.
      console.error(`gpupool: stopped writing the log ${this.#path}: ${(error as Error).message}`);
      this.close();
    }
  }
}
