import { isSticky } from "../../ffi/errors.ts";
import type { Context, Work } from "./context.ts";
import { type Handle, NULL_STREAM } from "./driver.ts";
import { Watch } from "./watch.ts";

/** A point in a stream's work. It costs no driver call until someone waits for it, and needs no releasing. */
export interface Fence {
  readonly timeline: Timeline;
  readonly value: number;
  /** How many pieces of work the stream had begun by then, if that is known. */
  readonly work?: number;
}

/** A vector clock: for each other stream, the latest fence value that has been waited for, at first or second hand. */
type Clock = ReadonlyMap<Timeline, number>;

/** Past this many outstanding events, each new one looks whether old ones can be recycled. */
const BACKLOG = 32;
/** Stamps wrap around here, which keeps them small integers. */
const STAMP_MASK = 2 ** 30 - 1;
/** How many calls get an event of their own after each sign that another stream may want one. See `beginWork`. */
const EAGER_EVENTS = 64;

/** One stream's progress, as rising fence values over recycled events. They stay valid after the stream is gone. */
export class Timeline implements Work {
  readonly context: Context;
  /** Whether this is a stream's branch of a capture, whose work does not run and whose fences never pass. */
  readonly captured: boolean;
  /** The low bits of `now().value`, for a buffer to note its uses in. */
  stamp = 1;
  /** How many pieces of work have been begun. */
  work = 0;
  readonly #stream: Handle;
  readonly #verify: (() => void) | undefined;
  /** The events of the values after `#completed`, up to `#issued`. */
  readonly #signals = new Map<number, { event: Handle; clock: Clock }>();
  #clock: Clock = new Map();
  #watch: Watch | undefined;
  #issued = 0;
  #completed = 0;
  #eagerEvents = 0;
  #stampOfLastWork = -1;
  /** Whether the work before the present piece has no event yet. */
  #earlierWorkOpen = false;
  /** Unless "open", the stream must not be touched, and the last event covers all its work. */
  #state: "open" | "frozen" | "ended" = "open";

  /** Another library's stream has a `verify`, which runs before it is touched and may `abandon` the timeline. */
  constructor(context: Context, stream: Handle, options: { verify?: () => void; captured?: boolean } = {}) {
    this.context = context;
    this.#stream = stream;
    this.#verify = options.verify;
    this.captured = options.captured ?? false;
    if (!this.captured) context.timelines.add(this);
  }

  get ended(): boolean {
    return this.#state === "ended";
  }

  get foreign(): boolean {
    return this.#verify !== undefined;
  }

  /** Whether a capture forbids queueing work here that is meant to run now. Another thread's can change that at any time. */
  get frozen(): boolean {
    return this.#state === "frozen" || this.#barred();
  }

  /** The value of `now()`. */
  get nextValue(): number {
    return this.#issued + 1;
  }

