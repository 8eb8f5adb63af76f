import assert from "node:assert/strict";
import { assertFilled, contractOnce, driverCalls, extent, MiB, overlaps } from "../support/contract.ts";
import { poolsOf } from "../support/invariants.ts";

contractOnce("Pinned buffers carry data to the GPU and back without blocking", async (env) => {
  const stream = env.device.createStream();
  const pinned = env.newPinnedPool();
  const x = env.newPool().allocate(16, stream);
  const [up, down] = [pinned.allocate(16), pinned.allocate(16)];
  up.view(Float32Array).set([1, 2, 3, 4]);
  env.probes.busy(stream);
  const busy = stream.record();
  x.copyFrom(up);
  down.copyFrom(x);
  assert.equal(busy.query(), false);
  assert.deepEqual(await down.readAsync(new Float32Array(4)), Float32Array.of(1, 2, 3, 4));
  x.fill(0, { byteLength: 8 });
  await x.readAsync(up.view(Float32Array).subarray(1));
  assert.deepEqual([...up.view(Float32Array)], [1, 0, 0, 3]);
});

contractOnce("A pinned block is not reused while a copy may read it", ({ device, newPool, newPinnedPool, probes }) => {
  const stream = device.createStream();
  const x = newPool().allocate(MiB, stream);
  for (const limit of [undefined, MiB]) {
    const pinned = newPinnedPool({ limit });
    const first = pinned.allocate(MiB, stream);
    const was = extent(first);
    first.view().fill(1);
    probes.busy(stream, 50);
    x.copyFrom(first);
    first.free();
    const second = pinned.allocate(MiB, stream);
    assert.equal(overlaps(second, was), limit !== undefined);
    second.view().fill(2);
    assertFilled(x, 1);
  }
});

contractOnce("Host-side writes wait for a pinned buffer's copies", ({ device, newPool, newPinnedPool, probes }) => {
  const stream = device.createStream();
  const x = newPool().allocate(8, stream);
  const host = newPinnedPool().allocate(8);
  host.fill(1);
  probes.busy(stream, 20);
  x.copyFrom(host);
  host.write(new Uint8Array(8).fill(2));
  assertFilled(x, 1);
  assertFilled(host, 2);
});

contractOnce("Pinned sizes are not rounded to powers of two, and a hit is free", ({ device, newPinnedPool }) => {
  const pinned = newPinnedPool();
  pinned.allocate(17 * MiB).free();
  assert.equal(pinned.stats().reservedBytes, 17 * MiB);
  assert.deepEqual(driverCalls(device, () => pinned.allocate(17 * MiB).free()), []);
  assert.throws(() => newPinnedPool({ backend: "malloc" }), /"backend"/);
  assert.throws(() => newPinnedPool({ limit: "50%" }), /"50%"/);
  assert.throws(() => pinned.allocate(6).view(Float32Array), /no multiple of 4/);
  assert.throws(() => pinned.allocate(8).view("f32"), /typed array class/);
});

contractOnce("Stale views are empty, or keep memory that no one else gets", ({ newPinnedPool, raw }) => {
  const pinned = newPinnedPool();
  const [freed, live, moved] = [0, 1, 2].map(() => pinned.allocate(4 * MiB));
  const views = [freed.view(), live.view(Float64Array).subarray(8)];
  const was = extent(moved);
  const escaped = new Uint8Array(structuredClone(moved.view().buffer, { transfer: [moved.view().buffer] }));
  freed.free();
  moved.free();
  assert.equal(views[0].length, 0);
  for (let i = 0; i < 3; i++) assert.ok(!overlaps(pinned.allocate(4 * MiB), was));
  pinned.close();
  assert.deepEqual(views.map((view) => view.length), [0, 0]);
  assert.equal(escaped.fill(7).at(-1), 7);
  raw((driver) => driver.hostFree(was.address));
});

contractOnce(
  "Host access to a pinned buffer waits for the runs of an open graph",
  ({ device, newPool, newPinnedPool, probes }) => {
    const stream = device.createStream();
    const pinned = newPinnedPool();
    const x = newPool().allocate(8, stream);
    const [input, output] = [pinned.allocate(8, stream), pinned.allocate(8, stream)];
    const graph = stream.capture(() => {
      probes.busy(stream, 20);
      x.copyFrom(input);
      output.copyFrom(x);
    });
    input.fill(7);
    graph.launch();
    input.fill(9);
    assertFilled(output, 7);
    graph.launch();
    assertFilled(output, 9);
  },
);

contractOnce(
  "Sizes that creep upwards do not lock memory for each step",
  async ({ device, newPool, newPinnedPool }) => {
    const pinned = newPinnedPool();
    const x = newPool().allocate(20 * MiB);
    for (let bytes = MiB; bytes <= 20 * MiB; bytes += MiB / 4) {
      pinned.allocate(bytes).free();
      await x.readAsync(undefined, { byteLength: bytes });
    }
    const reserves = poolsOf(device).map(({ memory }) => memory.reserve.bytes / MiB);
    assert.equal(reserves.length, 3, "the last is readAsync's");
    assert.ok(reserves.every((size) => size <= 5 * 20), `${reserves}`);
  },
);
