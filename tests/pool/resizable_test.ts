import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";
import {
  assertFilled,
  contract,
  contractOnce,
  driverCalls,
  failure,
  GiB,
  MiB,
  simulated,
} from "../support/contract.ts";

const at = (offset) => ({ offset, byteLength: 256 });

contract("A resizable buffer reaches 1,000 MiB under a limit of 1 GiB, where it is", ({ device, newPool }) => {
  const pool = newPool({ limit: "1GiB" });
  const stream = device.createStream();
  pool.allocate(900 * MiB, stream).free();
  const cache = pool.allocateResizable(0, { maxByteLength: 4 * GiB, stream });
  const { address } = cache;
  for (let i = 0; i < 100; i++) {
    cache.resize((i + 1) * 10 * MiB);
    cache.fill(i, at(i * 10 * MiB));
  }
  assert.deepEqual([cache.address, cache.byteLength, cache.maxByteLength], [address, 1000 * MiB, 4 * GiB]);
  const error = failure(() => cache.resize(1030 * MiB));
  assert.deepEqual([error.reason, error.requestedBytes, cache.byteLength], ["limit", 30 * MiB, 1000 * MiB]);
  for (const i of [0, 50, 99]) assertFilled(cache, i, at(i * 10 * MiB));
  assert.deepEqual([pool.stats().allocatedBytes, pool.stats().allocations], [1000 * MiB, 2]);
});

contract("Only the pages in use count as reserved", ({ newPool }) => {
  const pool = newPool();
  const x = pool.allocateResizable(0, { maxByteLength: 64 * GiB });
  for (
    const [bytes, reserved] of [[0, 0], [1, 2], [2 * MiB, 2], [2 * MiB + 1, 4], [200 * MiB, 200], [3 * MiB, 4], [0, 0]]
  ) {
    x.resize(bytes);
    const { requestedBytes, reservedBytes, large, driver } = pool.stats();
    assert.deepEqual([requestedBytes, large.requestedBytes, reservedBytes / MiB], [bytes, bytes, reserved]);
    assert.equal(driver?.reservedBytes ?? reservedBytes, reservedBytes);
  }
  x.resize(5 * MiB);
  x.free();
  assert.deepEqual([pool.stats().reservedBytes, pool.stats().liveBuffers], [0, 0]);
});

Deno.test("Growing costs the same calls at any size, and shrinking leaves at most a sixty-fourth too much", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const x = pool.allocateResizable(2 * MiB, { maxByteLength: 16 * GiB });
  const step = () => driverCalls(device, () => x.resize(x.byteLength + 2 * MiB));
  const early = step();
  assert.ok(driverCalls(device, () => x.resize(8 * GiB)).length < 1500);
  assert.deepEqual(step(), early);
  assert.deepEqual(driverCalls(device, () => [x.resize(x.byteLength + 1)]), early);
  assert.deepEqual(driverCalls(device, () => x.resize(x.byteLength + 1)), []);
  x.resize(4 * GiB + 1);
  assert.ok(pool.stats().reservedBytes <= 4 * GiB * 65 / 64);
});

contract("Shrinking and freeing wait, in stream order, for work that uses the tail", ({ device, newPool, probes }) => {
  for (const ending of ["shrink", "regrow", "free"]) {
    using pool = newPool();
    using own = device.createStream();
    using other = device.createStream();
    const x = pool.allocateResizable(8 * MiB, { maxByteLength: GiB, stream: own });
    const copy = pool.allocate(256, other);
    x.fill(3, at(7 * MiB));
    other.wait(own.record());
    probes.busy(other, 60);
    copy.copyFrom(x, { sourceOffset: 7 * MiB, byteLength: 256 });
    const calls = driverCalls(device, () => ending === "free" ? x.free() : x.resize(MiB));
    assert.deepEqual(calls.filter((name) => /^(sync|unmap)/.test(name)), []);
    assert.equal(pool.stats().pendingBytes, (ending === "free" ? 8 : 6) * MiB);
    if (ending === "regrow") {
      x.resize(8 * MiB);
      x.fill(4, at(7 * MiB));
      assertFilled(x, 4, at(7 * MiB));
    }
    assertFilled(copy, 3);
    device.synchronize();
    assert.equal(pool.stats().pendingBytes, 0);
    copy.free();
    pool.emptyCache();
    assert.equal(pool.stats().reservedBytes / MiB, { shrink: 2, regrow: 8, free: 0 }[ending]);
  }
});

contract("A request waits for a tail that is on its way back", async ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  const x = pool.allocateResizable(0, { maxByteLength: GiB, stream });
  for (const allocate of [(bytes) => pool.allocate(bytes), (bytes) => pool.allocateAsync(bytes)]) {
    x.resize(60 * MiB);
    probes.busy(stream, 20);
    x.resize(MiB);
    (await allocate(60 * MiB)).free();
  }
  x.resize(60 * MiB);
  const waiting = pool.allocateAsync(40 * MiB);
  await new Promise((resolve) => setTimeout(resolve, 5));
  x.resize(20 * MiB);
  assert.equal((await waiting).byteLength, 40 * MiB);
});

