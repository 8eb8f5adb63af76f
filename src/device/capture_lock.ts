// Asking CUDA about a whole context breaks every capture in it. So on Linux, a capture holds a lock that all of the
// process's threads can find, and such a question waits for it.
import { cString } from "../../ffi/c_string.ts";
import { errno, libc, LINUX } from "../../ffi/libc.ts";
import { nap } from "../util/turn.ts";
import type { DescriptorObserver } from "./sharing/socket_exchange.ts";

/** Each process has its own, and may open it. */
const LOCKED_PATH = "/proc/self";
const PATIENCE_MS = 10_000;
const NAP_MS = 1;

export class CaptureLock {
  readonly #observer: DescriptorObserver | undefined;
  /** Lets go of the locks of Workers that have ended. */
  readonly #reclaim: () => void;
  /** The descriptor for each of this thread's captures, by its stream. */
  readonly #captures = new Map<bigint, number>();

  constructor(observer: DescriptorObserver | undefined, reclaim: () => void) {
    this.#observer = observer;
    this.#reclaim = reclaim;
  }

  /** A descriptor that holds the lock, which is -1 on a system that has none. Undefined if time has run out. */
  #acquire(mode: number, milliseconds: number): number | undefined {
    const descriptor = Deno.build.os === "linux" ? libc().open(cString(LOCKED_PATH), LINUX.O_CLOEXEC) : -1;
    if (descriptor < 0) return -1;
    this.#observer?.opened(descriptor);
    const deadline = performance.now() + milliseconds;
    while (libc().flock(descriptor, mode | LINUX.LOCK_NB) < 0 && errno() === LINUX.EAGAIN) {
      if (performance.now() >= deadline) return void this.#release(descriptor);
      nap(NAP_MS);
      this.#reclaim();
    }
    return descriptor;
  }

  #release(descriptor = -1): void {
    if (descriptor < 0) return;
    this.#observer?.closing(descriptor);
    libc().close(descriptor);
  }

  beginCapture(stream: bigint): void {
    if (!this.#captures.has(stream)) this.#captures.set(stream, this.#acquire(LINUX.LOCK_SH, PATIENCE_MS) ?? -1);
  }

  endCapture(stream: bigint): void {
    this.#release(this.#captures.get(stream));
    this.#captures.delete(stream);
  }

  /** Runs an action while no capture is under way, and returns whether it could. With `wait`, it is patient. */
  betweenCaptures(wait: boolean, action: () => void): boolean {
    const descriptor = this.#acquire(LINUX.LOCK_EX, wait && this.#captures.size === 0 ? PATIENCE_MS : 0);
    if (descriptor === undefined) return false;
    try {
      action();
      return true;
    } finally {
      this.#release(descriptor);
    }
  }
}
