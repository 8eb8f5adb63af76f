import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { MemoryPool, openDevice, PinnedPool } from "../../mod.ts";
import { fromDLPack, toDLPack } from "../../src/entry/dlpack.ts";
import { DTYPE_NAMES } from "../../src/interop/tensor.ts";
import {
  assertFilled,
  assertNoLeaks,
  contract,
  contractOnce,
  deno,
  MiB,
  NO_GPU,
  simulated,
  tempDir,
  testUnless,
} from "../support/contract.ts";
import { findProgram, headerFolders, pythonWith } from "../support/toolkits.ts";

const here = (name) => fileURLToPath(new URL(name, import.meta.url));
const [include] = headerFolders("dlpack/dlpack.h");
const noConsumer = include === undefined ? "no dlpack.h" : !findProgram("gcc") && "no gcc";
const BYTES = { dtype: "U8", shape: [MiB] };

function buildConsumer() {
  using dir = tempDir();
  const args = ["-shared", "-fPIC", "-pthread", `-I${include}`, here("consumer.c"), "-o", `${dir.path}/consumer.so`];
  assert.ok(new Deno.Command("gcc", { args, stderr: "inherit" }).outputSync().success);
  return Deno.dlopen(`${dir.path}/consumer.so`, {
    describe: { parameters: ["pointer"], result: "pointer" },
    delete_on_another_thread: { parameters: ["pointer"], result: "void" },
    count_deletions: { parameters: [], result: "i32" },
    produce: { parameters: ["u64", "i32", "i64", "i32"], result: "pointer" },
  }).symbols;
}

function callDeleter(pointer) {
  const deleter = new Deno.UnsafePointerView(pointer).getPointer(16);
  new Deno.UnsafeFnPointer(deleter, { parameters: ["pointer"], result: "void" }).call(pointer);
}

testUnless(noConsumer, "A C library reads a tensor, and lets go of it from another thread", async () => {
  using device = NO_GPU ? simulated() : openDevice();
  const c = buildConsumer();
  const describe = (pointer) => Deno.UnsafePointerView.getCString(c.describe(pointer));
  const pool = new MemoryPool(device);
  const x = pool.allocate(1000);
  const host = new PinnedPool(device).allocate(8);
  const tensors = [
    [x.subarray(8), { dtype: "BF16", shape: [2, 3] }, `2:0, type 4/16/1, at ${x.address + 8}, 2x3 3x1`],
    [x, { dtype: "BOOL", shape: [5, 2], strides: [0, 7] }, `2:0, type 6/8/1, at ${x.address}, 5x0 2x7`],
    [x, { dtype: "I64", shape: [0] }, "2:0, type 0/64/1, at 0, 0x1"],
    [host, { dtype: "C64", shape: [] }, `3:0, type 5/64/1, at ${host.address},`],
  ].map(([buffer, layout, text]) => [toDLPack(buffer, layout), text]);
  x.free();
  assert.equal(pool.stats().liveBuffers, 1);
  for (const [pointer, text] of tensors) {
    assert.equal(describe(pointer), `v1 flags 0, device ${text}`);
    c.delete_on_another_thread(pointer);
  }
  // With no call into gpupool, the timer notices.
  host.free();
  for (let turns = 0; device.context.keepers > 0 && turns < 500; turns++) await sleep(10);
  assert.deepEqual([device.context.keepers, pool.stats().liveBuffers], [0, 0]);
});

testUnless(noConsumer, "A C library's tensor is deleted once, after its buffer's work", () => {
  using device = NO_GPU ? simulated() : openDevice();
  const c = buildConsumer();
  const memory = new MemoryPool(device).allocate(1000);
  const produce = (stride, readOnly = 0, ordinal = 0) =>
    c.produce(BigInt(memory.address), ordinal, BigInt(stride), readOnly);
  const { buffer, ...layout } = fromDLPack(device, produce(10), { stream: device.createStream() });
  assert.deepEqual(layout, { dtype: "BF16", shape: [2, 3], strides: [10, 1] });
  assert.deepEqual([buffer.address - memory.address, buffer.byteLength], [256, 26]);
  const kept = buffer.retain();
  buffer.free();
  device.synchronize();
  assert.equal(c.count_deletions(), 0);
  kept.fill(3);
  kept.free();
  device.synchronize();
  assert.equal(c.count_deletions(), 1);
  assertFilled(memory, 3, { offset: 256, byteLength: 26 });

  const fixed = fromDLPack(device, produce(0, 1));
  assert.deepEqual(fixed.strides, [3, 1]);
  assert.throws(() => fixed.buffer.fill(0), /readOnly/);
  assert.throws(() => fromDLPack(device, produce(-3)), /strides .* not -3/);
  assert.throws(() => fromDLPack(device, produce(3, 0, 5)), /on GPU 5, not on GPU 0/);
  device.close();
  assert.equal(c.count_deletions(), 2);
});

