import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { Timeline } from "../../src/device/timeline.ts";
import { Rows } from "../../src/heap/table.ts";
import {
  ALL_BACKENDS,
  assertFilled,
  contract,
  contractOnce,
  failing,
  KiB,
  MiB,
  simulated,
} from "../support/contract.ts";
import { poolsOf } from "../support/invariants.ts";
import { loadProbes } from "../support/probes.ts";

contract("The memory returns with the last owning handle", ({ newPool }) => {
  const pool = newPool();
  const x = pool.allocate(KiB);
  const [again, part] = [x.retain(), x.subarray(256, 512)];
  const held = part.retain();
  x.fill(3);
  x.free();
  assert.deepEqual([x, part, again, held].map(({ freed }) => freed), [true, true, false, false]);
  assert.throws(() => x.retain(), /Use after free/);
  assert.throws(() => x.free(), /Double free/);
  again.free();
  pool.allocate(KiB).fill(4);
  assertFilled(held, 3);
  assert.deepEqual([held.byteLength, pool.stats().liveBuffers], [256, 2]);
  held.free();
  assert.equal(pool.stats().liveBuffers, 1);
}, ALL_BACKENDS);

contractOnce("A retained resizable buffer follows a resize, and a budget counts until the last handle", (env) => {
  const pool = env.newPool();
  const x = pool.allocateResizable(KiB, { maxByteLength: 8 * MiB });
  const again = x.retain();
  x.resize(4 * MiB);
  x.free();
  assert.equal(again.byteLength, 4 * MiB);
  again.free();
  const budget = pool.budget({ limit: KiB });
  const y = budget.allocate(KiB);
  const held = y.retain();
  y.free();
  assert.equal(budget.tryAllocate(KiB), null);
  held.free();
  const last = budget.allocate(KiB).retain();
  budget.close();
  assert.throws(() => last.fill(0), /its budget was closed/);
  assert.equal(pool.stats().liveBuffers, 0);
});

contractOnce("A function hands a buffer, or a part of one, to its caller's scope", ({ newPool }) => {
  const pool = newPool();
  function layer(byte) {
    using scope = pool.scope();
    scope.allocate(KiB);
    const result = scope.allocate(KiB);
    result.fill(byte);
    return scope.keep(byte % 2 ? result : result.subarray(256));
  }
  {
    using outer = pool.scope();
    for (const byte of [1, 2]) assertFilled(outer.adopt(layer(byte)), byte);
    {
      using inner = pool.scope();
      outer.adopt(inner.allocate(KiB)).fill(3);
    }
    assert.equal(pool.stats().liveBuffers, 3);
    assert.throws(() => outer.adopt({}), /adopt\(\) takes a buffer/);
    assert.throws(() => outer.keep(newPool().allocate(8).subarray(4)), /not in this scope/);
  }
  assert.equal(pool.stats().liveBuffers, 0);
});

contractOnce("onFree is called once, when no handle, work or graph uses the memory", async (env) => {
  const { device, raw, probes } = env;
  const address = raw((driver) => driver.malloc(KiB));
  const [a, b] = [device.createStream(), device.createStream()];
  const { promise, resolve } = Promise.withResolvers();
  let calls = 0;
  const onFree = () => resolve([++calls, b.timeline.idle()]);
  const x = device.wrapMemory(address, KiB, { stream: a, onFree });
  const part = x.subarray(4).retain();
  const graph = a.capture(() => x.fill(1));
  for (const handle of [x, part]) {
    handle.free();
    device.synchronize();
  }
  probes.busy(b, 20);
  graph.launch(b);
  graph.close();
  assert.equal(calls, 0);
  assert.deepEqual(await promise, [1, true]);
  device.wrapMemory(address, KiB, { onFree: () => raw((driver) => driver.free(address, calls++)) });
  assert.throws(() => device.wrapMemory(address, KiB, { onFree: 1 }), /onFree/);
  device.close();
  assert.equal(calls, 2, "closing the device ends the handles that are left");
});

contractOnce("An onFree that is waiting for its work is run before a request fails", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "8MiB" });
  const x = pool.allocate(8 * MiB);
  const wrapper = device.wrapMemory(x.address, KiB, { stream: device.createStream(), onFree: () => x.free() });
  probes.busy(wrapper.stream, 20);
  wrapper.free();
  assert.equal(x.freed, false);
  pool.allocate(8 * MiB);
  assert.equal(x.freed, true);
});

Deno.test("Streams that are closed while busy leave nothing in the release queue [simulated]", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  for (let i = 0; i < 2000; i++) {
    using stream = device.createStream();
    using x = pool.allocate(KiB, stream);
    x.fill(1);
    if (i % 10 === 0) device.synchronize();
  }
  const { releases } = poolsOf(device)[0].memory.cache;
  const { over } = Timeline.prototype;
  let asked = 0;
  Timeline.prototype.over = function (value) {
    asked++;
    return over.call(this, value);
  };
  releases.poll();
  Timeline.prototype.over = over;
  assert.ok(asked < 50, `${asked} streams`);
});

Deno.test("Timing events that are never closed do not pile up [simulated]", () => {
  using device = simulated();
  const stream = device.createStream();
  const { busy } = loadProbes(device);
  for (let i = 0; i < 5000; i++) {
    const start = stream.record({ timing: true });
    busy(stream);
    assert.ok(stream.record({ timing: true }).elapsedSince(start) >= 0);
  }
  assert.ok(device.context.driver.census().events < 10);
});

contractOnce("A staged write whose event fails keeps no pinned block", ({ device, newPool, probes }) => {
  const stream = device.createStream();
  const x = newPool().allocate(KiB, stream);
  device.createStream().record();
  for (const method of ["recordEvent", "createEvent", "copy"]) {
    probes.busy(stream, 20);
    using _ = failing(device, method);
    try {
      x.write(new Uint8Array(KiB));
    } catch (error) {
      assert.match(error.message, /made to fail/);
    }
  }
  device.synchronize();
  const [pool, staging] = poolsOf(device);
  pool.emptyCache();
  assert.equal(staging.memory.reserve.bytes, 0);
});

Deno.test("A pool that was never closed gives its rows back with its device [simulated]", () => {
  const before = Rows.fieldsInUse();
  const device = simulated();
  for (const backend of ["mempool", "expandable"]) {
    const pool = new MemoryPool(device, { backend });
    for (let i = 0; i < 100; i++) pool.allocate(i * 30 * KiB, device.createStream());
  }
  assert.ok(Rows.fieldsInUse() > before);
  device.close();
  assert.equal(Rows.fieldsInUse(), before);
});

contract("Sleep's copy on the host is unpinned by the wake", async ({ device, newPool }) => {
  const pool = newPool();
  pool.allocate(20 * MiB).fill(1);
  await pool.sleep();
  const [core] = poolsOf(device);
  assert.equal(core.stagingBytes, 20 * MiB);
  await pool.wake();
  assert.equal(core.stagingBytes, 0);
}, ["expandable"]);
