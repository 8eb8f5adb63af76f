// Runs a long, deeply recursive C function on another thread, on Linux. A plain nonblocking call would not do for a
// compiler: its stack is small, and a process that exits meanwhile destroys the library's globals under it.
//
// No JavaScript runs on that thread, so the steps are a chain of `makecontext` contexts, each linked to the next.
import { importSlot } from "./elf.ts";
import { LIBC } from "./environment.ts";
import { checked, libc, LINUX } from "./libc.ts";
import { IN_WORKER } from "./thread.ts";

/** Only the part that is touched takes memory. */
const STACK_BYTES = 2 ** 30;
/** A `ucontext_t` is smaller than this, on x86-64 and on Arm. */
export const CONTEXT_BYTES = 8192;
export const CONTEXT_FIELDS = { "uc_link": 8, "uc_stack.ss_sp": 16, "uc_stack.ss_size": 32 } as const;
/** For the steps that only lock and unlock. */
const SMALL_STACK_BYTES = 65536;
const LOCK_BYTES = 64n;

const SYMBOLS = {
  getcontext: { parameters: ["u64"], result: "i32" },
  // context, function, the number of its arguments, and those
  makecontext: { parameters: ["u64", "pointer", "i32", "u64", "u64", "u64"], result: "void" },
  swapcontext: { parameters: ["u64", "u64"], result: "i32", nonblocking: true },
  dladdr1: { parameters: ["pointer", "buffer", "buffer", "i32"], result: "i32" },
  mprotect: { parameters: ["u64", "u64", "i32"], result: "i32" },
  dlopen: { parameters: ["u64", "i32"], result: "pointer" },
  dlclose: { parameters: ["pointer"], result: "i32" },
  calloc: { parameters: ["u64", "u64"], result: "u64" },
  pthread_rwlockattr_setkind_np: { parameters: ["u64", "i32"], result: "i32" },
  pthread_rwlock_init: { parameters: ["u64", "u64"], result: "i32" },
  __cxa_atexit: { parameters: ["pointer", "u64", "u64"], result: "i32" },
  __cxa_thread_atexit_impl: { parameters: ["pointer", "u64", "pointer"], result: "i32" },
  // These are only addresses.
  sched_yield: { type: "pointer" },
  pthread_rwlock_rdlock: { type: "pointer" },
  pthread_rwlock_wrlock: { type: "pointer" },
  pthread_rwlock_unlock: { type: "pointer" },
} as const;

type Symbols = Deno.DynamicLibrary<typeof SYMBOLS>["symbols"];

interface Step {
  readonly run: Deno.PointerValue;
  readonly args: readonly bigint[];
}

/** The libraries that this Worker has run long calls in, by their `link_map`. */
const libraries = new Set<bigint>();
let opened: { c: Symbols; lock: bigint } | undefined;

