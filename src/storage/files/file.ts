// Opening, reading and replacing files. All of it goes through Deno's own calls, and so through its permissions.
import { show } from "../../util/check.ts";

/** A file as it was when its size was checked. */
export interface SourceFile {
  readonly path: string | URL;
  readonly info: Deno.FileInfo;
}

export function checkPath(path: unknown): string | URL {
  if (path instanceof URL && path.protocol !== "file:") {
    throw new TypeError(`The URL ${path} is not a file's. To download into a buffer, pipe into its writable().`);
  }
  if (path instanceof URL || (typeof path === "string" && path !== "")) return path;
  throw new TypeError(`A path must be a string or a URL, not ${show(path)}`);
}

/** In full, and with any control characters escaped. */
export function quote(path: string | URL): string {
  return JSON.stringify(String(path));
}

/** It looks before opening, since opening a pipe would wait for its other end. */
export async function findFile(path: string | URL): Promise<SourceFile> {
  const info = await Deno.stat(path);
  if (info.isFile) return { path, info };
  throw new TypeError(`${quote(path)} is ${info.isDirectory ? "a folder" : "a pipe or a device"}, not a file`);
}

/** A handle on a `SourceFile`. It has a position of its own, so each one can read on another thread. */
export class Reader implements Disposable {
  readonly source: SourceFile;
  readonly #file: Deno.FsFile;

  private constructor(source: SourceFile, file: Deno.FsFile) {
    this.source = source;
    this.#file = file;
  }

  static async open(source: SourceFile): Promise<Reader> {
    const reader = new Reader(source, await Deno.open(source.path));
    try {
      reader.checkUnchanged();
    } catch (error) {
      reader[Symbol.dispose]();
      throw error;
    }
    return reader;
  }

  checkUnchanged(): void {
    const { ino, size, mtime } = this.#file.statSync();
    const { info } = this.source;
    if (ino !== info.ino || size !== info.size || Number(mtime) !== Number(info.mtime)) throw this.#changed();
  }

  #changed(): Error {
    return new Deno.errors.InvalidData(`${quote(this.source.path)} was changed while it was being read`);
  }

  /** Fills `into`, and returns it. */
  async read(position: number, into: Uint8Array): Promise<Uint8Array> {
    this.#file.seekSync(position, Deno.SeekMode.Start);
    for (let done = 0; done < into.length;) {
      const count = await this.#file.read(into.subarray(done));
      if (count === null) throw this.#changed();
      done += count;
    }
    return into;
  }

  [Symbol.dispose](): void {
    this.#file.close();
  }
}

export async function writeAll(file: Deno.FsFile, bytes: Uint8Array): Promise<void> {
  for (let done = 0; done < bytes.length;) done += await file.write(bytes.subarray(done));
}

/** The mode of the file that is there, if one is. Opening it refuses a read-only file. */
async function modeOf(path: string): Promise<number | undefined> {
  try {
    const { info } = await findFile(path);
    (await Deno.open(path, { write: true })).close();
    return info.mode === null ? undefined : info.mode & 0o777;
  } catch (error) {
    if (!(error instanceof Deno.errors.NotFound)) throw error;
  }
}

/** Writes a new file beside the old one, and renames it once `write` has finished. A link is replaced itself. */
export async function replaceFile(target: string | URL, write: (file: Deno.FsFile) => Promise<void>): Promise<void> {
  const { fileURLToPath } = process.getBuiltinModule("node:url");
  // The program may change its folder meanwhile.
  const path = process.getBuiltinModule("node:path").resolve(
    typeof target === "string" ? target : fileURLToPath(target),
  );
  const mode = await modeOf(path);
  const draft = path.replace(/[^\\/]*$/, `.${crypto.randomUUID()}.part`);
  // Renaming it takes read permission too, and a refusal is better now than after the writing.
  const file = await Deno.open(draft, { read: true, write: true, createNew: true, mode }).catch((error) => {
    error.message = `Cannot write ${quote(path)}, which takes a new file in its folder: ${error.message}`;
    throw error;
  });
  try {
    {
      using _ = file;
      await write(file);
    }
    if (mode !== undefined) await Deno.chmod(draft, mode);
    await Deno.rename(draft, path);
  } catch (error) {
    await Deno.remove(draft).catch(() => {});
    throw error;
  }
}
