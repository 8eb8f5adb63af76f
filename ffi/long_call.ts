// Runs a long, deeply recursive C function on another thread, on Linux. A plain nonblocking call would not do for a
// compiler, since its stack is small.
//
// No JavaScript runs on that thread, so the steps are a chain of `makecontext` contexts, each linked to the next.
import { LIBC } from "./environment.ts";
import { checked, libc, LINUX } from "./libc.ts";
import { viewOf } from "./pointer.ts";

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
  calloc: { parameters: ["u64", "u64"], result: "u64" },
  pthread_rwlockattr_setkind_np: { parameters: ["u64", "i32"], result: "i32" },
  pthread_rwlock_init: { parameters: ["u64", "u64"], result: "i32" },
  __cxa_atexit: { parameters: ["pointer", "u64", "u64"], result: "i32" },
  // These are only addresses.
  pthread_rwlock_rdlock: { type: "pointer" },
  pthread_rwlock_wrlock: { type: "pointer" },
  pthread_rwlock_unlock: { type: "pointer" },
} as const;

type Symbols = Deno.DynamicLibrary<typeof SYMBOLS>["symbols"];

interface Step {
  readonly run: Deno.PointerValue;
  readonly args: readonly bigint[];
}

let opened: { c: Symbols; lock: bigint } | undefined;

/**
 * Each call holds the lock as a reader, and an exit waits for it as the writer. That is for a library which other code
 * loaded first: it has exit handlers from then, and those run after this one.
 */
function open(): { c: Symbols; lock: bigint } {
  const c = Deno.dlopen(LIBC.linux!, SYMBOLS).symbols;
  const [lock, attributes] = [0, 1].map(() => c.calloc(1n, LOCK_BYTES));
  // Otherwise a Worker whose calls overlap would keep the exit waiting for ever.
  c.pthread_rwlockattr_setkind_np(attributes, LINUX.PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
  c.pthread_rwlock_init(lock, attributes);
  c.__cxa_atexit(c.pthread_rwlock_wrlock, lock, 0n);
  return { c, lock };
}

/** A step's context, and the stack that it runs on. */
interface Place {
  readonly context: bigint;
  readonly stack: bigint;
  readonly stackBytes: number;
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
 * Calls a function of a library from `loadResident`, with up to three arguments. Its result is lost. Whatever they point
 * to comes from `allocate`, since a Worker's own memory may go while the call runs.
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
    libc().munmap(base, BigInt(STACK_BYTES));
  }
}