  /** The end of the work queued so far. The stream's next event stands for it, whenever that is recorded. */
  now(): Fence {
    return { timeline: this, value: this.#issued + 1, work: this.work };
  }

  /** The fence that was `now()` at a stamp. For a stamp that has wrapped around it is a later one, which is safe. */
  fenceAt(stamp: number): Fence {
    return { timeline: this, value: this.#issued + 1 - (this.stamp - stamp & STAMP_MASK) };
  }

  /** Like `now`, but records the event at once, so that the fence covers no later work. */
  mark(): Fence {
    return { timeline: this, value: this.signal(this.#issued + 1) };
  }

  /** Makes sure that a value has an event, and returns that event's value. */
  signal(value: number): number {
    if (value <= this.#issued || !this.#touchable()) return Math.min(value, this.#issued);
    while (!this.captured && this.#signals.size > BACKLOG && this.reached(this.#completed + 1));
    return this.#issue(this.context.record(this.#stream));
  }

  #issue(event?: Handle): number {
    const value = ++this.#issued;
    if (event !== undefined) this.#signals.set(value, { event, clock: this.#clock });
    this.stamp = value + 1 & STAMP_MASK;
    return value;
  }

  /** If not, its last event covers all its work, or that has finished. */
  #touchable(): boolean {
    if (this.#state === "open") this.#verify?.();
    if (this.#state !== "open") return false;
    if (!this.#barred()) return true;
    this.#waitWithoutTouching();
    return false;
  }

  /** Only a wait for the whole GPU covers a stream's work and leaves the stream alone. */
  #waitWithoutTouching(): void {
    this.context.waitForAll();
    this.complete();
  }

  /** Whether this is the default stream, and touching it would invalidate another thread's or library's capture. */
  #barred(): boolean {
    return this.#stream === NULL_STREAM && this.context.call((driver) => driver.nullStreamBarred());
  }

  /**
   * Call it before noting the uses of new work. An event that is recorded only when another stream needs it covers all
   * that has been queued by then, which would end the overlap. So for a while after `expectFollowers`, each piece of
   * work is closed with an event. A stream that no other follows soon stops paying for that.
   */
  beginWork(): void {
    this.#earlierWorkOpen = this.#stampOfLastWork === this.stamp;
    if (this.#earlierWorkOpen && this.#eagerEvents > 0) {
      this.closeEarlierWork();
      this.#eagerEvents--;
    }
    this.#stampOfLastWork = this.stamp;
    this.work++;
  }

  /** Puts an event before the present piece of work. The uses that have been noted for that must be noted again. */
  closeEarlierWork(): void {
    if (!this.#earlierWorkOpen) return;
    this.mark();
    this.#earlierWorkOpen = false;
    this.#stampOfLastWork = this.stamp;
  }

  expectFollowers(): void {
    this.#eagerEvents = EAGER_EVENTS;
  }

  /** Whether a value is known to have been reached. It asks no one. */
  hasPassed(value: number): boolean {
    return this.#covering(value) <= this.#completed;
  }

  #covering(value: number): number {
    return this.#state === "open" ? value : Math.min(value, this.#issued);
  }

  /** Whether this stream's later work is known to run after a fence. */
  follows({ timeline, value }: Fence): boolean {
    return timeline === this || timeline.hasPassed(value) ||
      (this.#clock.get(timeline) ?? 0) >= timeline.#covering(value);
  }

  /** Makes this stream wait for a fence of any device, unless it has already. Returns whether it had to. */
  follow(fence: Fence): boolean {
    if (this.follows(fence)) return false;
    const { timeline } = fence;
    const value = timeline.signal(fence.value);
    const signal = timeline.#signals.get(value);
    if (signal === undefined) return false;
    this.context.call((driver) => driver.waitEvent(this.#stream, signal.event));
    const clock = new Map([[timeline as Timeline, value]]);
    for (const [other, seen] of [...this.#clock, ...signal.clock]) {
      if (!other.hasPassed(seen) && seen > (clock.get(other) ?? 0)) clock.set(other, seen);
    }
    this.#clock = clock;
    return true;
  }

  /** Whether all work has finished. A new event would take microseconds to pass, even on an idle stream. */
  idle(): boolean {
    if (!this.#touchable()) return this.reached(this.#issued);
    if (!this.context.call((driver) => driver.streamIdle(this.#stream))) return false;
    this.complete();
    return true;
  }

  /** Notes that the host has seen all the stream's work finish. */
  complete(): void {
    this.#retire(this.#issue());
    this.#retireAll(this.#clock);
  }

  /** Asks the driver whether a value has been reached. One that has no event yet gets it now. */
  reached(value: number): boolean {
    if (this.hasPassed(value)) return true;
    if (value > this.#issued) {
      if (this.idle()) return true;
      this.signal(value);
      return false;
    }
    if (!this.context.call((driver) => driver.eventDone(this.#signals.get(value)!.event))) return false;
    this.#retire(value);
    return true;
  }

  /** Like `reached`, for memory: a faulted GPU touches nothing any more, and must not hold up a healthy one. */
  over(value: number): boolean {
    let over = true;
    this.context.ignoringFault(() => over = this.reached(value));
    return over;
  }

  /** Like `over`, for a report: it leaves everything as it was. */
  peek(value: number): boolean {
    if (this.hasPassed(value)) return true;
    if (this.wouldTouchForeign(value)) return false;
    const signal = this.#signals.get(this.#covering(value));
    let over = true;
    this.context.release((driver) => {
      over = signal ? driver.peekEvent(signal.event) : !this.#barred() && driver.streamIdle(this.#stream);
    });
    return over;
  }

  /** Teardown often runs after another library has destroyed its stream, and CUDA crashes on a dead handle. */
  wouldTouchForeign(value: number): boolean {
    return this.foreign && this.#covering(value) > this.#issued;
  }

  /** Gives all its work an event, for teardown. Another library's stream is left alone, and the whole GPU waited for. */
  cover(): void {
    if (this.wouldTouchForeign(this.nextValue)) this.#waitWithoutTouching();
    else if (!this.idle()) this.mark();
  }

  /** Blocks the caller until a value is reached. */
  wait(value: number): void {
    if (value > this.#issued && this.#touchable()) {
      this.context.call((driver) => driver.syncStream(this.#stream));
      this.complete();
    } else if (!this.hasPassed(value)) {
      this.context.call((driver) => driver.syncEvent(this.#signals.get(this.#covering(value))!.event));
      this.#retire(this.#covering(value));
    }
  }

  /** Waits for all work, as a step of closing. */
  finish(): void {
    this.cover();
    this.wait(this.#issued);
  }

  /** Resolves when a value is reached. */
  done(value: number): Promise<void> {
    return (this.#watch ??= new Watch(this)).until(value);
  }

  /** Rejects the promises of `done`, and leaves the work as it is. */
  rejectWaits(error: Error): void {
    this.#watch?.rejectAll(error);
  }

  /** Leaves the stream alone during a capture, where querying it is an error. */
  freeze(): void {
    if (!this.idle()) this.mark();
    if (this.#state === "open") this.#state = "frozen";
  }

  thaw(): void {
    if (this.#state === "frozen") this.#state = "open";
  }

  /** Ends the timeline when its stream has gone, after `cover`. */
  end(): void {
    this.#state = "ended";
    this.#retire(this.#completed);
  }

  /** Ends the timeline when its work is known to be over. */
  abandon(): void {
    this.#state = "ended";
    this.complete();
  }

  /** What finished work had waited for has finished too. */
  #retireAll(clock: Clock): void {
    if (clock.size === 0 || this.captured) return;
    for (const [other, value] of clock) other.#retire(value);
  }

  #retire(value: number): void {
    while (this.#completed < value) {
      const signal = this.#signals.get(++this.#completed);
      if (signal === undefined) continue;
      this.context.recycle(signal.event);
      this.#signals.delete(this.#completed);
      this.#retireAll(signal.clock);
    }
    if (this.ended && this.#signals.size === 0) this.context.timelines.delete(this);
  }
}

/** The latest of some fences on each timeline, less those that are known to have passed. */
export function unpassed(...lists: (readonly Fence[])[]): Fence[] {
  const latest: Fence[] = [];
  for (const fences of lists) keepUnpassed(latest, fences);
  return latest;
}

/** Adds fences to a list that has the latest unpassed one of each timeline. */
export function keepUnpassed(latest: Fence[], fences: readonly Fence[]): void {
  for (const fence of fences) {
    if (fence.timeline.hasPassed(fence.value)) continue;
    const at = latest.findIndex(({ timeline }) => timeline === fence.timeline);
    if (at < 0) latest.push(fence);
    else if (latest[at].value < fence.value) latest[at] = fence;
  }
}

/** Blocks until some fences are `over`. */
export function waitUntilOver(fences: readonly Fence[]): void {
  for (const { timeline, value } of fences) timeline.context.ignoringFault(() => timeline.wait(value));
}

/** Resolves when some fences are reached, and rejects if a GPU faults. */
export async function whenReached(fences: readonly Fence[]): Promise<void> {
  await Promise.all(fences.map(({ timeline, value }) => timeline.done(value)));
}

/** Resolves when some fences are `over`. */
export async function whenOver(fences: readonly Fence[]): Promise<void> {
  await Promise.all(fences.map(({ timeline, value }) =>
    timeline.done(value).catch((error) => {
      if (!isSticky(error)) throw error;
    })
  ));
}
