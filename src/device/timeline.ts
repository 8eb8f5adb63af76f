import { isSticky } from "../../ffi/errors.ts";
import type { Context, Work } from "./context.ts";
import type { Handle } from "./driver.ts";
import { Watch } from "./watch.ts";

/** A point in a stream's work. */
export interface Fence {
  readonly timeline: Timeline;
  readonly ticket: number;
}

/** Past this many outstanding events, each new mark looks whether old ones can be recycled. */
const BACKLOG = 32;

/**
 * One stream's progress, as rising ticket numbers over recycled events. Tickets need no releasing, and stay valid while
 * the stream is capturing and after it is gone.
 */
export class Timeline implements Work {
  readonly context: Context;
  readonly #stream: Handle;
  readonly #verify: (() => void) | undefined;
  /** The events of the tickets after `#finished`, up to `#issued`. */
  readonly #events = new Map<number, Handle>();
  #watch: Watch | undefined;
  #issued = 0;
  #finished = 0;
  /** Unless "open", the stream must not be touched, and the last ticket covers all its work. */
  #state: "open" | "frozen" | "ended" = "open";

  /**
   * Another library's stream has a `verify`, which runs before the stream is touched and may `abandon` the timeline.
   */
  constructor(context: Context, stream: Handle, verify?: () => void) {
    this.context = context;
    this.#stream = stream;
    this.#verify = verify;
    context.timelines.add(this);
  }

  get ended(): boolean {
    return this.#state === "ended";
  }

  /** Whether its stream has gone, and all its work has been seen to finish. */
  get exhausted(): boolean {
    return this.ended && this.#events.size === 0;
  }

  /** Whether a capture forbids queueing work here that is meant to run now. */
  get frozen(): boolean {
    return this.#state === "frozen";
  }

  #touchable(): boolean {
    if (this.#state === "open") this.#verify?.();
    return this.#state === "open";
  }

  /** A ticket that is reached when the work queued so far has finished. */
  mark(): number {
    if (!this.#touchable()) return this.#issued;
    while (this.#events.size > BACKLOG && this.reached(this.#finished + 1));
    this.#events.set(this.#issued + 1, this.context.record(this.#stream));
    return ++this.#issued;
  }

  /**
   * A mark for closing. Teardown often runs after another library has destroyed its stream, and CUDA crashes on a dead
   * handle, so such a stream is marked through the whole GPU instead.
   */
  partingMark(): number {
    if (this.#verify === undefined || this.#state !== "open" || this.context.capture !== undefined) return this.mark();
    this.#events.set(this.#issued + 1, this.context.record());
    return ++this.#issued;
  }

  /** A fence for closing, or undefined if there is nothing to wait for. */
  partingFence(): Fence | undefined {
    return this.#verify === undefined && this.idle() ? undefined : { timeline: this, ticket: this.partingMark() };
  }

  fence(): Fence {
    return { timeline: this, ticket: this.mark() };
  }

  /** Whether all work has finished. A new event would take microseconds to pass, even on an idle stream. */
  idle(): boolean {
    if (!this.#touchable()) return this.reached(this.#issued);
    if (!this.context.call((driver) => driver.streamIdle(this.#stream))) return false;
    this.#retire(this.#issued);
    return true;
  }

  reached(ticket: number): boolean {
    if (ticket <= this.#finished) return true;
    if (!this.context.call((driver) => driver.eventDone(this.#events.get(ticket)!))) return false;
    this.#retire(ticket);
    return true;
  }

  /** Like `reached`, for memory: a faulted GPU touches nothing any more, and must not hold up a healthy one. */
  over(ticket: number): boolean {
    let over = true;
    this.context.ignoringFault(() => over = this.reached(ticket));
    return over;
  }

  /** Like `over`, for a report: it leaves everything as it was. */
  peek(ticket: number): boolean {
    let over = true;
    if (ticket > this.#finished) this.context.release((driver) => over = driver.peekEvent(this.#events.get(ticket)!));
    return over;
  }

  /** Waits for all work, as a step of closing. */
  finish(): void {
    this.wait(this.partingMark());
  }

  /** Like `wait`, in the sense of `over`. */
  waitUntilOver(ticket: number): void {
    this.context.ignoringFault(() => this.wait(ticket));
  }

  /** Blocks the caller until the ticket is reached. */
  wait(ticket: number): void {
    if (ticket <= this.#finished) return;
    this.context.call((driver) => driver.syncEvent(this.#events.get(ticket)!));
    this.#retire(ticket);
  }

  /** Makes another stream, of any device, wait for the ticket. */
  order(ticket: number, context: Context, stream: Handle): void {
    if (ticket > this.#finished) context.call((driver) => driver.waitEvent(stream, this.#events.get(ticket)!));
  }

  /** Resolves when the ticket is reached. */
  done(ticket: number): Promise<void> {
    return (this.#watch ??= new Watch(this)).until(ticket);
  }

  /** Like `done`, in the sense of `over`. */
  whenOver(ticket: number): Promise<void> {
    return this.done(ticket).catch((error) => {
      if (!isSticky(error)) throw error;
    });
  }

  /** Resolves when the work queued so far has finished. */
  async drained(): Promise<void> {
    if (!this.idle()) await this.done(this.mark());
  }

  /** Leaves the stream alone during a capture, where querying it is an error. */
  freeze(): void {
    if (!this.idle()) this.mark();
    if (this.#state === "open") this.#state = "frozen";
  }

  thaw(): void {
    if (this.#state === "frozen") this.#state = "open";
  }

  /** Ends the timeline when its stream has gone, after a `partingFence`. */
  end(): void {
    this.#state = "ended";
    this.#retire(this.#finished);
  }

  /** Ends the timeline when its work is known to be over. */
  abandon(): void {
    this.#state = "ended";
    this.#retire(this.#issued);
  }

  #retire(ticket: number): void {
    while (this.#finished < ticket) {
      this.context.recycle(this.#events.get(++this.#finished)!);
      this.#events.delete(this.#finished);
    }
    if (this.exhausted) this.context.timelines.delete(this);
  }
}
