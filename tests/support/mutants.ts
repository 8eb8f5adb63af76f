// Deliberate faults in the pool's stream ordering, to show that the tests for it can fail.
import { GpuStream } from "../../src/device/stream.ts";
import { Timeline } from "../../src/device/timeline.ts";

function patch(prototype, methods) {
  const saved = Object.fromEntries(Object.keys(methods).map((name) => [name, prototype[name]]));
  Object.assign(prototype, methods);
  return { [Symbol.dispose]: () => Object.assign(prototype, saved) };
}

const { wait, follow } = GpuStream.prototype;
let programIsWaiting = false;

export const MUTANTS = {
  "a stream's cache is shared without waiting for its event": () => patch(Timeline.prototype, { idle: () => true }),
  "a pending free does not wait for its event": () => patch(Timeline.prototype, { over: () => true }),
  "a stream is not made to wait for memory that it takes": () =>
    patch(GpuStream.prototype, {
      wait(event) {
        programIsWaiting = true;
        wait.call(this, event);
        programIsWaiting = false;
      },
      follow(fence) {
        if (programIsWaiting) follow.call(this, fence);
      },
    }),
};
