import assert from "node:assert/strict";
import { assertFilled, contract, contractOnce, MiB } from "../support/contract.ts";

contract("Buffers write, read, fill and copy at offsets", ({ newPool }) => {
  const pool = newPool();
  const a = pool.allocate(8);
  const b = pool.allocate(8);
  a.fill(9);
  a.write(Uint8Array.of(0, 1, 2, 3).subarray(1), { offset: 2 });
  a.fill(7, { offset: 6, byteLength: 1 });
  assert.deepEqual(a.read(), Uint8Array.of(9, 9, 1, 2, 3, 9, 7, 9));
  b.fill(0);
  b.copyFrom(a, { offset: 1, sourceOffset: 2, byteLength: 3 });
  b.copyFrom(b, { offset: 5, sourceOffset: 1, byteLength: 2 });
  assert.deepEqual(b.read(undefined, { offset: 1 }), Uint8Array.of(1, 2, 3, 0, 1, 2, 0));
  b.write(Float32Array.of(1.5, -2).buffer);
  const into = new Float32Array(3);
  b.read(into.subarray(1));
  assert.deepEqual(into, Float32Array.of(0, 1.5, -2));
  assert.equal(b.read(new DataView(new SharedArrayBuffer(4)), { offset: 4 }).getFloat32(0, true), -2);
});

contractOnce("write() keeps stream order and lets go of its data, without waiting for small ones", (env) => {
  const stream = env.device.createStream();
  const pool = env.newPool();
  for (const bytes of [1000, 9 * MiB]) {
    const buffer = pool.allocate(bytes, stream);
    const data = new Uint8Array(bytes).fill(4);
    env.probes.busy(stream);
    const busy = stream.record();
    buffer.fill(1);
    buffer.write(data);
    assert.equal(busy.query(), bytes > 4 * MiB);
    data.fill(0);
    assertFilled(buffer, 4);
  }
});

contractOnce("Transfers out of bounds or with bad arguments throw, and change nothing", ({ device, newPool }) => {
  const pool = newPool();
  const x = pool.allocate(16);
  const big = pool.allocate(32);
  const detached = new Uint8Array(4);
  detached.buffer.transfer();
  x.fill(6);
  for (
    const [use, name, message] of [
      [() => x.write(new Uint8Array(17)), "RangeError", /write 17 bytes at offset 0: the buffer has 16/],
      [() => x.write(new Uint8Array(1), { offset: 16 }), "RangeError", /offset 16/],
      [() => x.write([1, 2]), "TypeError", /typed array.*\[1,2\]/],
      [() => x.write(detached), "TypeError", /detached/],
      [() => x.write(new Uint8Array(1), { ofset: 1 }), "TypeError", /"ofset"/],
      [() => x.write(new Uint8Array(1), 4), "TypeError", /options.*not 4/],
      [() => x.write(new Uint8Array(1), device.defaultStream), "TypeError", /options.*not a Stream/],
      [() => x.read(new Float32Array(5)), "RangeError", /read 20 bytes/],
      [() => x.read(new Uint8Array(2), { byteLength: 4 }), "RangeError", /into a target of 2/],
      [() => x.read(undefined, { offset: 17 }), "RangeError", /offset 17/],
      [() => x.read(undefined, { offset: -1 }), "RangeError", /offset.*-1/],
      [() => x.fill(256), "RangeError", /0 to 255, .* not 256/],
      [() => x.fill(1, { byteLength: 17 }), "RangeError", /fill 17/],
      [() => x.fill(1, { offset: NaN }), "RangeError", /NaN/],
      [() => x.copyFrom(big), "RangeError", /copy 32 bytes/],
      [() => big.copyFrom(x, { sourceOffset: 8, byteLength: 9 }), "RangeError", /sourceOffset 8/],
      [() => x.copyFrom(x, { offset: 2, byteLength: 4 }), "RangeError", /overlap/],
      [() => x.copyFrom(new Uint8Array(1)), "TypeError", /write\(\) takes typed arrays/],
    ]
  ) assert.throws(use, { name, message });
  assertFilled(x, 6);
});

