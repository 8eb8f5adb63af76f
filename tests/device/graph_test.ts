import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { assertFilled, contract, contractOnce, extent, MiB, overlaps, simulated } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

contract("A graph keeps the memory that it grew the pool for, until it is closed", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const out = pool.allocate(256, stream);
  let was;
  const graph = stream.capture(() => {
    using scratch = pool.allocate(8 * MiB, stream);
    was = extent(scratch);
    scratch.fill(7);
    out.copyFrom(scratch, { byteLength: 256 });
  });
  const other = device.createStream();
  const usage = () => [pool.stats().reservedBytes, device.memoryInfo().free];
  let warm;
  for (let i = 0; i < 1000; i++) {
    graph.launch();
    using near = pool.allocate(8 * MiB, stream);
    using far = pool.allocate(8 * MiB, other);
    assert.ok(!overlaps(near, was) && !overlaps(far, was));
    if (i % 250 === 0) pool.emptyCache();
    assert.deepEqual(usage(), warm ??= usage());
  }
  assertFilled(out, 7);
  assert.equal(pool.stats().pendingBytes, 8 * MiB);
  graph.close();
  out.free();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 0);
  assert.throws(() => graph.launch(), /graph is closed/);
});

contract("A capture reuses its own temporaries, but never an input", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const input = pool.allocate(8 * MiB, stream);
  const out = pool.allocate(256, stream);
  input.fill(3);
  const graph = stream.capture(() => {
    out.copyFrom(input, { byteLength: 256 });
    input.free();
    for (let i = 0; i < 20; i++) {
      using temporary = pool.allocate(8 * MiB, stream);
      temporary.fill(9);
    }
  });
  assert.equal(pool.stats().pendingBytes, 16 * MiB);
  graph.launch();
  graph.launch();
  assertFilled(out, 3);
});

contractOnce("A graph holds what a kernel, a copy or a bare address brought into it", ({ device, newPool, probes }) => {
  const pool = newPool();
  const stream = device.createStream();
  const buffers = [0, 1, 2, 3].map(() => pool.allocate(MiB));
  const places = buffers.map(extent);
  const graph = stream.capture(() => {
    probes.stamp.launch({ grid: 1, block: 1, stream }, buffers[0], 1, 0, 0);
    buffers[1].fill(1, { stream });
    probes.stampAt.launch({ grid: 1, block: 1, stream }, buffers[2].address, 1, 0, 0);
    buffers[3].recordStream(stream);
  });
  for (const buffer of buffers) buffer.free();
  probes.module.close();
  pool.emptyCache();
  for (let i = 0; i < 8; i++) {
    const fresh = pool.allocate(MiB);
    assert.ok(!places.some((place) => overlaps(fresh, place)));
  }
  graph.launch();
  stream.synchronize();
});

contract("A graph runs after its memory's last owner, and is waited for after it is closed", (env) => {
  const { device, newPool, probes } = env;
  const pool = newPool({ limit: "64MiB" });
  const [origin, runner] = [device.createStream(), device.createStream()];
  const old = pool.allocate(64 * MiB, origin);
  probes.busy(origin, 30);
  old.fill(1);
  old.free();
  let kept;
  const graph = origin.capture(() => (kept = pool.allocate(64 * MiB, origin)).fill(2));
  graph.launch(runner);
  runner.synchronize();
  device.synchronize();
  assertFilled(kept, 2, { byteLength: 256 });

  probes.busy(runner, 30);
  graph.launch(runner);
  graph.close();
  kept.free();
  const next = pool.allocate(64 * MiB, origin);
  next.fill(3);
  origin.synchronize();
  device.synchronize();
  assertFilled(next, 3, { byteLength: 256 });
});

contract("Streams fork from a capture, allocate in it, and are joined at its end", ({ device, newPool }) => {
  const pool = newPool();
  const [main, side] = [device.createStream(), device.createStream()];
  const out = pool.allocate(512, main);
  const graph = main.capture(() => {
    const a = pool.allocate(256, main);
    const was = extent(a);
    a.write(new Uint8Array(256).fill(5));
    side.wait(main.record());
    using b = pool.allocate(256, side);
    b.copyFrom(a);
    out.copyFrom(b, { stream: side });
    a.free();
    using c = pool.allocate(256, main);
    assert.ok(!overlaps(c, was), "the side stream may still be reading it");
    c.fill(5);
    out.copyFrom(c, { offset: 256 });
  });
  for (let run = 0; run < 3; run++) {
    out.fill(0);
    graph.launch();
    assertFilled(out, 5);
  }
  side.synchronize();
});

