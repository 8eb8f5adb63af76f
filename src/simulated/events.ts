import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { EventKind, Handle } from "../device/driver.ts";
import { type CapturedPoint, captureOf } from "./capture.ts";
import { type Gpu, passed, type Point } from "./gpu.ts";
import { Handles, type Machine } from "./machine.ts";

interface SimulatedEvent {
  readonly gpu: Gpu;
  readonly kind: EventKind;
  at?: Point | CapturedPoint;
  /** When the simulation reached it, by the host's clock. */
  milliseconds?: number;
  /** Queries left until the work before it runs. Without this, a loop that only polls would never end. */
  patience: number;
  peeks: number;
}

/** A program that reads its statistics this often is waiting for them to change. */
const MOST_PEEKS = 1000;

/** The simulated events. Those who open a shared one use its owner's handle, as in one real process. */
export class Events {
  readonly handles = new Handles<SimulatedEvent>("event");
  readonly #machine: Machine;

  constructor(machine: Machine) {
    this.#machine = machine;
  }

  create(kind: EventKind): Handle {
    return this.handles.add({ gpu: this.#machine.gpu(), kind, patience: 0, peeks: 0 });
  }

  #get(handle: Handle): SimulatedEvent {
    const event = this.handles.get(handle);
    this.#machine.checkCurrent(event.kind === "shared" ? this.#machine.gpu() : event.gpu, "event");
    return event;
  }

  destroy(handle: Handle): void {
    this.#get(handle);
    this.handles.remove(handle);
  }

  export(handle: Handle): string[] {
    if (this.#get(handle).kind === "shared") return [handle.toString(16)];
    throw new CudaError(C.cudaErrorInvalidValue, "The event was not made for sharing");
  }

  import([handle]: readonly string[]): Handle {
    return BigInt(`0x${handle}`);
  }

  record(handle: Handle, stream: Handle): void {
    const queue = this.#machine.queue(stream);
    const event = this.#get(handle);
    const capture = captureOf(queue);
    const run = event.kind === "timing" ? () => event.milliseconds = performance.now() : undefined;
    if (!capture) this.#machine.push(queue, { instant: true, run });
    event.at = capture?.point(queue) ?? queue.end;
    event.peeks = 0;
    event.patience = 4 + event.gpu.random(8);
  }

  order(stream: Handle, event: Handle): void {
    const queue = this.#machine.queue(stream);
    const { at } = this.handles.get(event);
    if (at === undefined) return;
    if ("capture" in at) return at.capture.add(queue, at);
    const capture = captureOf(queue);
    if (capture) throw capture.violate(C.cudaErrorStreamCaptureIsolation, "Waiting for outside work");
    this.#machine.push(queue, { after: [at], instant: true });
  }

  #points(event: Handle): Point[] {
    const { at } = this.#get(event);
    if (at !== undefined && "capture" in at) throw at.capture.violate(C.cudaErrorCapturedEvent, "Querying the event");
    return at === undefined ? [] : [at];
  }

  done(event: Handle): boolean {
    const [point] = this.#points(event);
    if (point === undefined || passed(point)) return true;
    if (--this.#get(event).patience < 0) point.queue.overdue = point.queue.end.count;
    if (point.count <= point.queue.overdue) this.#machine.waitFor([point]);
    return passed(point);
  }

  peek(event: Handle): boolean {
    const points = this.#points(event);
    if (++this.#get(event).peeks > MOST_PEEKS) this.#machine.waitFor(points);
    return points.every(passed);
  }

  wait(event: Handle): void {
    this.#machine.waitFor(this.#points(event));
  }

  elapsed(start: Handle, end: Handle): number {
    const [from, to] = [start, end].map((handle) => {
      const { kind, milliseconds } = this.#get(handle);
      if (kind !== "timing") throw new CudaError(C.cudaErrorInvalidResourceHandle, "The event keeps no time");
      if (!this.#points(handle).every(passed)) throw new CudaError(C.cudaErrorNotReady, "The event has not passed");
      return milliseconds!;
    });
    return to - from;
  }
}
