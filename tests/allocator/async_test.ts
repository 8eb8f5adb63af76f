import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { setTimeout as sleep } from "node:timers/promises";
import { serveScaling } from "../../examples/server.ts";
import { scaleTwin } from "../../examples/scale.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { contract, contractOnce, MiB, NO_GPU, simulated, testUnless } from "../support/contract.ts";

contractOnce("done() and readAsync() return before the work is done, and settle after it", async (env) => {
  const stream = env.device.createStream();
  const pool = env.newPool();
  const x = pool.allocate(8, stream);
  await x.readAsync();
  env.probes.busy(stream);
  x.fill(1);
  const event = stream.record();
  const reading = x.readAsync(new Uint16Array(2), { offset: 4 });
  const done = stream.done();
  x.free();
  pool.allocate(8, stream).fill(2);
  assert.equal(event.query(), false);
  await done;
  assert.equal(event.query(), true);
  assert.deepEqual(await reading, Uint16Array.of(257, 257));
  await event.done();
});

contract("allocateAsync() serves in turn, and lets no small request overtake", async ({ newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const held = [pool.allocate(32 * MiB), pool.allocate(32 * MiB)];
  const served = [];
  const waiting = [64, 8, 8].map((size, i) =>
    pool.allocateAsync(size * MiB).then((b) => {
      served.push(i);
      return b;
    })
  );
  held[0].free();
  await sleep(10);
  assert.deepEqual(served, []);
  held[1].free();
  (await waiting[0]).free();
  await Promise.all(waiting);
  assert.deepEqual(served, [0, 1, 2]);
});

contract("allocateAsync() waits for busy streams without blocking", async ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB" });
  const streams = [device.createStream(), device.createStream()];
  const events = streams.map((stream) => {
    using half = pool.allocate(32 * MiB, stream);
    probes.busy(stream);
    half.fill(1);
    half.recordStream(device.defaultStream);
    return stream.record();
  });
  const whole = pool.allocateAsync(64 * MiB);
  assert.equal(events[0].query(), false);
  assert.equal((await whole).byteLength, 64 * MiB);
});

contractOnce("allocateAsync() honours its signal, and the next in line moves up", async ({ newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const controller = new AbortController();
  const { signal } = controller;
  pool.allocate(32 * MiB);
  const first = pool.allocateAsync(64 * MiB, { signal });
  const second = pool.allocateAsync(8 * MiB);
  controller.abort(new Error("gave up"));
  await assert.rejects(first, /gave up/);
  assert.equal((await second).byteLength, 8 * MiB);
  await assert.rejects(pool.allocateAsync(1, { signal }), /gave up/);
  assert.equal(pool.stats().liveBuffers, 2);
});

contractOnce("allocateAsync() rejects what can never be served", async ({ device, newPool, raw }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  pool.allocate(64 * MiB);
  const [onStream, atClose] = [pool.allocateAsync(1, { stream }), pool.allocateAsync(1)];
  await assert.rejects(pool.allocateAsync(65 * MiB), { name: "OutOfMemoryError", reason: "limit" });
  await assert.rejects(pool.allocateAsync(-1), RangeError);
  await assert.rejects(pool.allocateAsync(1, stream), /options.*not a Stream/);
  await assert.rejects(pool.allocateAsync(1, { signal: {} }), /AbortSignal/);
  stream.close();
  await assert.rejects(onStream, /stream is closed/);
  pool.close();
  await assert.rejects(atClose, /pool was closed/);

  const ballast = raw((driver) => driver.malloc(device.memoryInfo().free - 1024 * MiB));
  await assert.rejects(newPool().allocateAsync(2048 * MiB), { name: "OutOfMemoryError", reason: "other-process" });
  raw((driver) => driver.free(ballast));
});

contractOnce("allocateAsync() is served when a graph lets go", async ({ device, newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  const graph = stream.capture(() => pool.allocate(64 * MiB, stream).free());
  const waiting = pool.allocateAsync(MiB);
  await sleep(10);
  graph.close();
  assert.equal((await waiting).byteLength, MiB);
});

for (const [skip, open] of [[false, () => simulated({ kernels: { scale: scaleTwin } })], [NO_GPU, openDevice]]) {
  const kind = open === openDevice ? "cuda" : "simulated";
  testUnless(skip, `A server answers 200 requests at once under a limit that holds 8 [${kind}]`, async () => {
    using device = open();
    const floats = 65536;
    await using server = serveScaling(device, { limit: 8 * 4 * floats });
    await Promise.all(Array.from({ length: 200 }, async (_, id) => {
      const body = new Float32Array(floats).fill(id);
      const response = await fetch(`${server.url}?factor=3`, { method: "POST", body });
      assert.equal(response.status, 200);
      assert.ok(Buffer.from(await response.arrayBuffer()).equals(new Uint8Array(body.fill(3 * id).buffer)));
    }));
    const { peakReservedBytes, allocations, liveBuffers } = server.pool.stats();
    assert.deepEqual([allocations, liveBuffers, peakReservedBytes <= 8 * 4 * floats], [200, 0, true]);
    const tooLarge = await fetch(server.url, { method: "POST", body: new Float32Array(9 * floats) });
    assert.match(`${tooLarge.status} ${await tooLarge.text()}`, /^413 Out of memory/);
  });
}

contract(
  "allocateAsync() serves one waiter from what the one before left over",
  async ({ device, newPool, probes }) => {
    const pool = newPool({ limit: "64MiB" });
    const [a, b, c] = [0, 1, 2].map(() => device.createStream());
    const whole = pool.allocate(64 * MiB, a);
    const waiting = [pool.allocateAsync(33 * MiB, { stream: b }), pool.allocateAsync(31 * MiB, { stream: c })];
    for (const stream of [a, b]) probes.busy(stream, 20);
    whole.free();
    await Promise.all(waiting);
    assert.equal(pool.stats().requestedBytes, 64 * MiB);
  },
);

Deno.test("allocateAsync() notices room that another pool has made", async () => {
  using device = simulated({ memory: "100MiB" });
  const [pool, other] = [new MemoryPool(device), new MemoryPool(device)];
  pool.allocate(MiB);
  other.allocate(90 * MiB);
  const waiting = pool.allocateAsync(50 * MiB);
  await sleep(20);
  other.close();
  assert.equal((await waiting).byteLength, 50 * MiB);
});