contract("A graph stays valid while its buffer grows, and forbids shrinking", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const output = pool.allocate(256, stream);
  const x = pool.allocateResizable(MiB, { maxByteLength: GiB, stream });
  x.label = "keys";
  const graph = stream.capture(() => {
    x.resize(3 * MiB);
    output.copyFrom(x.subarray(2 * MiB, 2 * MiB + 256));
    assert.throws(() => x.resize(0), /being captured/);
  });
  x.resize(300 * MiB);
  x.fill(6, at(2 * MiB));
  graph.launch();
  assert.throws(() => x.resize(200 * MiB), { name: "TypeError", message: /"keys".*an open graph uses it/ });
  graph.close();
  x.resize(0);
  assertFilled(output, 6);
});

contractOnce("Misuse of a resizable buffer is named, and changes nothing", ({ device, newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  const open = (...args) => () => pool.allocateResizable(...args);
  assert.throws(open(8), /options of allocateResizable\(\)/);
  assert.throws(open(8, {}), /maxByteLength must be a number .* not undefined/);
  assert.throws(open(8, { maxByteLength: 7 }), /8 bytes with a maxByteLength of 7/);
  assert.throws(open(8, { maxByteLength: 2 ** 50 }), /maxByteLength must be a whole number/);
  assert.throws(open(8, { maxByteLength: 8, steam: stream }), /Unknown option "steam"/);
  assert.equal(failure(open(GiB, { maxByteLength: GiB })).reason, "limit");
  const x = pool.allocateResizable(1000, { maxByteLength: 4 * MiB, stream });
  const tail = x.subarray(900);
  assert.throws(() => x.resize(4 * MiB + 1), {
    name: "RangeError",
    message: /to 4194305 bytes: its maxByteLength is 4194304/,
  });
  for (const bad of [-1, 1.5, NaN, "8"]) assert.throws(() => x.resize(bad), /size in bytes must be/);
  stream.close();
  x.resize(950);
  assert.throws(() => tail.address, /shrunk to 950 bytes/);
  assert.throws(() => x.fill(0, { offset: 951, stream: device.defaultStream }), /has 950 bytes/);
  x.resize(3 * MiB);
  assert.equal(tail.address, x.address + 900);
  x.free();
  assert.throws(() => x.resize(1), /Use after free/);
  assert.equal(pool.stats().reservedBytes, 0);
});

contractOnce("A handler may free the buffer that is growing", ({ newPool }) => {
  const pool = newPool({ limit: "16MiB", onPressure: () => x.free() });
  const x = pool.allocateResizable(4 * MiB, { maxByteLength: GiB });
  pool.allocate(8 * MiB);
  assert.throws(() => x.resize(12 * MiB), /Use after free/);
  assert.equal(pool.stats().reservedBytes, 8 * MiB);
});

contract("Snapshots and history follow a resizable buffer", ({ newPool }) => {
  const pool = newPool({ history: true });
  const x = pool.allocateResizable(MiB, { maxByteLength: GiB });
  x.label = "keys";
  [9 * MiB, 3 * MiB + 1].forEach((bytes) => x.resize(bytes));
  const [{ total_size, blocks }] = pool.snapshot().segments;
  assert.deepEqual([total_size, blocks.map((b) => [b.requested_size, b.user_metadata])], [4 * MiB, [[
    3 * MiB + 1,
    "keys",
  ], [0, undefined]]]);
  assert.deepEqual(pool.bytesByLabel(), { keys: 3 * MiB + 1 });
  const recording = readSnapshot(pool.snapshot());
  const { peakLiveBytes, peakReservedBytes } = analyze(recording);
  assert.deepEqual([peakLiveBytes, peakReservedBytes], [9 * MiB, 10 * MiB]);
  assert.deepEqual(recording.notes.filter((note) => !/simulated/.test(note)), []);
});

contract("In debug mode, the guard moves with the end", ({ newPool, raw }) => {
  const reports = [];
  const pool = newPool({ debug: { onReport: ({ message }) => reports.push(message) } });
  const x = pool.allocateResizable(1000, { maxByteLength: GiB });
  for (const bytes of [5 * MiB, 2000]) {
    x.resize(bytes);
    x.fill(1);
  }
  assert.deepEqual(reports, []);
  raw((driver) => driver.fill(x.address + 2000, 1, 1, 0n));
  x.resize(3000);
  x.free();
  pool.emptyCache();
  assert.deepEqual([reports.map((text) => /at offset \d+/.exec(text)[0]), pool.stats().reservedBytes], [[
    "at offset 2000",
  ], 0]);
});

contract("The error says when small resizable buffers have taken a page each", ({ newPool }) => {
  const pool = newPool({ limit: "16MiB" });
  const open = () => pool.allocateResizable(4096, { maxByteLength: MiB });
  for (let i = 0; i < 8; i++) open();
  assert.match(
    failure(open).message,
    /takes 2.00 MiB more[^]*each resizable or shared buffer takes whole pages, and 15.97 MiB/,
  );
});

Deno.test("A free asks about a bounded number of the buffers that are on their way back", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const stream = device.createStream();
  const { driver } = device.context;
  const all = Array.from({ length: 100 }, () => pool.allocateResizable(1, { maxByteLength: 1, stream }));
  let queries = 0;
  driver.streamIdle = driver.eventDone = driver.peekEvent = () => {
    queries++;
    return false;
  };
  for (const buffer of all) buffer.free();
  assert.ok(queries < 15 * all.length, `${queries}`);
  assert.equal(pool.stats().pendingBytes, 200 * MiB);
  for (const name of ["streamIdle", "eventDone", "peekEvent"]) delete driver[name];
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 0);
});
