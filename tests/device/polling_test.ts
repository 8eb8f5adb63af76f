// How `done()` polls: on every turn at first, then with naps between, and in the end on a timer.
import assert from "node:assert/strict";
import { nap, nextTurn } from "../../src/util/turn.ts";
import { simulated } from "../support/contract.ts";

const turn = () => new Promise(setImmediate);

/** A simulated device whose work ends only when the test says so, with a clock that only the test moves. */
function stalled() {
  const device = simulated();
  const { driver } = device.context;
  const gpu = { device, busy: true, polls: 0, naps: 0, now: 0 };
  const { wait } = Atomics;
  driver.eventDone = () => {
    gpu.polls++;
    return !gpu.busy;
  };
  driver.streamIdle = () => !gpu.busy;
  performance.now = () => gpu.now;
  Atomics.wait = () => void gpu.naps++;
  /** The polls and naps in ten turns at a given time. */
  gpu.at = async (now) => {
    gpu.now = now;
    await turn();
    gpu.polls = gpu.naps = 0;
    for (let i = 0; i < 10; i++) await turn();
    return [gpu.polls, gpu.naps];
  };
  gpu[Symbol.dispose] = () => {
    delete performance.now;
    Atomics.wait = wait;
  };
  return gpu;
}

Deno.test("Two hundred waiters share one poll: on every turn, then with naps, and in the end on a timer", async () => {
  using gpu = stalled();
  const stream = gpu.device.createStream();
  const waits = Array.from({ length: 200 }, () => stream.done());
  assert.deepEqual(await gpu.at(0.2), [10, 0]);
  assert.deepEqual(await gpu.at(50), [10, 10]);
  assert.equal((await gpu.at(101))[1], 0);
  gpu.busy = false;
  await Promise.all(waits);
});

Deno.test("Streams share one nap, and there is none while any has only just begun to wait", async () => {
  using gpu = stalled();
  const waits = [0, 1, 2].map(() => gpu.device.createStream().done());
  assert.deepEqual(await gpu.at(5), [30, 10]);
  waits.push(gpu.device.createStream().done());
  assert.deepEqual(await gpu.at(5.1), [40, 0]);
  gpu.busy = false;
  await Promise.all(waits);
});

Deno.test("A wait for an earlier event is polled eagerly, though a later one has gone on to the timer", async () => {
  using gpu = stalled();
  const stream = gpu.device.createStream();
  const [early, late] = [stream.record(), stream.record()];
  const waits = [late.done()];
  await gpu.at(200);
  waits.push(early.done());
  assert.deepEqual(await gpu.at(200), [10, 0]);
  gpu.busy = false;
  await Promise.all(waits);
});

Deno.test("A turn of the event loop that follows I/O runs the timers that are due", async () => {
  for (let i = 0; i < 20; i++) {
    let fired = false;
    await Deno.stat(".");
    setTimeout(() => fired = true);
    nap(5);
    await nextTurn();
    assert.ok(fired);
  }
});
