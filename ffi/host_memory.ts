// How much memory the host has. Deno's own call for that would need another permission.
import { cString } from "./c_string.ts";
import { libc, LINUX } from "./libc.ts";

/** A container's share, in the second version of control groups and in the first. */
const CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

function numberIn(path: string): number {
  const { open, pread, close } = libc();
  const text = new Uint8Array(32);
  const file = open(cString(path), LINUX.O_CLOEXEC);
  if (file < 0) return Infinity;
  pread(file, text, BigInt(text.length), 0n);
  close(file);
  return parseInt(new TextDecoder().decode(text)) || Infinity;
}

export function hostMemoryBytes(): number {
  if (Deno.build.os === "linux") {
    return Math.min(Number(libc().get_phys_pages()) * libc().getpagesize(), ...CONTAINER_LIMITS.map(numberIn));
  }
  const kibibytes = new BigUint64Array(1);
  const kernel = Deno.dlopen("kernel32.dll", {
    GetPhysicallyInstalledSystemMemory: { parameters: ["buffer"], result: "i32" },
  });
  kernel.symbols.GetPhysicallyInstalledSystemMemory(kibibytes);
  kernel.close();
  return 1024 * Number(kibibytes[0]) || Infinity;
}
