import assert from "node:assert/strict";
import { assertFilled, contract, contractOnce, MiB, runProgram } from "../support/contract.ts";
import { busyPool } from "../support/scenario.ts";

contract("Debug mode reports an overrun at either end, with the allocating stack", ({ newPool, raw }) => {
  const pool = newPool({ debug: true });
  for (
    const [bytes, offset, words] of [[100, 100, "past its end, at offset 100"], [MiB, MiB + 255, "past its end"], [
      256,
      -1,
      "before its start, at offset -1",
    ]]
  ) {
    const x = (function makeTensor() {
      return pool.allocate(bytes);
    })();
    x.label = "x";
    assert.equal(x.address % 256, 0);
    raw((driver) => driver.fill(x.address + offset, 0, 1, 0n));
    assert.throws(
      () => x.free(),
      new RegExp(`Overrun: buffer "x" of ${bytes} bytes was written ${words}[^]*at makeTensor .*debug_test`),
    );
  }
  assert.equal(pool.stats().liveBuffers, 0);
});

contract("Debug mode poisons freed memory, and reports a write to it", ({ device, newPool, probes, raw }) => {
  const reports = [];
  const pool = newPool({ debug: { onReport: (report) => reports.push(report) } });
  const x = pool.allocate(1000);
  const { address } = x;
  const seen = new Float32Array(1);
  const stream = device.createStream();
  x.fill(0);
  x.free();
  raw((driver) => driver.download(new Uint8Array(seen.buffer), address, 0n));
  assert.ok(Number.isNaN(seen[0]));
  probes.stampAt.launch({ grid: 1, block: 1, stream }, address + 8, 1, 0, 10_000);
  pool.emptyCache();
  assert.deepEqual(reports.map(({ kind }) => kind), ["write-after-free"]);
  assert.match(reports[0].message, /1000 bytes was written at offset 8[^]*debug_test/);
});

contract("Debug mode finds nothing in a correct program, but for its leaks at close", ({ device, backend }) => {
  const reports = [];
  const pool = busyPool(device, { backend, debug: { onReport: (report) => reports.push(report) } });
  const stream = device.createStream();
  using out = pool.allocate(8, stream);
  using graph = stream.capture(() => {
    using scratch = pool.allocate(8, stream);
    scratch.fill(3);
    out.copyFrom(scratch);
  });
  graph.launch();
  assertFilled(out, 3);
  out.free();
  assert.deepEqual(reports, []);
  pool.close();
  assert.equal(reports.length, 1);
  assert.match(reports[0].message, /^Leak: 8 buffers \(.*"kind 0".*still live at close[^]*at busyPool/);
});

contractOnce("Quarantined memory is given up before a request fails", ({ newPool }) => {
  const pool = newPool({ debug: true, limit: "9MiB" });
  for (let i = 0; i < 4; i++) pool.allocate(8 * MiB).free();
  assert.deepEqual([pool.stats().requestedBytes, pool.stats().pendingBytes], [0, 8 * MiB + 512]);
});

Deno.test("Debug mode reports collected buffers by site, and does not free them", async () => {
  const { stdout, stderr } = await runProgram(
    `import { MemoryPool } from "ROOT/mod.ts"; import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const pool = new MemoryPool(createSimulatedDevice(), { debug: true });
    function forgetful() { for (let i = 0; i < 3; i++) pool.allocate(1024); pool.allocate(1).free(); }
    forgetful();
    for (let i = 0; i < 5; i++) await new Promise((resolve) => setTimeout(resolve, gc()));
    console.log(pool.stats().liveBuffers);`,
    ["--v8-flags=--expose-gc"],
  );
  assert.equal(stdout, "3\n");
  assert.match(stderr, /^gpupool: Leak: 3 buffers \(3.00 KiB\) never freed, and collected. Allocated\n +at forgetful /);
  assert.equal(stderr.match(/Leak/g).length, 1);
});

contractOnce("A scope frees all its buffers even when one reports an overrun", ({ newPool, raw }) => {
  const pool = newPool({ debug: true });
  const scope = pool.scope();
  const [, middle] = [1, 2, 3].map(() => scope.allocate(8));
  raw((driver) => driver.fill(middle.address + 8, 0, 1, 0n));
  assert.throws(() => scope.close(), /Overrun/);
  assert.equal(pool.stats().liveBuffers, 0);
});

contractOnce("A pool closes whole even if the report of its leaks throws", ({ newPool }) => {
  const pool = newPool({ debug: { onReport: ({ kind }) => assert.fail(kind) } });
  pool.allocate(MiB);
  assert.throws(() => pool.close(), /leak/);
  assert.equal(pool.stats().reservedBytes, 0);
});
