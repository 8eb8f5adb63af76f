// Deliberate faults in the pool's stream ordering, to show that the tests for it can fail.
import { GpuGraph } from "../../src/device/graph.ts";
import { GpuStream } from "../../src/device/stream.ts";
import { Timeline } from "../../src/device/timeline.ts";
import { Users } from "../../src/pool/buffer/users.ts";
import { Arena } from "../../src/pool/growth/pages/arena.ts";
import { Pages } from "../../src/pool/growth/pages/pages.ts";
import { View } from "../../src/pool/growth/pages/view.ts";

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

const { lendPages } = Pages.prototype;

export const LOAN_MUTANTS = {
  "a view is unmapped without waiting for the streams that used it": () => patch(View.prototype, { fences: () => [] }),
  "pages are lent from a stream that may still be using them": () =>
    patch(Pages.prototype, {
      lendPages(lane, units) {
        const [{ cache }] = [...lane.stream.context.resources].filter((resource) => resource.growth === this);
        return lendPages.call(this, { shelves: cache.shelves() }, units);
      },
    }),
};

export const ARENA_MUTANTS = {
  "graphs that share memory are not ordered": () => patch(GpuGraph.prototype, { onLaunch() {} }),
  "a capture reuses a temporary before its side stream is joined": () => patch(Users.prototype, { sideUses: () => [] }),
  "an arena shrinks without waiting": () => patch(Arena.prototype, { fences: () => [] }),
  "a resizable buffer forgets its other streams": () => patch(Users.prototype, { unfinishedFences: () => [] }),
};

export const SLEEP_MUTANTS = {
  "a pool sleeps without waiting for queued work": () => patch(Timeline.prototype, { async drained() {} }),
};
