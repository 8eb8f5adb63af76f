import assert from "node:assert/strict";
import { ALL_BACKENDS, assertFilled, contract, contractOnce, extent, MiB, overlaps } from "../support/contract.ts";

contract("A subarray reads, writes, fills and copies only its own bytes", async ({ newPool }) => {
  const pool = newPool();
  const whole = pool.allocate(16);
  const part = whole.subarray(4, 12);
  const inner = part.subarray(2);
  assert.deepEqual([part.byteLength, inner.byteLength, inner.address - whole.address], [8, 6, 6]);
  assert.equal(Deno.UnsafePointer.value(inner.pointer), BigInt(inner.address));
  whole.fill(0);
  part.fill(1);
  inner.write(Uint8Array.of(2, 3), { offset: 1 });
  whole.subarray(13).copyFrom(inner, { sourceOffset: 1, byteLength: 2, offset: 1 });
  assert.deepEqual([...whole.read()], [0, 0, 0, 0, 1, 1, 1, 2, 3, 1, 1, 1, 0, 0, 2, 3]);
  assert.deepEqual([...await inner.readAsync(undefined, { offset: 2 })], [3, 1, 1, 1]);
  assert.throws(() => part.write(new Uint8Array(9)), /9 bytes at offset 0: the buffer has 8/);
  assert.throws(() => part.fill(0, { offset: -1 }), RangeError);
  assert.throws(() => whole.subarray(6).copyFrom(part), /overlap/);
  assert.deepEqual([pool.stats().liveBuffers, pool.stats().allocations], [1, 1]);
}, ALL_BACKENDS);

contractOnce("A subarray's bounds are checked", ({ newPool }) => {
  const whole = newPool().allocate(16);
  for (const bounds of [[-1], [17], [4, 3], [0, 17], [0.5], [NaN]]) {
    assert.throws(() => whole.subarray(...bounds), {
      name: "RangeError",
      message: new RegExp(`not ${bounds.at(-1)}$`),
    });
  }
  for (const bounds of [[], ["4"], [0, null]]) assert.throws(() => whole.subarray(...bounds), TypeError);
  const empty = whole.subarray(16);
  assert.deepEqual([empty.byteLength, empty.address, empty.pointer], [0, 0, null]);
});

contractOnce("Freeing a subarray ends only that, and it dies with its parent", ({ newPool }) => {
  const pool = newPool();
  const whole = pool.allocate(1024);
  const [a, b] = [whole.subarray(0, 8), whole.subarray(8)];
  const inner = a.subarray(1).subarray(1);
  a.label = "bias";
  a.free();
  assert.throws(() => a.read(), /Use after free: the subarray "bias" of 8 bytes/);
  assert.throws(() => a.free(), /Double free/);
  assert.throws(() => inner.address, /the parent of this subarray of 6 bytes was freed/);
  b.fill(3);
  assertFilled(whole, 3, { offset: 8 });
  whole.free();
  for (const use of [() => b.fill(0), () => b.subarray(0), () => whole.subarray(0)]) {
    assert.throws(use, /Use after free/);
  }
  b[Symbol.dispose]();
  b.free();
  assert.equal(pool.stats().liveBuffers, 0);
});

contract(
  "A kernel that is given a subarray on another stream keeps the parent from reuse",
  ({ device, newPool, probes }) => {
    const pool = newPool();
    const [a, b] = [device.createStream(), device.createStream()];
    const whole = pool.allocate(2 * MiB, a);
    const place = extent(whole);
    const result = pool.allocate(4, b);
    const part = whole.subarray(MiB);
    probes.busy(b, 30);
    probes.stamp.launch({ grid: 1, block: 1, stream: b }, part, 1, 77, 0);
    result.copyFrom(part, { byteLength: 4 });
    whole.free();
    assert.ok(!overlaps(pool.allocate(2 * MiB, a), place));
    assert.equal(result.read(new Uint32Array(1))[0], 77);
  },
);

contract("A graph that uses a subarray holds the parent", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const weights = pool.allocate(2 * MiB, stream);
  const bias = weights.subarray(MiB, MiB + 256);
  const output = pool.allocate(256, stream);
  weights.fill(4);
  const graph = stream.capture(() => output.copyFrom(bias));
  weights.free();
  pool.allocate(2 * MiB, stream).fill(5);
  graph.launch();
  assertFilled(output, 4);
  assert.equal(pool.stats().graphBytes, 2 * MiB);
});

contractOnce("A subarray of pinned memory is pinned, and can be viewed", async ({ newPool, newPinnedPool }) => {
  const host = newPinnedPool().allocate(32);
  const part = host.subarray(8, 24);
  const onGpu = newPool().allocate(16);
  host.view().fill(0);
  const floats = part.view(Float32Array);
  floats.set([1, 2, 3, 4]);
  assert.deepEqual([...host.view(Float32Array)], [0, 0, 1, 2, 3, 4, 0, 0]);
  onGpu.copyFrom(part);
  await onGpu.subarray(8).readAsync(host.subarray(24).view());
  assert.deepEqual([...host.view(Float32Array).subarray(6)], [3, 4]);
  assert.equal(part.view(DataView).byteLength, 16);
  assert.throws(() => host.subarray(2, 6).view(Float32Array), /from 2 as Float32Array: that is no multiple of 4/);
  host.free();
  assert.equal(floats.length, 0);
});

contractOnce("In debug mode, a kernel that runs past a subarray at the end is caught", ({ newPool, probes }) => {
  const whole = newPool({ debug: true }).allocate(1024);
  probes.stamp.launch({ grid: 1, block: 1 }, whole.subarray(1020), 2, 1, 0);
  assert.throws(() => whole.free(), /past its end, at offset 1024/);
});
