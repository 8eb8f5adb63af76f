// What Linux's /proc tells of processes, threads and descriptors. Deno's own calls would need every permission there.
import { cString } from "./c_string.ts";
import { errno, libc, LINUX, LINUX_LAYOUTS } from "./libc.ts";

function missing(path: string): boolean {
  return libc().access(cString(path), LINUX.F_OK) < 0 && errno() === LINUX.ENOENT;
}

/** Under WSL, the GPU is reached through Windows. */
export function isWsl(): boolean {
  return !missing("/dev/dxg");
}

/** Where a link leads, or "". */
export function readLink(path: string): string {
  const target = new Uint8Array(256);
  const length = Number(libc().readlink(cString(path), target, BigInt(target.length)));
  return new TextDecoder().decode(target.subarray(0, Math.max(0, length)));
}

/** Also true of a process that its parent has yet to wait for. */
export function processHasEnded(pid: number): boolean {
  return missing(`/proc/${pid}/exe`);
}

/** The calling thread's number, or 0 without /proc. */
export function threadId(): number {
  return Number(readLink("/proc/thread-self").split("/").at(-1));
}

export function threadHasEnded(id: number): boolean {
  return missing(`/proc/self/task/${id}`);
}

/** This process's open descriptors. */
export function descriptors(): number[] {
  const { opendir, readdir, closedir } = libc();
  const folder = opendir(cString("/proc/self/fd"));
  const names: string[] = [];
  if (folder === null) return [];
  for (let entry = readdir(folder); entry !== null; entry = readdir(folder)) {
    names.push(Deno.UnsafePointerView.getCString(entry, LINUX_LAYOUTS.dirent.fields.d_name));
  }
  closedir(folder);
  return names.map(Number).filter(Number.isInteger);
}
