// Shared buffers and events within one thread. processes_test.ts and workers_test.ts take them further.
import assert from "node:assert/strict";
import { CudaError, MemoryPool, openDevice } from "../../mod.ts";
import { createSimulatedDevice } from "../../src/entry/testing.ts";
import {
  assertFilled,
  assertNoLeaks,
  contract,
  contractOnce,
  destroyedEvents,
  failure,
  MiB,
  NO_GPU,
  NO_REAL_GPU,
  runProgram,
  simulated,
  testUnless,
} from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { eventually } from "../support/processes.ts";

contract("A token opens the same memory, which outlives its owner's buffer", async ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const owned = pool.allocateShared(3 * MiB + 5, stream);
  owned.fill(1);
  const token = await owned.share();
  const opened = await device.openShared(` ${JSON.parse(JSON.stringify(token))}\n`);
  assert.match(token, /^[a-z][\w.]{40,80}$/);
  assert.equal(await owned.share(), token);
  assert.deepEqual([opened.byteLength, opened.stream], [3 * MiB + 5, device.defaultStream]);
  assertFilled(opened, 1);
  opened.subarray(3 * MiB).fill(2);
  await opened.stream.done();
  assertFilled(owned, 2, { offset: 3 * MiB });

  owned.free();
  pool.emptyCache();
  pool.allocate(4 * MiB).fill(9);
  assertFilled(opened, 1, { byteLength: 3 * MiB });
  await assert.rejects(device.openShared(token), { name: "NotFound", message: /withdrawn/ });
  opened.free();
  assert.throws(() => opened.read(), /Use after free/);
});

contract("A shared buffer counts against the limit in whole pages, and in snapshots", ({ newPool }) => {
  const pool = newPool({ limit: "8MiB" });
  pool.allocate(7 * MiB).free();
  const x = pool.allocateShared(4 * MiB + 1);
  const { requestedBytes } = pool.stats();
  pool.emptyCache();
  assert.deepEqual([requestedBytes, pool.stats().reservedBytes], [4 * MiB + 1, 6 * MiB]);
  assert.deepEqual(pool.snapshot().segments.map(({ address, total_size }) => [address, total_size]), [[
    x.address,
    6 * MiB,
  ]]);
  assert.equal(failure(() => pool.allocateShared(2 * MiB + 1)).reason, "limit");
  x.free();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 0);
});

contractOnce("An opener finds zeros in all of the page, and no neighbour", async ({ device, newPool }) => {
  const pool = newPool({ backend: "expandable" });
  pool.allocate(2 * MiB).fill(7);
  pool.close();
  for (const bytes of [0, 100]) {
    using owned = newPool().allocateShared(bytes);
    using opened = await device.openShared(await owned.share());
    assert.equal(opened.byteLength, bytes);
    assertFilled(device.wrapMemory(opened.address, 2 * MiB), 0);
  }
});

contractOnce("In debug mode the opener has the buffer's bytes, and freeing does not poison them", async (env) => {
  const pool = env.newPool({ debug: true });
  const owned = pool.allocateShared(1000);
  owned.fill(3);
  const opened = await env.device.openShared(await owned.share());
  owned.free();
  assertFilled(opened, 3);
});

contractOnce("A read-only token refuses writes, and the other token does not", async ({ device, newPool }) => {
  const pool = newPool();
  const owned = pool.allocateShared(16);
  const copy = pool.allocate(16);
  const reader = await device.openShared(await owned.share({ readOnly: true }));
  const writes = [(x) => x.fill(1), (x) => x.write(new Uint8Array(4)), (x) => x.copyFrom(copy, { byteLength: 4 })];
  for (const write of writes) {
    for (const target of [reader, reader.subarray(4)]) assert.throws(() => write(target), /shared with readOnly/);
  }
  (await device.openShared(await owned.share())).fill(5);
  copy.copyFrom(reader);
  assertFilled(copy, 5);
});

