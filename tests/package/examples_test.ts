import assert from "node:assert/strict";
import { exampleLayers, loadModel } from "../../examples/inference.ts";
import { scaleInChunks } from "../../examples/pipeline.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { DEVICE_BACKENDS, NO_GPU, testUnless } from "../support/contract.ts";
import { findCublas } from "../support/toolkits.ts";

const cublas = NO_GPU ? undefined : findCublas();

function multiply(x, { inputs, outputs, weights }) {
  return new Float32Array(x.length / inputs * outputs).map((_, i) => {
    let sum = 0;
    for (let k = 0; k < inputs; k++) {
      sum += weights[i % outputs + k * outputs] * x[k + Math.floor(i / outputs) * inputs];
    }
    return sum;
  });
}

testUnless(
  NO_GPU || (!cublas && "no cuBLAS"),
  "cuBLAS multiplies matrices in pool buffers, layer after layer [cuda]",
  () => {
    using device = openDevice();
    const layers = exampleLayers([67, 129, 45, 10]);
    for (const backend of DEVICE_BACKENDS) {
      using pool = new MemoryPool(device, { backend });
      using model = loadModel(device, pool, layers, cublas);
      for (const rows of [1, 300, 7, 3000, 64]) {
        const batch = Float32Array.from({ length: 67 * rows }, (_, i) => i % 5 - 1);
        const expected = layers.reduce(multiply, batch);
        assert.ok(expected.some((value) => value !== 0));
        assert.equal(model.infer(batch).findIndex((value, i) => value !== expected[i]), -1);
      }
      assert.equal(pool.stats().liveBuffers, layers.length);
    }
  },
);

testUnless(NO_GPU, "The three-stream pipeline scales every value [cuda]", async () => {
  using device = openDevice();
  const values = Float32Array.from({ length: 5_000_001 }, (_, i) => i);
  await scaleInChunks(device, values, 3, 300_000);
  assert.equal(values.findIndex((value, i) => value !== 3 * i), -1);
});
