// GPUs, drivers and runtimes that are not the usual ones.
import assert from "node:assert/strict";
import { MemoryPool, PinnedPool } from "../../mod.ts";
import { checkRuntime } from "../../src/entry/runtime.ts";
import { assertFilled, contractOnce, failure, GiB, MiB, simulated } from "../support/contract.ts";

const gpuOf = (device) => device.context.driver.machine.gpus[device.ordinal];

Deno.test("With no backend named, a GPU without memory pools gets the next that works, and summary() says so", () => {
  for (const [lacks, backend] of [[["pools"], "expandable"], [["pools", "pages"], "malloc"]]) {
    using device = simulated();
    for (const feature of lacks) gpuOf(device).lacks.add(feature);
    const pool = new MemoryPool(device);
    const x = pool.allocate(8);
    x.fill(1);
    assertFilled(x, 1);
    assert.match(pool.summary(), new RegExp(`backend ${backend} since the GPU has no CUDA memory pools`));
    assert.doesNotMatch(new MemoryPool(device, { backend }).summary(), /since/);
    assert.throws(() => new MemoryPool(device, { backend: "mempool" }), { code: 801, message: /no CUDA memory pools/ });
  }
});

Deno.test("Where cudaMalloc never fails, the pool still keeps to the GPU's memory", () => {
  using device = simulated({ memory: "1GiB" });
  const gpu = Object.assign(gpuOf(device), { oversubscribes: true });
  const pool = new MemoryPool(device, { backend: "malloc" });
  for (let size = 100 * MiB; size <= GiB; size += 33 * MiB) {
    pool.allocate(size).free();
    assert.ok(gpu.used <= GiB, `${gpu.used} bytes after a request for ${size}`);
  }
  pool.allocate(600 * MiB);
  assert.equal(failure(() => pool.allocate(600 * MiB)).reason, "live-data");
  assert.ok(gpu.used <= GiB);
});

Deno.test("A copy between pinned memory and a GPU needs a stream of that GPU", () => {
  using zero = simulated();
  using one = simulated({}, zero.context.driver);
  const host = new PinnedPool(zero).allocate(8);
  const x = new MemoryPool(one).allocate(8);
  const stream = zero.createStream();
  for (const [to, from] of [[x, host], [host, x]]) {
    assert.throws(
      () => to.copyFrom(from, { stream }),
      /GPU 1 needs a stream of that GPU, not of GPU 0|another Device \(GPU 0\)/,
    );
  }
  host.fill(3);
  x.copyFrom(host, { stream: one.createStream() });
  one.synchronize();
  assertFilled(x, 3);
});

Deno.test("recordStream() ties another Device's buffer to a graph", () => {
  using ours = simulated();
  using theirs = simulated({}, ours.context.driver);
  const pool = new MemoryPool(theirs);
  const x = pool.allocate(MiB);
  const stream = ours.createStream();
  const graph = stream.capture(() => x.recordStream(stream));
  x.free();
  assert.equal(pool.stats().graphBytes, MiB);
  graph.close();
  assert.equal(pool.stats().graphBytes, 0);
});

contractOnce("free(undefined) frees every kind of buffer", ({ newPool, newPinnedPool }) => {
  const pool = newPool();
  const labelled = Object.assign(pool.allocate(8), { label: "x" });
  const parent = pool.allocate(8);
  const kinds = [pool.allocate(8), pool.allocate(0), labelled, parent.subarray(1), parent, pool.allocateShared(8)];
  for (const buffer of [...kinds, pool.allocateResizable(8, { maxByteLength: 8 }), newPinnedPool().allocate(8)]) {
    buffer.free(undefined);
    assert.throws(() => buffer.read(), /Use after free/);
  }
});

Deno.test("A Deno that is too old is told which it needs", () => {
  for (const version of ["1.46.3", "2.2.0", "2.7.5"]) {
    assert.throws(() => checkRuntime(version), /needs Deno 2.7.6 or later, and this is/);
  }
  for (const version of ["2.7.6", "2.10.1+abc", "3.0.0"]) checkRuntime(version);
});
