// How `done()` waits for long work: on a sleeping thread, and safely whatever happens meanwhile.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { contractOnce, NO_GPU, runProgram, simulated, testUnless } from "./support/contract.ts";

/** A simulated device whose work ends only when the test says so, and whose sleeping threads the test wakes. */
function stalled() {
  const device = simulated(), { driver } = device.context, gpu = { device, busy: true, polls: 0, sleepers: [] };
  driver.eventDone = () => (gpu.polls++, !gpu.busy);
  driver.streamIdle = () => !gpu.busy;
  driver.sleepOn = (event) => new Promise((wake) => gpu.sleepers.push({ event, wake }));
  gpu.finish = () => {
    gpu.busy = false;
    for (const { wake } of gpu.sleepers.splice(0)) wake();
  };
  return gpu;
}

async function until(condition) {
  while (!condition()) await sleep(1);
}

Deno.test("Long work is waited for by one thread, and not polled", async () => {
  const gpu = stalled(), stream = gpu.device.createStream(), waits = [stream.done(), stream.done(), stream.done()];
  await until(() => gpu.sleepers.length > 0);
  const { polls } = gpu;
  await sleep(10);
  assert.deepEqual([gpu.polls, gpu.sleepers.length], [polls, 1]);
  gpu.finish();
  await Promise.all(waits);
  gpu.device.close();
});

Deno.test("An earlier event gets a thread of its own, and no event is recorded again while one sleeps on it", async () => {
  const gpu = stalled(), stream = gpu.device.createStream(), [early, late] = [stream.record(), stream.record()];
  const waits = [late.done()];
  await until(() => gpu.sleepers.length === 1);
  waits.push(early.done());
  await until(() => gpu.sleepers.length === 2);
  gpu.busy = false;
  assert.ok(late.query());
  assert.ok(gpu.sleepers.every(({ event }) => event !== gpu.device.context.record(stream.handle)));
  gpu.finish();
  await Promise.all(waits);
});

Deno.test("With many streams, at most 16 threads sleep, and the other streams are polled", async () => {
  const gpu = stalled(), waits = Array.from({ length: 40 }, () => gpu.device.createStream().done());
  await until(() => gpu.sleepers.length >= 16);
  await sleep(10);
  assert.equal(gpu.sleepers.length, 16);
  gpu.finish();
  await Promise.all(waits);
  gpu.device.close();
});

contractOnce("A capture, or closing the device, does not disturb a wait", async ({ device, newPool, probes }) => {
  const stream = device.createStream(), x = newPool().allocate(256, stream);
  probes.busy(stream, 60);
  const waiting = stream.done();
  await sleep(5);
  stream.capture(() => x.fill(1)).launch();
  device.close();
  await waiting;
});

const BEGIN_WAITING = `
  import { openDevice } from "ROOT/mod.ts";
  import { loadProbes } from "ROOT/tests/support/probes.ts";
  const device = openDevice(), stream = device.createStream();
  loadProbes(device).busy(stream, 400);
  stream.done();
  await new Promise((resolve) => setTimeout(resolve, 20));`;

testUnless(NO_GPU, "A program or a Worker can end while a thread waits for the GPU [cuda]", async () => {
  const worker =
    `const worker = new Worker(URL.createObjectURL(new Blob([\`${BEGIN_WAITING} postMessage(0);\`])), { type: "module" });
    worker.onmessage = () => (worker.terminate(), setTimeout(() => Deno.exit(5), 800));`;
  const programs = [
    `${BEGIN_WAITING} Deno.exit(3);`,
    `${BEGIN_WAITING} throw new Error("own");`,
    BEGIN_WAITING,
    worker,
  ];
  const results = await Promise.all(programs.map((source) => runProgram(source, ["-A"])));
  assert.deepEqual(results.map(({ code }) => code), [3, 1, 0, 5], results.map(({ stderr }) => stderr).join("\n"));
});
