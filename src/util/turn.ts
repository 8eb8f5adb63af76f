/** Deno before 2.4 has it only in Node's module, and loading that is slow. */
export function onNextTurn(callback: () => void): void {
  (globalThis.setImmediate ?? process.getBuiltinModule("node:timers").setImmediate)(callback);
}

/** Lets the event loop turn once. */
export function nextTurn(): Promise<void> {
  return new Promise((resolve) => onNextTurn(resolve));
}
