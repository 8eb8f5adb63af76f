// A profiler's memory event has no stack, but the operators and functions that enclose it on its thread make one.
import type { Sites } from "./sites.ts";
import { field, text } from "./fields.ts";

/** Traces of 2021 say "Operator". */
const CALL_CATEGORIES = new Set<unknown>(["cpu_op", "Operator", "user_annotation", "python_function"]);
const PYTHON_FUNCTION = /^(.+?)\((\d+)\): (.+)$/;
/** What would make one call a new site each time: a step's number, and the address of a built-in method's object. */
const INSTANCE = /(?<=^ProfilerStep)#\d+$| at 0x[\da-f]+(?=>$)/i;

interface Call {
  readonly start: number;
  readonly end: number;
  readonly event: unknown;
  frame?: number;
}

interface Thread {
  /** The calls that begin after the last event seen, the earliest last. */
  readonly waiting: Call[];
  /** The calls in progress, outermost first. */
  open: Call[];
}

function threadOf(event: unknown): string {
  return `${text(field(event, "pid"))} ${text(field(event, "tid"))}`;
}

export class ProfilerStacks {
  readonly #sites: Sites;
  readonly #threads = new Map<string, Thread>();

  constructor(events: readonly unknown[], sites: Sites) {
    this.#sites = sites;
    for (const event of events) {
      if (!CALL_CATEGORIES.has(field(event, "cat"))) continue;
      const start = field(event, "ts");
      const duration = field(event, "dur");
      if (typeof start !== "number" || typeof duration !== "number") continue;
      const key = threadOf(event);
      const thread = this.#threads.get(key) ?? { waiting: [], open: [] };
      this.#threads.set(key, thread);
      thread.waiting.push({ start, end: start + duration, event });
    }
    // Of calls that begin together, the longer encloses the shorter.
    for (const { waiting } of this.#threads.values()) {
      waiting.sort((a, b) => a.start - b.start || b.end - a.end).reverse();
    }
  }

  /** Events must come in order of time, since each thread's calls are swept only once. */
  siteOf(event: unknown, time: number): number {
    const thread = this.#threads.get(threadOf(event));
    if (thread === undefined) return 0;
    const { waiting, open } = thread;
    while (waiting.length > 0 && waiting.at(-1)!.start <= time) {
      const call = waiting.pop()!;
      // With a clock of whole microseconds, one call may end just as the next begins.
      while (open.length > 0 && open.at(-1)!.end <= call.start && open.at(-1)!.end < call.end) open.pop();
      open.push(call);
    }
    // An annotation outlasts the function that opened it, so calls do not always end from the inside out.
    thread.open = open.filter(({ end }) => end >= time);
    const stack = this.#sites.stack(thread.open.toReversed(), (call) => call.frame ??= this.#frameOf(call.event));
    return this.#sites.site("", stack);
  }

  #frameOf(event: unknown): number {
    const name = text(field(event, "name"));
    const python = field(event, "cat") === "python_function" ? PYTHON_FUNCTION.exec(name) : null;
    if (python === null) return this.#sites.frame(name.replace(INSTANCE, ""));
    const [, file, line, functionName] = python;
    return this.#sites.frame(functionName, file, Number.isSafeInteger(Number(line)) ? Number(line) : 0);
  }
}