contractOnce("Every dtype comes back as it went", ({ device, newPool }) => {
  const x = newPool().allocate(64);
  for (const dtype of DTYPE_NAMES) {
    const { buffer, ...layout } = fromDLPack(device, toDLPack(x, { dtype, shape: [2, 4] }));
    assert.deepEqual([layout, buffer.address], [{ dtype, shape: [2, 4], strides: [4, 1] }, x.address]);
    buffer.free();
  }
  device.synchronize();
  device.synchronize();
  assert.equal(device.context.keepers, 0);
});

contract("Work on either side of a tensor runs in order, until its memory is reused", (env) => {
  const { device, probes, raw } = env;
  const pool = env.newPool();
  const [own, theirs, other] = [0, 1, 2].map(() => device.createStream());
  const [x, seen] = [0, 1].map(() => pool.allocate(MiB, own));
  const [from, to] = [x.address, seen.address];
  const theirFill = (byte) => {
    probes.busy(theirs, 30);
    raw((driver) => driver.fill(from, byte, MiB, theirs.handle));
  };
  probes.busy(other, 30);
  x.fill(1, { stream: other });
  const pointer = toDLPack(x, { ...BYTES, stream: theirs });
  raw((driver) => driver.copy(to, from, MiB, theirs.handle));
  theirFill(2);
  assertFilled(x, 2);
  assertFilled(seen, 1);
  theirFill(3);
  callDeleter(pointer);
  pool.stats();
  assertFilled(x, 3, { stream: other });

  const again = toDLPack(x, { ...BYTES, stream: theirs });
  x.free();
  theirFill(4);
  callDeleter(again);
  assert.equal(pool.stats().liveBuffers, 1);
  const next = pool.allocate(MiB, own);
  next.fill(5);
  own.synchronize();
  device.synchronize();
  assertFilled(next, 5);
});

contractOnce("A loop that never yields reuses the memory of the tensors that were let go", ({ newPool }) => {
  const pool = newPool();
  for (let i = 0; i < 200; i++) {
    using x = pool.allocate(8 * MiB);
    callDeleter(toDLPack(x, BYTES));
  }
  assert.ok(pool.stats().peakReservedBytes <= 64 * MiB);
});

contractOnce("A tensor keeps a spillable buffer on the GPU, and a resizable one from shrinking", ({ newPool }) => {
  const pool = newPool({ limit: "8MiB" });
  const budget = pool.budget({ limit: "1GiB" });
  const x = budget.allocateSpillable(4 * MiB);
  const y = pool.allocateResizable(MiB, { maxByteLength: "1MiB" });
  const pointers = [x, y].map((buffer) => toDLPack(buffer, BYTES));
  assert.throws(() => y.resize(0), /another library has a tensor over them/);
  budget.close();
  assert.throws(() => pool.allocate(4 * MiB), { name: "OutOfMemoryError" });
  pointers.forEach(callDeleter);
  pool.allocate(4 * MiB);
  y.resize(0);
  assert.ok(x.freed);
});

for (const closed of ["pool", "device"]) {
  Deno.test(`A tensor's memory outlasts the close of its ${closed}, and then goes`, async () => {
    const device = simulated();
    const { driver } = device.context;
    const pool = new MemoryPool(device, { debug: { onReport: assert.fail } });
    const stream = device.createStream();
    const x = pool.allocate(MiB);
    const { address } = x;
    const pointer = toDLPack(x, BYTES);
    x.free();
    ({ pool, device })[closed].close();
    assert.throws(() => pool.allocate(1), /closed/);
    for (const each of [x, stream, pool]) each[Symbol.dispose]();
    assert.equal(driver.locate(address), 0);
    callDeleter(pointer);
    for (let turns = 0; driver.locate(address) === 0 && turns < 500; turns++) await sleep(10);
    assert.equal(driver.locate(address), undefined);
    device.close();
    assertNoLeaks(driver);
  });
}

