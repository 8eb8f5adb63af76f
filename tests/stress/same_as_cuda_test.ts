// The simulator gives the results and the error codes that CUDA does.
import assert from "node:assert/strict";
import { MemoryPool, openDevice } from "../../mod.ts";
import { nextTurn } from "../../src/util/turn.ts";
import { assertFilled, assertNoLeaks, contractOnce, NO_REAL_GPU, simulated, testUnless } from "../support/contract.ts";
import { runRandomProgram } from "../support/random_program.ts";

const SEEDS = Array.from({ length: Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 12) }, (_, seed) => seed);

async function notesOn(device, seed) {
  using _closed = device;
  return await runRandomProgram(device, seed, 250);
}

testUnless(NO_REAL_GPU, "Random programs have the same results and errors on both drivers [cuda]", async () => {
  for (const seed of SEEDS) {
    assert.deepEqual(await notesOn(openDevice(), seed), await notesOn(simulated(), seed), `seed ${seed}`);
  }
});

Deno.test("Those programs do not depend on the order of the GPU's work, and meet each kind of error [simulated]", async () => {
  const seen = new Set();
  for (const seed of SEEDS) {
    const device = simulated({ seed: 1 });
    const notes = await notesOn(device, seed);
    assertNoLeaks(device.context.driver);
    assert.deepEqual(await notesOn(simulated({ seed: 2 }), seed), notes, `seed ${seed}`);
    for (const note of notes) seen.add(note);
  }
  const expected = [
    "launch: CudaError 1",
    "sharedMemory: CudaError 1",
    "capture: done",
    "capture: TypeError",
    "open: NotFound",
  ];
  assert.deepEqual(
    [...expected, "sleep: done", "replay: done", "elapsed: number"].filter((note) => !seen.has(note)),
    [],
  );
});

contractOnce("A block that is too deep, or has too much shared memory, is refused", ({ newPool, probes }) => {
  const x = newPool().allocate(4);
  const launch = (shape) => probes.stamp.launch({ grid: 1, block: 1, ...shape }, x, 1, 0, 0);
  for (const shape of [{ block: [1, 1, 65] }, { sharedMemory: 2 ** 20 }]) {
    assert.throws(() => launch(shape), { code: 1 });
  }
  launch({ block: [1, 1, 64], sharedMemory: 2 ** 15 });
  assertFilled(x, 0);
});

contractOnce(
  "The per-thread stream works as any other, and follows the default stream",
  ({ device, newPool, probes }) => {
    const stream = device.wrapStream(Deno.UnsafePointer.create(2n));
    const x = newPool().allocate(8, stream);
    x.recordStream(device.defaultStream);
    probes.busy(device.defaultStream, 20);
    x.fill(1, { stream: device.defaultStream });
    assertFilled(x, 1);
    stream.capture(() => x.fill(2)).launch();
    assertFilled(x, 2);
  },
);

Deno.test("A copy between GPUs is refused in a capture [simulated]", () => {
  using zero = simulated();
  using one = simulated({}, zero.context.driver);
  const stream = zero.createStream();
  const x = new MemoryPool(zero).allocate(8, stream);
  const y = new MemoryPool(one).allocate(8);
  assert.throws(() => stream.capture(() => x.copyFrom(y)), { code: 900 });
  y.fill(4);
  x.copyFrom(y);
  assertFilled(x, 4);
});

Deno.test("Reads that are queued together settle together [simulated]", async () => {
  using device = simulated();
  const x = new MemoryPool(device).allocate(8);
  let turns = 0;
  let settled = false;
  x.fill(1);
  Promise.all(Array.from({ length: 100 }, () => x.readAsync())).then(() => settled = true);
  for (; !settled; turns++) await nextTurn();
  assert.ok(turns < 30, `${turns} turns`);
});