contractOnce("Each bad token has an error of its own, which keeps the secret", async ({ device, newPool }) => {
  const pool = newPool();
  const owned = pool.allocateShared(8);
  const token = await owned.share();
  const event = device.createSharedEvent();
  const secret = token.slice(-32);
  const elsewhere = token.replace(/\.(sim)?\w+\.(?=\w+\.\w+$)/, device.simulated ? ".1." : ".sim00000000.");
  for (
    const [bad, name, message] of [
      [undefined, "TypeError", /takes a token, which is a string, not undefined/],
      [owned.share(), "TypeError", /await share\(\) first/],
      [structuredClone(owned), "TypeError", /posted to or from a Worker/],
      ["", "TypeError", /"" is malformed/],
      [token.slice(0, -1), "TypeError", /malformed: it is cut off/],
      [token.repeat(10_000), "TypeError", /malformed/],
      [token.replace("gpupool1", "gpupool2"), "TypeError", /of version 2/],
      [event.token, "TypeError", /give it to openSharedEvent\(\)/],
      [elsewhere, "TypeError", /from a (real GPU|simulated device), and this/],
      [token.slice(0, -32) + "0".repeat(32), "NotFound", /withdrawn, or never given out/],
    ]
  ) {
    await assert.rejects(device.openShared(bad), (error) => {
      assert.deepEqual([error.name, error.message.includes(secret.slice(0, 16))], [name, false]);
      assert.match(error.message, message);
      return true;
    });
  }
  assert.throws(() => device.openSharedEvent(token), /give it to openShared\(\)/);
  assert.equal((await device.openShared(token)).byteLength, 8);
  pool.close();
  await assert.rejects(device.openShared(token), /withdrawn/);
});

contractOnce("Misuse of shared buffers is refused, and changes nothing", async ({ device, newPool }) => {
  const pool = newPool({ backend: "expandable" });
  const stream = device.createStream();
  const x = pool.allocateShared(8);
  x.label = "weights";
  assert.throws(() => pool.allocateShared(-1), /size in bytes .* not -1/);
  assert.throws(() => pool.allocateShared(8, { stream }), /pass the stream itself/);
  assert.throws(() => stream.capture(() => pool.allocateShared(8, stream)), /while a graph is being captured/);
  for (const plain of [pool.allocate(8), x.subarray(1)]) await assert.rejects(plain.share(), /from allocateShared\(\)/);
  await assert.rejects(x.share({ readonly: true }), /Unknown option "readonly"/);
  await assert.rejects(x.share({ readOnly: "no" }), /readOnly must be true or false, not "no"/);
  await assert.rejects(pool.sleep(), /Cannot sleep while the buffer "weights" of 8 bytes from allocateShared/);
  assert.deepEqual([pool.asleep, pool.stats().liveBuffers], [false, 2]);
  const sharing = x.share();
  x.free();
  await assert.rejects(sharing, /Use after free/);
  await pool.sleep();
});

contractOnce("A token that is withdrawn while it is being opened gives an error", async ({ device, newPool }) => {
  const owned = newPool().allocateShared(8);
  const opening = device.openShared(await owned.share());
  owned.free();
  await assert.rejects(opening, /withdrawn/);
});

contractOnce("A shared event is closed and withdrawn, and stays out of captures", async ({ device }) => {
  const stream = device.createStream();
  const event = device.createSharedEvent();
  const { token } = event;
  const opened = device.openSharedEvent(token);
  assert.deepEqual([event.token, opened.token, opened.query()], [token, token, true]);
  assert.throws(() => stream.capture(() => event.record(stream)), /record a shared event on a stream that is being/);
  assert.throws(() => stream.capture(() => stream.wait(opened)), /wait for a shared event on a stream that is being/);
  assert.throws(() => stream.record(event), /takes no event/);
  device.openSharedEvent(token).close();
  event.close();
  assert.throws(() => event.record(), /shared event is closed/);
  assert.throws(() => device.openSharedEvent(token), { name: "NotFound", message: /closed the event/ });
  opened.record(stream);
  await opened.done();
});

