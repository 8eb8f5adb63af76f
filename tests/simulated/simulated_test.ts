import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { createSimulatedDevice } from "../../src/entry/testing.ts";
import { GiB, runProgram, simulated } from "../support/contract.ts";
import { PTX } from "../support/probe.ptx.ts";
import { loadProbes } from "../support/probes.ts";

Deno.test("A simulated device needs no permission, and little host memory for a huge buffer", async () => {
  const { stdout, stderr } = await runProgram(
    `import { MemoryPool } from "ROOT/mod.ts";
    import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const pool = new MemoryPool(createSimulatedDevice({ memory: "1TiB" }));
    const x = pool.allocate(400 * 2 ** 30), offset = 399 * 2 ** 30;
    x.fill(1, { byteLength: 2 ** 32 });
    x.write(Uint8Array.of(5), { offset });
    console.log(x.read(new Uint8Array(1), { offset })[0], Deno.memoryUsage().rss < 2 ** 28);`,
    [],
  );
  assert.equal(stdout + stderr, "5 true\n");
});

Deno.test("Simulated work runs only when waited for, in an order drawn from the seed", () => {
  function order(seed) {
    const ran = [];
    using device = createSimulatedDevice({ seed, kernels: { spin: (_, id) => ran.push(id) } });
    const spin = device.loadModule(PTX).kernel("spin", ["u32"]);
    const streams = [0, 1, 2].map(() => device.createStream());
    for (let id = 0; id < 30; id++) spin.launch({ grid: 1, block: 1, stream: streams[id % 3] }, id);
    assert.deepEqual(ran, []);
    streams[0].synchronize();
    assert.deepEqual(ran.splice(0), [0, 3, 6, 9, 12, 15, 18, 21, 24, 27]);
    device.synchronize();
    assert.deepEqual(ran.filter((id) => id % 3 === 1), [1, 4, 7, 10, 13, 16, 19, 22, 25, 28]);
    return `${ran}`;
  }
  assert.equal(order(1), order(1));
  assert.ok(new Set([1, 2, 3, 4, 5, 6].map(order)).size > 2);
});

Deno.test("A simulated device faults on memory that is not allocated", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const x = pool.allocate(GiB);
  const { address } = x;
  x.free();
  pool.emptyCache();
  loadProbes(device).stampAt.launch({ grid: 1, block: 1 }, address, 1, 0, 0);
  assert.throws(() => device.synchronize(), {
    name: "CudaError",
    code: 700,
    message: new RegExp(address.toString(16)),
  });
});

Deno.test("A simulated device asks for a missing twin, and refuses bad options", () => {
  using device = createSimulatedDevice();
  assert.throws(() => device.loadModule(PTX).kernel("spin", ["u32"]), /kernels: \{ spin \}/);
  assert.throws(() => createSimulatedDevice({ memroy: 1 }), /"memroy"/);
  assert.throws(() => createSimulatedDevice({ memory: "50%" }), /"50%"/);
  assert.throws(() => createSimulatedDevice({ seed: 0.5 }), /seed.*0.5/);
});

Deno.test("A twin that misuses its launch is told how", () => {
  for (
    const [spin, message] of [
      [(gpu) => gpu.read(undefined, new Uint8Array(1)), /address for read\(\) must be a number, not undefined/],
      [(gpu) => gpu.write(256.5, new Uint8Array(1)), /address for write\(\).*not 256.5/],
      [(gpu) => gpu.read(256, Float32Array), /typed array, not the class Float32Array/],
      [(gpu) => gpu.write(256, [1, 2]), /typed array, not \[1,2\]/],
      [() => Promise.reject(new Error()), /"spin" must be synchronous, but it returned a promise/],
    ]
  ) {
    using device = createSimulatedDevice({ kernels: { spin } });
    device.loadModule(PTX).kernel("spin", ["u32"]).launch({ grid: 1, block: 1 }, 0);
    assert.throws(() => device.synchronize(), message);
  }
});

Deno.test("The simulated driver enforces CUDA's capture rules", () => {
  const forbidden = [
    [900, (d, { stream }) => d.syncStream(stream)],
    [900, (d, { stream }) => d.streamIdle(stream)],
    [905, (d, { stream, outside }) => d.waitEvent(stream, outside)],
    [906, (d) => d.streamIdle(0n)],
    [907, (d, { inside }) => d.eventDone(inside)],
  ];
  for (const [code, action] of forbidden) {
    using device = simulated();
    device.context.call((d) => {
      const stream = d.createStream(true);
      const inside = d.createEvent();
      const outside = d.createEvent();
      d.recordEvent(outside, 0n);
      d.beginCapture(stream);
      d.recordEvent(inside, stream);
      assert.throws(() => d.synchronize(), { code: 900 });
      assert.throws(() => action(d, { stream, inside, outside }), { code });
      assert.throws(() => d.endCapture(stream), { code: 901 });
    });
  }
});

Deno.test("A twin gets every bit of a 64-bit argument", () => {
  let seen;
  using device = simulated({ kernels: { wide: (_gpu, ...args) => seen = args } });
  const wide = device.loadModule(".version 8.0\n.entry wide(.param .u64 a, .param .s64 b) {}").kernel("wide", [
    "u64",
    "i64",
  ]);
  wide.launch({ grid: 1, block: 1 }, 0x9e3779b97f4a7c15n, -3);
  device.synchronize();
  assert.deepEqual(seen, [0x9e3779b97f4a7c15n, -3n]);
});
