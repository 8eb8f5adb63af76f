// Loads a library that is never unloaded or torn down, on Linux, so that a thread may be in it when the process exits.
//
// C++ destroys its globals with exit handlers, which it adds from its first constructor on. The exit frees those globals
// anyway, so the library's calls of `__cxa_atexit` are pointed at a function that only reports success.
import { cString } from "./c_string.ts";
import { importSlot, loadedLibrary } from "./elf.ts";
import { LIBC } from "./environment.ts";
import { checked, libc, LINUX } from "./libc.ts";
import { viewOf } from "./pointer.ts";
import { stubLibrary } from "./stub_library.ts";

const SYMBOLS = {
  dlopen: { parameters: ["buffer", "i32"], result: "u64" },
  dlclose: { parameters: ["u64"], result: "i32" },
  dlsym: { parameters: ["u64", "buffer"], result: "pointer" },
  dladdr1: { parameters: ["pointer", "buffer", "buffer", "i32"], result: "i32" },
  mprotect: { parameters: ["u64", "u64", "i32"], result: "i32" },
  sched_yield: { type: "pointer" },
} as const;

type Symbols = Deno.DynamicLibrary<typeof SYMBOLS>["symbols"];

let opened: Symbols | undefined;

/** For the library that some code is in. */
function dropExitHandlers(c: Symbols, code: Deno.PointerObject): void {
  const info = new BigUint64Array(4);
  const linkMap = new BigUint64Array(1);
  c.dladdr1(code, info, linkMap, LINUX.RTLD_DL_LINKMAP);
  const slot = importSlot(linkMap[0], "__cxa_atexit");
  if (slot === undefined) return;
  const pageBytes = BigInt(libc().getpagesize());
  checked("mprotect", c.mprotect(slot - slot % pageBytes, pageBytes, LINUX.PROT_READ | LINUX.PROT_WRITE));
  new BigUint64Array(viewOf(slot, 8))[0] = Deno.UnsafePointer.value(c.sched_yield);
}

/**
 * A library that lacks `symbol` is not the one meant, and keeps its handlers. One that cannot be
 * loaded is left for `Deno.dlopen` to say why.
 */
export function loadResident(path: string, symbol: string): void {
  const c = opened ??= Deno.dlopen(LIBC.linux!, SYMBOLS).symbols;
  const file = checked("memfd_create", libc().memfd_create(cString("gpupool-stub"), LINUX.MFD_CLOEXEC));
  const stubPath = `/proc/self/fd/${file}`;
  const beforeConstructors = new Deno.UnsafeCallback({ parameters: [], result: "void" }, () => {
    const program = c.dlopen(null, LINUX.RTLD_LAZY);
    const code = c.dlsym(loadedLibrary(program, stubPath), cString(symbol));
    if (code !== null) dropExitHandlers(c, code);
  });
  try {
    const image = stubLibrary(path, Deno.UnsafePointer.value(beforeConstructors.pointer));
    checked("pwrite", libc().pwrite(file, image, BigInt(image.length), 0n));
    const stub = c.dlopen(cString(stubPath), LINUX.RTLD_LAZY);
    c.dlopen(cString(path), LINUX.RTLD_LAZY | LINUX.RTLD_NODELETE);
    // The loader would take a later stub with the same descriptor for this one.
    if (stub !== 0n) c.dlclose(stub);
  } finally {
    beforeConstructors.close();
    libc().close(file);
  }
}
