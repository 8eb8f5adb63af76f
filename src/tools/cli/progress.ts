import { printable } from "./output.ts";

const encoder = new TextEncoder();

/** One line on standard error that is rewritten in place. It shows only on a terminal. */
export class Progress implements Disposable {
  readonly #enabled = Deno.stderr.isTerminal();
  #shownAt = -Infinity;

  show(text: string): void {
    if (!this.#enabled || performance.now() - this.#shownAt < 100) return;
    this.#shownAt = performance.now();
    Deno.stderr.writeSync(encoder.encode(`\r${printable(text)}\x1b[K`));
  }

  [Symbol.dispose](): void {
    if (this.#shownAt > -Infinity) Deno.stderr.writeSync(encoder.encode("\r\x1b[K"));
  }
}
