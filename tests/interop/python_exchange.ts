// A program for dlpack_test.ts. It has Python in its process, and exchanges tensors with the library that it is told.
import assert from "node:assert/strict";
import { MemoryPool, openDevice, PinnedPool } from "../../mod.ts";
import { fromDLPack, toDLPack } from "../../src/entry/dlpack.ts";
import { MiB, simulated } from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { embedPython } from "../support/python.ts";

const [executable, library] = Deno.args;
const python = embedPython(executable);
const address = (pointer) => Deno.UnsafePointer.value(pointer);
const COUNT = MiB / 4;

/** The same few names for each library. `dawdle` keeps the current stream busy. */
const SETUP = {
  torch: `import torch as lib
where = lambda t: t.data_ptr()
dawdle = lambda: lib.cuda._sleep(200_000_000)
ones = lambda *shape: lib.ones(shape, device="cuda")
held = lib.cuda.memory_allocated
stream = lib.cuda.Stream()
handle = stream.cuda_stream
on_stream = lambda: lib.cuda.stream(stream)`,
  cupy: `import cupy as lib
where = lambda t: t.data.ptr
spin = lib.RawKernel('extern "C" __global__ void f() { for (long long t = clock64(); clock64() - t < 200000000;); }', "f")
dawdle = lambda: spin((1,), (1,), ())
ones = lambda *shape: lib.ones(shape, "float32")
held = lib.get_default_memory_pool().used_bytes
stream = lib.cuda.Stream(non_blocking=True)
handle = stream.ptr
on_stream = lambda: stream`,
};

function assertAll(buffer, value) {
  assert.deepEqual(new Set(buffer.read(new Float32Array(buffer.byteLength / 4))), new Set([value]));
}

function giveToPython(device, pool, probes) {
  const x = pool.allocate(4 * COUNT, device.createStream());
  x.fill(0);
  // Its kernels are compiled or loaded now, since that would hide a missing wait.
  python("dawdle(); t = ones(4, 4); t += 1; float(t.sum()); del t");
  probes.busy(x.stream, 100);
  x.fill(Float32Array.of(2));
  python(`t = lib.from_dlpack(take(${address(toDLPack(x, { dtype: "F32", shape: [4, COUNT / 4] }))}))
assert where(t) == ${x.address} and t.shape == (4, ${COUNT / 4}) and float(t.sum()) == ${2 * COUNT}
dawdle(); t += 1`);
  assertAll(x, 3);

  // gpupool lets go first, and the memory stays. Then Python does, with work still queued.
  x.free();
  assert.equal(pool.stats().liveBuffers, 1);
  python("dawdle(); t += 1; box = [t]; del t; on_another_thread(box.clear)");
  assert.equal(pool.stats().liveBuffers, 0);
  const next = pool.allocate(4 * COUNT, x.stream);
  next.fill(Float32Array.of(9));
  device.synchronize();
  assertAll(next, 9);

  python(
    `t = lib.from_dlpack(take(${address(toDLPack(next, { dtype: "F32", shape: [2, 3], strides: [1, 2] }))})); del t`,
  );
  assertAll(next, 9);
  next.free();
  assert.equal(pool.stats().liveBuffers, 0);
}

async function takeFromPython(device, pool, probes) {
  const before = python("result.value = held()");
  const stream = device.createStream();
  const pointer = python(`with on_stream():
    t = ones(8, ${COUNT / 8}).T; dawdle(); t += 4; give(t, ${address(stream.pointer)})`);
  const { buffer, ...layout } = fromDLPack(device, Deno.UnsafePointer.create(pointer), { stream });
  assert.deepEqual(layout, { dtype: "F32", shape: [COUNT / 8, 8], strides: [1, COUNT / 8] });
  assert.equal(BigInt(buffer.address), python("result.value = where(t)"));
  assertAll(buffer, 5);

  // Python lets go first. The deleter then waits for gpupool's last work.
  python("box = [t]; del t; on_another_thread(box.clear)");
  const copy = pool.allocate(buffer.byteLength, stream);
  probes.busy(stream, 100);
  copy.copyFrom(buffer);
  buffer.free();
  assert.equal(python("result.value = held()"), before + BigInt(4 * COUNT));
  device.synchronize();
  assert.equal(python("result.value = held()"), before);
  assertAll(copy, 5);

  const second = fromDLPack(device, Deno.UnsafePointer.create(python("t = ones(4); give(t, 1)")));
  second.buffer.fill(Float32Array.of(6));
  await second.buffer.done();
  second.buffer.free();
  device.synchronize();
  python("assert float(t.sum()) == 24; del t");
  assert.equal(python("result.value = held()"), before);
}

function outliveTheDevice(device, pool) {
  const x = pool.allocate(16);
  x.fill(Float32Array.of(7));
  python(`t = lib.from_dlpack(take(${address(toDLPack(x, { dtype: "F32", shape: [4] }))}))`);
  device.close();
  python("assert float(t.sum()) == 28; del t");
}

if (library === "numpy") {
  // A simulated address cannot be read, so this shows only that a real consumer takes the struct and gives it back.
  const pool = new PinnedPool(simulated());
  const x = pool.allocate(24);
  python(`import numpy; t = numpy.from_dlpack(take(${address(toDLPack(x, { dtype: "F16", shape: [3, 4] }))}))
assert (t.shape, t.dtype, t.ctypes.data) == ((3, 4), numpy.float16, ${x.address})`);
  x.free();
  assert.equal(pool.stats().liveBuffers, 1);
  python("box = [t]; del t; on_another_thread(box.clear)");
  assert.equal(pool.stats().liveBuffers, 0);
} else {
  python(SETUP[library]);
  const device = openDevice();
  const parts = [device, new MemoryPool(device), loadProbes(device)];
  giveToPython(...parts);
  await takeFromPython(...parts);
  outliveTheDevice(...parts);
}
console.log("ok");