contractOnce("Every use after free throws", async ({ device, newPool, probes }) => {
  const pool = newPool();
  const x = pool.allocate(16);
  const y = pool.allocate(16);
  const error = { name: "TypeError", message: /Use after free/ };
  assert.ok(x.pointer);
  x.free();
  for (
    const use of [
      () => x.address,
      () => x.pointer,
      () => x.read(),
      () => x.write(new Uint8Array(1)),
      () => x.fill(0),
      () => x.copyFrom(y),
      () => y.copyFrom(x),
      () => x.recordStream(device.defaultStream),
      () => probes.stamp.launch({ grid: 1, block: 1 }, x, 1, 0, 0),
    ]
  ) assert.throws(use, error);
  await assert.rejects(x.readAsync(), error);
  assert.equal(Deno.inspect(x), "DeviceBuffer { 16 bytes, freed }");
});

contractOnce(
  "Calls in the shape of another library's are refused by name",
  async ({ device, newPool, newPinnedPool }) => {
    for (const waitable of [device.defaultStream, device.defaultStream.record()]) {
      await assert.rejects(waitable.done({ signal: AbortSignal.abort() }), /takes no options/);
    }
    const pool = newPool();
    const stream = device.createStream();
    const x = pool.allocate(8);
    const host = newPinnedPool().allocate(8);
    const freed = Object.assign(pool.allocate(8), { label: "weights" });
    freed.free();
    for (
      const [use, message] of [
        [() => pool.allocate(8, { stream }), /pass the stream itself/],
        [() => x.free(stream), /free\(\) takes no stream/],
        [() => host.free(stream), /free\(\) takes no stream/],
        [() => pool.scope(() => {}), /Expected a Stream, not a function/],
        [() => device.createStream({ priority: 1 }), /no flags or priority/],
        [() => pool.snapshot("memory.json"), /no path.*"memory.json"/],
        [() => stream.record({ enableTiming: true }), /"enableTiming" for record\(\); it takes timing/],
        [() => x.read(Float32Array), /not the class Float32Array/],
        [() => host.view(Float32Array, 4), /only a class.*also given 4/],
        [() => host.view(new Float32Array(2)), /typed array class, not a Float32Array/],
        [() => freed.fill(0), /Use after free: the buffer "weights" of 8 bytes/],
      ]
    ) assert.throws(use, { name: "TypeError", message });
  },
);

contractOnce("A scope's stream is the default for its buffers", ({ device, newPool }) => {
  const stream = device.createStream();
  using scope = newPool().scope(stream);
  assert.equal(scope.allocate(8).stream, stream);
  assert.equal(scope.allocate(8, device.defaultStream).stream, device.defaultStream);
});

contractOnce("A fill repeats a value of two or four bytes, at any offset", ({ newPool, newPinnedPool }) => {
  for (const pool of [newPool(), newPinnedPool()]) {
    const x = pool.allocate(200_012);
    for (
      const [value, offset] of [[Float32Array.of(1.5), 0], [Uint32Array.of(0x01020304), 3], [Int16Array.of(-2), 16]]
    ) {
      x.fill(9);
      x.fill(value, { offset, byteLength: 199_992 });
      const read = x.read(new value.constructor(199_992 / value.byteLength), { offset });
      assert.deepEqual(new Set(read), new Set(value));
      assertFilled(x, 9, { offset: offset + 199_992 });
    }
    assert.throws(() => x.fill(Float32Array.of(1), { byteLength: 6 }), /6 bytes with a value of 4/);
    assert.throws(() => x.fill(Float64Array.of(1)), /1, 2 or 4 bytes, not 8/);
    assert.throws(() => x.fill(1.5), /as in Float32Array.of\(1.5\), not 1.5/);
  }
});
