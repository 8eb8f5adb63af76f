// Testing GPU code with no GPU. Each seed runs the streams' work in another order, so a race would show.
import assert from "node:assert/strict";
import { createSimulatedDevice } from "@gpupool/cuda/testing";
import { scaleInChunks } from "./pipeline.ts";
import { scaleTwin } from "./scale.ts";

Deno.test("The pipeline scales every value, in little memory, and leaks none", async () => {
  for (let seed = 0; seed < 5; seed++) {
    using device = createSimulatedDevice({ memory: "64KiB", seed, kernels: { scale: scaleTwin } });
    const values = Float32Array.from({ length: 20_500 }, (_, i) => i);
    await scaleInChunks(device, values, 3, 1000);
    assert.deepEqual(values, values.map((_, i) => 3 * i));
    assert.equal(device.memoryInfo().free, 64 * 1024);
  }
});
