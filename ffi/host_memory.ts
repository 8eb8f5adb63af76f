// How much memory the host has. Deno's own call for that would need another permission.
import { cString, fromCString } from "./c_string.ts";
import { libc, LINUX } from "./libc.ts";

/** A container's share, in the second version of control groups and in the first. */
const CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/** The start of a file, or "". */
function textOf(path: string): string {
  const { open, pread, close } = libc();
  const text = new Uint8Array(256);
  const file = open(cString(path), LINUX.O_CLOEXEC);
  if (file < 0) return "";
  pread(file, text, BigInt(text.length), 0n);
  close(file);
  return fromCString(text);
}

/** What Linux could give without swapping, which takes in the page cache. 0 on other systems. */
export function hostAvailableBytes(): number {
  if (Deno.build.os !== "linux") return 0;
  return 1024 * Number(/^MemAvailable:\s*(\d+)/m.exec(textOf("/proc/meminfo"))?.[1] ?? 0);
}

export function hostMemoryBytes(): number {
  if (Deno.build.os === "linux") {
    const limits = CONTAINER_LIMITS.map((path) => parseInt(textOf(path)) || Infinity);
    return Math.min(Number(libc().get_phys_pages()) * libc().getpagesize(), ...limits);
  }
  const kibibytes = new BigUint64Array(1);
  const kernel = Deno.dlopen("kernel32.dll", {
    GetPhysicallyInstalledSystemMemory: { parameters: ["buffer"], result: "i32" },
  });
  kernel.symbols.GetPhysicallyInstalledSystemMemory(kibibytes);
  kernel.close();
  return 1024 * Number(kibibytes[0]) || Infinity;
}
