import { resolve } from "node:path";
import { pathToFileURL } from "node:url";
import { grantedVariable } from "../../../ffi/environment.ts";
import { formatSize } from "../../util/size.ts";
import { readRecording } from "../trace/read.ts";
import { MAX_FILE_BYTES } from "../trace/source.ts";
import { type Recording, RecordingError } from "../analysis/recording.ts";
import { Failure } from "./flags.ts";

export const FILE_HELP = `FILE is one of these, plain or gzipped:
  - a gpupool snapshot, or a PyTorch snapshot (.pickle or JSON)
  - a trace from PyTorch's profiler, recorded with profile_memory=True
  - a CSV log in RMM's format, with or without its header, and even among a program's other output`;

const CLONE = new URL("../../../", import.meta.url);

/**
 * A clone's tasks run in its root, but a path means what it does where the user typed it. Anywhere else, `INIT_CWD` is
 * left over from some other task or npm script.
 */
export function userPath(path: string): string {
  const typedIn = pathToFileURL("./").href === CLONE.href ? grantedVariable("INIT_CWD") : undefined;
  return typedIn === undefined ? path : resolve(typedIn, path);
}

export async function openRecording(path: string, gpu?: number): Promise<Recording> {
  try {
    const file = userPath(path);
    const { size, isDirectory, isFile } = Deno.statSync(file);
    if (isDirectory) throw new RecordingError("It is a folder");
    if (size > MAX_FILE_BYTES) throw new RecordingError(`It is larger than ${formatSize(MAX_FILE_BYTES)}`);
    // A pipe can be read only once.
    return await readRecording(isFile ? file : Deno.readFileSync(file), { gpu });
  } catch (error) {
    if (error instanceof Deno.errors.NotFound) throw new Failure(`Cannot read ${path}: there is no such file`);
    if (!(error instanceof RecordingError) && !(error instanceof Error && "code" in error)) throw error;
    throw new Failure(`Cannot read ${/\.$/.test(path) ? `"${path}"` : path}. ${error.message}`);
  }
}
