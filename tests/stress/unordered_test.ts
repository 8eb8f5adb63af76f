// The promise that a program gives the result that it would give if each call finished before the next began.
import assert from "node:assert/strict";
import { openDevice } from "../../mod.ts";
import { assertNoLeaks, NO_GPU, simulated, testUnless } from "../support/contract.ts";
import { ORDER_MUTANTS } from "../support/mutants.ts";
import { runUnorderedProgram } from "../support/unordered_program.ts";

const RUNS = Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 150);
const STEPS = 150;

async function simulate(seed) {
  const device = simulated({ seed });
  try {
    return await runUnorderedProgram(device, seed, STEPS);
  } finally {
    device.close();
    if (device.context.fault === undefined) assertNoLeaks(device.context.driver);
  }
}

Deno.test("Random programs with no waits read what a model reads [simulated]", async () => {
  for (let seed = 0; seed < RUNS; seed++) assert.deepEqual(await simulate(seed), []);
});

testUnless(NO_GPU, "Random programs with no waits, and slow kernels, read what a model reads [cuda]", async () => {
  for (let seed = 0; seed < RUNS; seed++) {
    using device = openDevice();
    assert.deepEqual(await runUnorderedProgram(device, seed, STEPS), []);
  }
});

for (const [fault, mutate] of Object.entries(ORDER_MUTANTS)) {
  Deno.test(`Random programs with no waits read wrong bytes when ${fault} [simulated]`, async () => {
    using _ = mutate();
    for (let seed = 0; seed < 600; seed++) {
      const wrong = await simulate(seed).catch(() => []);
      if (wrong.some((line) => line.endsWith("wrong bytes"))) return;
    }
    assert.fail("No program noticed");
  });
}