contract("A capture can take memory from busy streams, or fail cleanly", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  const other = device.createStream();
  pool.allocate(32 * MiB);
  const busy = pool.allocate(32 * MiB, other);
  probes.busy(other, 20);
  busy.fill(1);
  busy.free();
  assert.throws(() => stream.capture(() => pool.allocate(48 * MiB, stream)), { name: "OutOfMemoryError" });
  let x;
  const graph = stream.capture(() => {
    assert.throws(() => pool.allocate(48 * MiB, stream), { name: "OutOfMemoryError" });
    (x = pool.allocate(32 * MiB, stream)).fill(2);
  });
  graph.launch();
  assertFilled(x, 2, { byteLength: 256 });
});

contract("A capture fails cleanly when it is the GPU that is full", ({ device, newPool, raw }) => {
  const pool = newPool();
  const stream = device.createStream();
  const ballast = raw((driver) => driver.malloc(device.memoryInfo().free - 1024 * MiB));
  pool.allocate(256 * MiB);
  pool.allocate(128 * MiB, stream).free();
  assert.throws(() => stream.capture(() => pool.allocate(900 * MiB, stream)), { name: "OutOfMemoryError" });
  const x = pool.allocate(256 * MiB, stream);
  stream.capture(() => x.fill(3)).launch();
  assertFilled(x, 3, { byteLength: 256 });
  raw((driver) => driver.free(ballast));
});

contract("A capture releases idle memory to grow, where the backend can", ({ device, backend, newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const stream = device.createStream();
  pool.allocate(32 * MiB, stream).free();
  const capture = () => stream.capture(() => pool.allocate(48 * MiB, stream).fill(1)).launch();
  if (backend === "malloc") {
    assert.throws(capture, { name: "OutOfMemoryError", message: /call emptyCache\(\) before it/ });
    pool.emptyCache();
  }
  capture();
  stream.synchronize();
});

contractOnce("A failed capture leaves the stream and the pool usable", ({ device, newPool, raw }) => {
  const pool = newPool();
  const stream = device.createStream();
  const side = device.createStream();
  const x = pool.allocate(8, stream);
  for (
    const [action, error] of [
      [() => assert.fail("mine"), /mine/],
      [() => Promise.resolve(), /must be synchronous/],
      [() => x.read(), /Cannot read on a stream that is being captured/],
      [() => side.synchronize(), /being captured/],
      [() => stream.record().query(), /recorded during a capture/],
      [() => device.synchronize(), /while a graph is being captured/],
      [() => pool.emptyCache(), /while a graph is being captured/],
      [() => pool.close(), /while a graph is being captured/],
      [() => stream.close(), /being captured/],
      [() => side.capture(() => {}), /another capture/],
      [() => device.defaultStream.wait(stream.record()), /default stream cannot join/],
      [() => raw((driver) => driver.syncStream(stream.handle)), { name: "CudaError", code: 900 }],
      [() => assert.throws(() => raw((driver) => driver.syncStream(stream.handle))), { name: "CudaError", code: 901 }],
    ]
  ) {
    const failing = () => {
      using scratch = pool.allocate(MiB, stream);
      side.wait(stream.record());
      scratch.fill(1, { stream: side });
      x.fill(9);
      return action();
    };
    x.fill(4);
    assert.throws(() => stream.capture(failing), error);
    assertFilled(x, 4, { stream });
    side.synchronize();
    assert.deepEqual([pool.stats().pendingBytes, pool.stats().liveBuffers], [0, 1]);
    checkPools(device);
  }
  assert.throws(() => device.defaultStream.capture(() => {}), /cannot capture the default stream/);
});

contractOnce("Closing a pool closes the graphs that use it", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const graph = stream.capture(() => pool.allocate(8, stream).fill(1));
  graph.launch();
  pool.close();
  assert.throws(() => graph.launch(), /closed, because a pool/);
  device.synchronize();
});

Deno.test("Capturing a blocking stream never touches the default stream", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const handle = device.context.call((driver) => driver.createStream(true));
  const stream = device.wrapStream(Deno.UnsafePointer.create(handle));
  const old = pool.allocate(MiB);
  old.fill(1);
  old.free();
  let x;
  stream.capture(() => {
    pool.allocate(64 * MiB);
    (x = pool.allocate(2 * MiB, stream)).fill(2);
  }).launch();
  assertFilled(x, 2);
});