contractOnce("Shared events that are closed do not pile up, even if the event loop never turns", ({ device }) => {
  using destroyed = destroyedEvents(device);
  for (let i = 0; i < 200; i++) {
    const event = device.createSharedEvent();
    const opened = device.openSharedEvent(event.token);
    for (const each of i % 2 ? [opened, event] : [event, opened]) each.close();
  }
  assert.equal(destroyed.handles.length, 200);
});

Deno.test("A shared event outlasts its owner's device, until the work of all who opened it has run", () => {
  using opener = simulated();
  const { driver } = opener.context;
  const owner = simulated({}, driver);
  const event = owner.createSharedEvent();
  const opened = opener.openSharedEvent(event.token);
  const handle = BigInt(`0x${event.token.split(".").at(-1)}`);
  const ask = () => opener.context.call(() => driver.peekEvent(handle));
  owner.close();
  const stream = opener.createStream();
  loadProbes(opener).busy(stream, 100);
  stream.wait(opened);
  opened.close();
  assert.equal(ask(), true);
  stream.synchronize();
  assert.throws(ask, /not a simulated event/);
});

Deno.test("A new shared event first destroys the closed ones whose work has run since", () => {
  using device = simulated();
  const stream = device.createStream();
  const event = device.createSharedEvent();
  using destroyed = destroyedEvents(device);
  loadProbes(device).busy(stream, 100);
  event.record(stream);
  event.close();
  stream.record().synchronize();
  assert.equal(destroyed.handles.length, 0);
  device.createSharedEvent();
  assert.equal(destroyed.handles.length, 1);
});

for (const last of ["owner", "opener"]) {
  contractOnce(`A shared event is destroyed once after a failure, when its ${last} closes last`, async ({ device }) => {
    const event = device.createSharedEvent();
    const opened = device.openSharedEvent(event.token);
    (last === "owner" ? opened : event).close();
    const { driver } = device.context;
    using destroyed = destroyedEvents(device);
    const { destroyEvent } = driver;
    driver.destroyEvent = () => {
      driver.destroyEvent = destroyEvent;
      throw new CudaError(999, "destroyEvent was made to fail");
    };
    const close = () => (last === "owner" ? event : opened).close();
    if (device.simulated) assert.throws(close, /made to fail/);
    else close();
    await eventually(() => device.synchronize() ?? destroyed.handles.length > 0);
    device.synchronize();
    assert.equal(destroyed.handles.length, 1);
  });
}

testUnless(NO_REAL_GPU, "More shared events than CUDA allows give a clear error, and closing one helps [cuda]", () => {
  using device = openDevice();
  const events = [];
  assert.throws(() => {
    while (events.length < 100_000) events.push(device.createSharedEvent());
  }, /only a few thousand shared events at once/);
  for (let i = 0; i < 10; i++) {
    events.pop().close();
    events.push(device.createSharedEvent());
    assert.match(events.at(-1).token, /^gpupool1/);
  }
});

/** Two devices, as two processes would have them. */
function twoDevices(name, body) {
  Deno.test(`${name} [simulated]`, async () => {
    const first = simulated();
    const { driver } = first.context;
    const second = simulated({}, driver);
    await body(first, second);
    for (const device of [first, second]) device.close();
    assertNoLeaks(driver);
  });
  testUnless(NO_REAL_GPU, `${name} [cuda]`, async () => {
    using first = openDevice();
    using second = openDevice();
    await body(first, second);
  });
}

twoDevices("share() waits for the work on every stream that has used the buffer", async (owner, opener) => {
  const [own, other] = [owner.createStream(), owner.createStream()];
  const { busy } = loadProbes(owner);
  const x = new MemoryPool(owner).allocateShared(512, own);
  x.recordStream(other);
  for (const [i, stream] of [own, other].entries()) {
    busy(stream, 50);
    x.fill(4 + i, { stream });
    assertFilled(await opener.openShared(await x.share(), { stream: opener.createStream() }), 4 + i);
  }
});