/** Each call holds the lock as a reader, and an exit waits for it as the writer. */
function open(): { c: Symbols; lock: bigint } {
  const c = Deno.dlopen(LIBC.linux!, SYMBOLS).symbols;
  const [lock, attributes] = [0, 1].map(() => c.calloc(1n, LOCK_BYTES));
  // Otherwise a Worker whose calls overlap would keep the exit waiting for ever.
  c.pthread_rwlockattr_setkind_np(attributes, LINUX.PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
  c.pthread_rwlock_init(lock, attributes);
  // The exiting thread's own destructors run before those of any library, even one that is registered later.
  if (!IN_WORKER) c.__cxa_thread_atexit_impl(c.pthread_rwlock_wrlock, lock, c.pthread_rwlock_wrlock);
  return { c, lock };
}

/**
 * Keeps the library that some code is in from being unloaded or torn down under a call, since Deno unloads a thread's
 * libraries as that ends. Returns a handle to close after the call: NVRTC 11.8 can corrupt the heap if it is still loaded
 * at a program's natural end.
 */
function protect(c: Symbols, lock: bigint, code: Deno.PointerValue): Deno.PointerValue {
  // A `Dl_info`, which begins with the library's path.
  const info = new BigUint64Array(4);
  const linkMap = new BigUint64Array(1);
  c.dladdr1(code, info, linkMap, LINUX.RTLD_DL_LINKMAP);
  if (!IN_WORKER || libraries.has(linkMap[0])) return c.dlopen(info[0], LINUX.RTLD_LAZY);
  libraries.add(linkMap[0]);
  // A Worker is not the thread that exits, so it needs an exit handler, and one that runs before the library's own.
  dropLaterExitHandlers(c, linkMap[0]);
  c.__cxa_atexit(c.pthread_rwlock_wrlock, lock, 0n);
  // Without its handlers, the library could not clean up for being unloaded.
  return c.dlopen(info[0], LINUX.RTLD_LAZY | LINUX.RTLD_NODELETE);
}

/**
 * Exit handlers run latest first, and a compiler adds them as it goes, to destroy its globals. The exit frees those
 * anyway, so its calls of `__cxa_atexit` are pointed at a function that only reports success.
 */
function dropLaterExitHandlers(c: Symbols, library: bigint): void {
  const slot = importSlot(library, "__cxa_atexit");
  if (slot === undefined) return;
  const pageBytes = BigInt(libc().getpagesize());
  checked("mprotect", c.mprotect(slot - slot % pageBytes, pageBytes, LINUX.PROT_READ | LINUX.PROT_WRITE));
  new BigUint64Array(viewOf(slot, 8))[0] = Deno.UnsafePointer.value(c.sched_yield);
}

/** A step's context, and the stack that it runs on. */
interface Place {
  readonly context: bigint;
  readonly stack: bigint;
  readonly stackBytes: number;
}

function viewOf(address: bigint, bytes: number): ArrayBuffer {
  return Deno.UnsafePointerView.getArrayBuffer(Deno.UnsafePointer.create(address)!, bytes);
}

function prepare(c: Symbols, { context, stack, stackBytes }: Place, next: bigint, { run, args }: Step): void {
  const { uc_link, "uc_stack.ss_sp": start, "uc_stack.ss_size": size } = CONTEXT_FIELDS;
  const fields = new DataView(viewOf(context, CONTEXT_BYTES));
  c.getcontext(context);
  fields.setBigUint64(uc_link, next, true);
  fields.setBigUint64(start, stack, true);
  fields.setBigUint64(size, BigInt(stackBytes), true);
  c.makecontext(context, run, 3, args[0], args[1] ?? 0n, args[2] ?? 0n);
}

/**
 * Calls a function of up to three arguments, whose result is lost. Whatever they point to comes from `allocate`, since
 * a Worker's own memory may go while the call runs.
 */
export async function longCall(
  run: Deno.PointerValue,
  argsFor: (allocate: (bytes: number) => Uint8Array<ArrayBuffer>) => bigint[],
): Promise<void> {
  const { c, lock } = opened ??= open();
  const { PROT_READ, PROT_WRITE, MAP_PRIVATE, MAP_ANONYMOUS, MAP_NORESERVE } = LINUX;
  const flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  const base = libc().mmap(0n, BigInt(STACK_BYTES), PROT_READ | PROT_WRITE, flags, -1, 0n);
  checked("Reserving a stack with mmap", BigInt.asIntN(64, base));
  // Everything else is cut from the top, which the stack grows away from.
  let top = base + BigInt(STACK_BYTES);
  const take = (bytes: number) => top -= BigInt(64 * Math.ceil(bytes / 64));
  const library = protect(c, lock, run);
  try {
    const steps: Step[] = [
      { run: c.pthread_rwlock_rdlock, args: [lock] },
      { run, args: argsFor((bytes) => new Uint8Array(viewOf(take(bytes), bytes))) },
      { run: c.pthread_rwlock_unlock, args: [lock] },
    ];
    const [caller, ...contexts] = [undefined, ...steps].map(() => take(CONTEXT_BYTES));
    const stacks = steps.map(() => ({ stack: take(SMALL_STACK_BYTES), stackBytes: SMALL_STACK_BYTES }));
    stacks[1] = { stack: base, stackBytes: Number(top - base) };
    steps.forEach((step, i) => prepare(c, { context: contexts[i], ...stacks[i] }, contexts[i + 1] ?? caller, step));
    await c.swapcontext(caller, contexts[0]);
  } finally {
    c.dlclose(library);
    libc().munmap(base, BigInt(STACK_BYTES));
  }
}