contractOnce("A graph waits for the consumer of a buffer that it uses", ({ device, newPool, probes, raw }) => {
  const [x, y] = [0, 1].map(() => newPool().allocate(MiB));
  const theirs = device.createStream();
  const graph = device.createStream().capture(() => y.copyFrom(x));
  graph.launch();
  const pointer = toDLPack(x, { ...BYTES, stream: theirs });
  for (const byte of [1, 2]) {
    probes.busy(theirs, 30);
    raw((driver) => driver.fill(x.address, byte, MiB, theirs.handle));
    graph.launch();
    assertFilled(y, byte);
  }
  callDeleter(pointer);
});

contract("Neither a sleep nor a decommit takes a tensor's pages", async ({ newPool }) => {
  const pool = newPool();
  const sparse = pool.allocateSparse(4 * MiB);
  assert.throws(() => toDLPack(sparse, BYTES), /not committed/);
  sparse.commit(0);
  const pointer = toDLPack(sparse, BYTES);
  await assert.rejects(pool.sleep(), /another library has a tensor/);
  assert.throws(() => sparse.decommit(0), /another library has a tensor/);
  sparse.decommit(2 * MiB);
  callDeleter(pointer);
  await pool.sleep();
  await pool.wake();
}, ["expandable"]);

contractOnce("A hold outlasts its budget, and a read-only one gives a read-only tensor", ({ device, newPool }) => {
  const pool = newPool();
  const budget = pool.budget({ limit: "1GiB" });
  const x = budget.allocateSpillable(MiB);
  x.fill(4);
  const held = x.hold({ readOnly: true });
  const { buffer } = fromDLPack(device, toDLPack(held, BYTES));
  budget.close();
  held.free();
  pool.emptyCache();
  assertFilled(buffer, 4);
  assert.throws(() => buffer.fill(0), /readOnly/);
  buffer.free();
  device.synchronize();
  assert.deepEqual([pool.stats().liveBuffers, x.freed], [0, true]);
});

contractOnce("A device closes with tensors that it has taken from itself", ({ device, newPool }) => {
  let buffer = newPool().allocate(MiB);
  for (let i = 0; i < 3; i++) ({ buffer } = fromDLPack(device, toDLPack(buffer, BYTES)));
  buffer.fill(1);
});

contractOnce("A bad tensor is refused, and holds nothing", ({ device, newPool }) => {
  const pool = newPool();
  const x = pool.allocate(16);
  const legacy = BigUint64Array.of(BigInt(x.address), ...Array(9).fill(0n));
  for (
    const [call, message] of [
      [() => toDLPack(x, { dtype: "F32", shape: [5] }), /spans 20 bytes, but the buffer has 16/],
      [() => toDLPack(x, { dtype: "F32", shape: [2], strides: [4] }), /spans 20 bytes/],
      [() => toDLPack(x, { dtype: "F32", shape: [2], strides: [] }), /must be of one length/],
      [() => toDLPack(x, { dtype: "f32", shape: [2] }), /not "f32"/],
      [() => toDLPack(x, { dtype: "F32", shape: 2 }), /must be an array/],
      [() => toDLPack(x.subarray(1), { dtype: "F32", shape: [1] }), /from 1 is not aligned for F32/],
      [() => toDLPack({}, BYTES), /must be a pool's buffer/],
      [() => device.createStream().capture(() => toDLPack(x, BYTES)), /being captured/],
      [() => fromDLPack(device, null), /takes a pointer/],
      [() => fromDLPack(device, Deno.UnsafePointer.of(legacy)), /no DLManagedTensorVersioned/],
    ]
  ) assert.throws(call, message);
  x.free();
  assert.equal(pool.stats().liveBuffers, 0);
});

for (const library of ["numpy", "torch", "cupy"]) {
  const noGpu = library !== "numpy" && NO_GPU;
  const python = noGpu ? undefined : pythonWith(library);
  const name = `${library} exchanges tensors with gpupool in one process${library === "numpy" ? "" : " [cuda]"}`;
  testUnless(noGpu || (!python && `no Python with ${library}`), name, async () => {
    const { code, stdout, stderr } = await deno([
      "run",
      "-A",
      "--no-check",
      here("python_exchange.ts"),
      python,
      library,
    ]);
    assert.deepEqual([code, stdout], [0, "ok\n"], stderr);
  });
}
