// Argument checks shared by every layer, so that misuse reads the same everywhere.

/** A value as an error message shows it. */
export function show(value: unknown): string {
  if (typeof value === "string") return JSON.stringify(value.length > 60 ? `${value.slice(0, 60)}…` : value);
  if (typeof value === "bigint") return `${value}n`;
  if (typeof value === "function") return "BYTES_PER_ELEMENT" in value ? `the class ${value.name}` : "a function";
  if (typeof value !== "object" || value === null) return String(value);
  if (Array.isArray(value)) return `[${value.slice(0, 8).map((item) => Array.isArray(item) ? "[…]" : show(item))}]`;
  const kind = (value as Record<symbol, unknown>)[Symbol.toStringTag];
  return typeof kind === "string" ? `${/^[AEIO]/.test(kind) ? "an" : "a"} ${kind}` : "an object";
}

/** `Deno.PointerObject` has no class to test for. */
export function isPointer(value: unknown): value is Deno.PointerObject {
  return typeof value === "object" && value !== null && Object.getPrototypeOf(value) === null;
}

/** A buffer that went through `postMessage` arrives as `{}`, since all that it has is private. */
export function explainIfPosted(value: unknown): string {
  const empty = (value as object | null | undefined)?.constructor === Object &&
    Object.keys(value as object).length === 0;
  return !empty ? "" : ". A buffer that is posted to or from a Worker arrives as this empty object: allocate it with " +
    "allocateShared(), post the token from its share(), and give that to device.openShared()";
}

export function checkInteger(what: string, value: unknown, least = 0, most = Number.MAX_SAFE_INTEGER): number {
  // The error is built apart, which keeps this small enough for V8 to inline.
  if (typeof value === "number" && value >= least && value <= most && Math.floor(value) === value) return value;
  throw notInteger(what, value, least, most);
}

function notInteger(what: string, value: unknown, least: number, most: number): Error {
  if (typeof value !== "number") return new TypeError(`${what} must be a number, not ${show(value)}`);
  const top = most === Number.MAX_SAFE_INTEGER ? "2^53 - 1" : most;
  return new RangeError(`${what} must be a whole number from ${least} to ${top}, not ${value}`);
}

export function checkString(what: string, value: unknown): string {
  if (typeof value !== "string") throw new TypeError(`${what} must be a string, not ${show(value)}`);
  return value;
}

export function checkBoolean(what: string, value: unknown): boolean {
  if (typeof value !== "boolean") throw new TypeError(`${what} must be true or false, not ${show(value)}`);
  return value;
}

/** For a callback that is optional. */
export function checkFunction(what: string, value: unknown): void {
  if (value !== undefined && typeof value !== "function") {
    throw new TypeError(`${what} must be a function, not ${show(value)}`);
  }
}

export function checkSignal(signal: unknown): void {
  if (signal !== undefined && !(signal instanceof AbortSignal)) {
    throw new TypeError(`signal must be an AbortSignal, not ${show(signal)}`);
  }
}

export function checkChoice<T extends string>(what: string, value: unknown, choices: readonly T[]): T {
  if (choices.includes(value as T)) return value as T;
  const Kind = typeof value === "string" ? RangeError : TypeError;
  throw new Kind(`${what} must be one of ${choices.join(", ")}, not ${show(value)}`);
}

/** For a call that other libraries give more arguments, so that those are not silently ignored. */
export function checkNoMore(what: string, extra: readonly unknown[]): void {
  if (extra.length > 0) throw new TypeError(`${what}, but was also given ${show(extra[0])}`);
}

/** Refuses the result of a callback that turned out to be async. */
export function checkSynchronous(what: string, result: unknown): void {
  if (!(result instanceof Promise)) return;
  // The error below says it all; the promise's own would end the process as an unhandled rejection.
  result.catch(() => {});
  throw new TypeError(`${what} must be synchronous, but it returned a promise`);
}

/** Refuses anything but a plain object with known keys, so that no setting is silently ignored. */
export function checkOptions(what: string, options: unknown, keys: readonly string[]): void {
  if (typeof options !== "object" || options === null || Array.isArray(options) || Symbol.toStringTag in options) {
    throw new TypeError(
      `The options of ${what} must be an object such as { ${keys.join(", ")} }, not ${show(options)}`,
    );
  }
  for (const key in options) {
    if (!keys.includes(key)) throw new TypeError(`Unknown option "${key}" for ${what}; it takes ${keys.join(", ")}`);
  }
}
