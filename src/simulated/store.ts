const CHUNK = 64 * 1024;
/** What untouched memory reads as. Not zero, so that a missing initialisation shows. */
const GARBAGE = 0xcd;

/** Bytes of any extent that cost host memory only where they differ from their neighbours. */
export class Store {
  /** A number stands for a chunk full of that byte. */
  readonly #chunks = new Map<number, Uint8Array | number>();
  /** Ranges that JavaScript holds a view of, by offset. While it does, the view has the true bytes. */
  readonly #views = new Map<number, Uint8Array>();
  /** Viewed bytes that queued copies will read, as they were when those were queued. */
  readonly #watched = new Set<{ offset: number; bytes: Uint8Array }>();

  #eachChunk(
    offset: number,
    length: number,
    visit: (index: number, at: number, done: number, n: number) => void,
  ): void {
    for (let done = 0; done < length;) {
      const at = (offset + done) % CHUNK;
      const n = Math.min(CHUNK - at, length - done);
      visit(Math.floor((offset + done) / CHUNK), at, done, n);
      done += n;
    }
  }

  #eachView(offset: number, length: number, visit: (part: Uint8Array, done: number) => void): void {
    for (const [start, view] of this.#views) {
      const from = Math.max(start, offset);
      const to = Math.min(start + view.length, offset + length);
      if (from < to) visit(view.subarray(from - start, to - start), from - offset);
    }
  }

  #bytesOf(index: number): Uint8Array {
    const chunk = this.#chunks.get(index) ?? GARBAGE;
    if (typeof chunk !== "number") return chunk;
    const bytes = new Uint8Array(CHUNK).fill(chunk);
    this.#chunks.set(index, bytes);
    return bytes;
  }

  read(offset: number, into: Uint8Array): void {
    this.#eachChunk(offset, into.length, (index, at, done, n) => {
      const chunk = this.#chunks.get(index) ?? GARBAGE;
      if (typeof chunk === "number") into.fill(chunk, done, done + n);
      else into.set(chunk.subarray(at, at + n), done);
    });
    this.#eachView(offset, into.length, (part, done) => into.set(part, done));
  }

  write(offset: number, data: Uint8Array): void {
    this.#unwatch(offset, data.length);
    this.#eachChunk(offset, data.length, (index, at, done, n) => {
      this.#bytesOf(index).set(data.subarray(done, done + n), at);
    });
    this.#eachView(offset, data.length, (part, done) => part.set(data.subarray(done, done + part.length)));
  }

  fill(offset: number, length: number, byte: number): void {
    this.#unwatch(offset, length);
    this.#eachChunk(offset, length, (index, at, _, n) => {
      if (n === CHUNK) this.#chunks.set(index, byte);
      else if ((this.#chunks.get(index) ?? GARBAGE) !== byte) this.#bytesOf(index).fill(byte, at, at + n);
    });
    this.#eachView(offset, length, (part) => part.fill(byte));
  }

  copyTo(target: Store, to: number, from: number, length: number): void {
    this.#eachChunk(from, length, (index, _, done, n) => {
      const chunk = this.#chunks.get(index) ?? GARBAGE;
      if (typeof chunk === "number" && this.#views.size === 0) return target.fill(to + done, n, chunk);
      const bytes = new Uint8Array(n);
      this.read(from + done, bytes);
      target.write(to + done, bytes);
    });
  }

  /** If JavaScript has a view of some bytes, returns a test, for one use, of whether it has changed them since. */
  watch(offset: number, length: number): (() => boolean) | undefined {
    let viewed = false;
    this.#eachView(offset, length, () => viewed = true);
    if (!viewed) return undefined;
    const watch = { offset, bytes: new Uint8Array(length) };
    this.read(offset, watch.bytes);
    this.#watched.add(watch);
    return () => {
      const now = new Uint8Array(length);
      this.read(offset, now);
      return this.#watched.delete(watch) &&
        process.getBuiltinModule("node:buffer").Buffer.compare(now, watch.bytes) !== 0;
    };
  }

  /** The GPU's own writes are in stream order. */
  #unwatch(start: number, length: number): void {
    for (const watch of this.#watched) {
      if (watch.offset < start + length && start < watch.offset + watch.bytes.length) this.#watched.delete(watch);
    }
  }

  view(offset: number, length: number): ArrayBuffer {
    const view = new Uint8Array(length);
    this.read(offset, view);
    this.#views.set(offset, view);
    return view.buffer;
  }

  dropView(offset: number, buffer: ArrayBuffer): void {
    this.#views.delete(offset);
    const data = new Uint8Array(buffer.transfer());
    // No one else has these bytes now, so whole chunks of them need no copy.
    this.#eachChunk(offset, data.length, (index, at, done, n) => {
      const part = data.subarray(done, done + n);
      if (n === CHUNK) this.#chunks.set(index, part);
      else this.#bytesOf(index).set(part, at);
    });
  }
}