twoDevices("A shared event orders one side's stream after the other's, again and again", async (owner, opener) => {
  const producer = owner.createStream();
  const consumer = opener.createStream();
  const { busy } = loadProbes(owner);
  const x = new MemoryPool(owner).allocateShared(256, producer);
  const written = owner.createSharedEvent();
  const y = await opener.openShared(await x.share(), { stream: consumer });
  const seen = opener.openSharedEvent(written.token);
  for (let round = 1; round <= 3; round++) {
    busy(producer, 30);
    x.fill(round);
    written.record(producer);
    assert.equal(seen.query(), false);
    consumer.wait(seen);
    assertFilled(y, round);
  }
});

twoDevices(
  "A freed import stays mapped for its queued work and graphs, and then goes by itself",
  async (owner, opener) => {
    const stream = opener.createStream();
    const { busy } = loadProbes(opener);
    const out = new MemoryPool(opener).allocate(256, stream);
    const pool = new MemoryPool(owner);
    const x = pool.allocateShared(512 * MiB);
    const free = () => owner.memoryInfo().free;
    x.fill(6);
    const y = await opener.openShared(await x.share(), { stream });
    const before = free();
    const graph = stream.capture(() => out.copyFrom(y, { byteLength: 256 }));
    pool.close();
    y.free();
    await new Promise((resolve) => setTimeout(resolve, 30));
    busy(stream, 50);
    graph.launch();
    graph.close();
    assert.ok(free() < before + 256 * MiB);
    assertFilled(out, 6);
    await eventually(() => free() > before + 256 * MiB);
  },
);

Deno.test("A kernel that writes to read-only memory faults, as on a GPU [simulated]", async () => {
  using device = simulated();
  const reader = await device.openShared(await new MemoryPool(device).allocateShared(4).share({ readOnly: true }));
  loadProbes(device).stamp.launch({ grid: 1, block: 1 }, reader, 1, 0, 0);
  assert.throws(() => device.synchronize(), { code: 700, message: /read-only/ });
});

Deno.test("Opening needs no room, and the last free() on an idle stream gives the memory back at once [simulated]", async () => {
  using device = simulated({ memory: "8MiB" });
  const x = new MemoryPool(device).allocateShared(8 * MiB);
  const opened = await device.openShared(await x.share());
  x.free();
  assert.deepEqual([opened.byteLength, device.memoryInfo().free], [8 * MiB, 0]);
  opened.free();
  assert.equal(device.memoryInfo().free, 8 * MiB);
});

Deno.test("Simulated devices share with no permission, but not beyond their thread", async () => {
  using device = createSimulatedDevice();
  const theirs = await new MemoryPool(device).allocateShared(1).share();
  const { stdout, stderr } = await runProgram(
    `import { MemoryPool } from "ROOT/mod.ts"; import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const x = new MemoryPool(createSimulatedDevice()).allocateShared(1), other = createSimulatedDevice();
    x.fill(8);
    const y = await other.openShared(await x.share());
    console.log(y.read()[0], await other.openShared("${theirs}").catch((error) => error.message));
    y.free();`,
    [],
  );
  assert.match(stdout, /^8 .*simulated device in another process or Worker/, stderr);
});

testUnless(NO_GPU, "A token for another GPU is refused, and names both [cuda]", async () => {
  using device = openDevice();
  using pool = new MemoryPool(device);
  using other = openDevice();
  const token = await pool.allocateShared(8).share();
  const event = device.createSharedEvent().token;
  const { driver } = other.context;
  driver.deviceUuid = () => "0123456789".padEnd(32, "0");
  try {
    const message = /token is for GPU-[\da-f]{8}…, but this device \(GPU 0\) is GPU-01234567…/;
    await assert.rejects(other.openShared(token), message);
    assert.throws(() => other.openSharedEvent(event), message);
  } finally {
    delete driver.deviceUuid;
  }
});

Deno.test("A shared or resizable buffer that finds no room gives its addresses back [simulated]", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: "8MiB" });
  const { driver } = device.context;
  pool.allocate(6 * MiB);
  const before = driver.census().ranges;
  failure(() => pool.allocateShared(4 * MiB));
  failure(() => pool.allocateResizable(4 * MiB, { maxByteLength: 8 * MiB }));
  assert.equal(driver.census().ranges, before);
});
