import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { coreOf } from "../../src/pool/pool.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import {
  assertFilled,
  contract,
  contractOnce,
  driverCalls,
  extent,
  failing,
  GiB,
  MiB,
  overlaps,
  simulated,
} from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { sample } from "../support/recordings.ts";

const HEAD = { byteLength: 4096 };

contract("A block is reused at once on its own stream, with no driver call", ({ device, newPool, probes }) => {
  const pool = newPool();
  const stream = device.createStream();
  const first = pool.allocate(8 * MiB, stream);
  const was = extent(first);
  probes.busy(stream, 20);
  assert.deepEqual(driverCalls(device, () => first.free()), []);
  assert.deepEqual(driverCalls(device, () => assert.equal(pool.allocate(8 * MiB, stream).address, was.address)), []);
});

contract(
  "A busy stream's memory is left alone, and moves once its work has finished",
  ({ device, newPool, probes }) => {
    const pool = newPool();
    const a = device.createStream();
    const b = device.createStream();
    const first = pool.allocate(64 * MiB, a);
    const was = extent(first);
    probes.busy(a);
    first.free();
    const calls = driverCalls(device, () => assert.ok(!overlaps(pool.allocate(64 * MiB, b), was)));
    assert.ok(!calls.includes("waitEvent") && !calls.includes("syncEvent"), "no one waits while there is room");
    a.synchronize();
    // Later work on the first stream does not hold up what was fenced before it.
    probes.busy(a);
    assert.equal(pool.allocate(64 * MiB, b).address, was.address);
  },
);

contract("At the limit, one stream waits for another and the host for neither", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "64MiB" });
  const a = device.createStream();
  const b = device.createStream();
  const first = pool.allocate(64 * MiB, a);
  probes.busy(a);
  first.fill(1);
  const written = a.record();
  first.free();
  const second = pool.allocate(64 * MiB, b);
  second.fill(2);
  assert.equal(written.query(), false);
  b.synchronize();
  assert.equal(written.query(), true);
  assertFilled(second, 2, HEAD);
});

contract("Streams that take turns fit the limit that one needs", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "128MiB" });
  const streams = [device.createStream(), device.createStream()];
  for (let turn = 0; turn < 8; turn++) {
    using scope = pool.scope();
    const stream = streams[turn % 2];
    const sizes = turn % 3 ? [64, 32, 0.5, 16] : [120];
    probes.busy(stream, 2);
    for (const size of sizes) scope.allocate(size * MiB, stream).fill(turn);
  }
  assert.equal(pool.stats().liveBuffers, 0);
});

contract("A log that fits a limit on one stream fits it in turns on two", async ({ device, newPool }) => {
  const recording = await readRecording(sample("mlp.csv"));
  using a = new Replay(device, recording);
  using b = new Replay(device, recording);
  for (const turns of [[a, a, a, a], [a, b, a, b]]) {
    using pool = newPool({ limit: Math.ceil(1.25 * a.peakRequestedBytes) });
    for (const replay of turns) assert.equal(replay.pass(pool), undefined);
  }
});

for (const how of ["recordStream", "copyFrom"]) {
  contract(`After ${how}, a slow reader on another stream gets the old bytes`, ({ device, newPool, probes, raw }) => {
    const pool = newPool();
    const a = device.createStream();
    const b = device.createStream();
    const source = pool.allocate(MiB, a);
    const target = pool.allocate(MiB, b);
    const was = extent(source);
    source.fill(1);
    b.wait(a.record());
    probes.busy(b);
    if (how === "copyFrom") target.copyFrom(source);
    else {
      raw((driver) => driver.copy(target.address, source.address, MiB, b.handle));
      source.recordStream(b);
    }
    source.free();
    assert.equal(pool.stats().pendingBytes, MiB);
    const next = pool.allocate(MiB, a);
    next.fill(2);
    a.synchronize();
    assert.ok(!overlaps(next, was));
    assertFilled(target, 1);
    device.synchronize();
    assert.equal(pool.stats().pendingBytes, 0);
  });
}

contract("A first use on another stream is ordered after the block's last owner", ({ device, newPool, probes }) => {
  const pool = newPool();
  const a = device.createStream();
  const b = device.createStream();
  const old = pool.allocate(MiB, a);
  probes.busy(a, 30);
  old.fill(1);
  old.free();
  const fresh = pool.allocate(MiB, a);
  fresh.fill(2, { stream: b });
  b.synchronize();
  device.synchronize();
  assertFilled(fresh, 2);
});

contractOnce("No wait is added where the program has ordered the streams itself", ({ device, newPool }) => {
  const a = device.createStream();
  const b = device.createStream();
  const x = newPool().allocate(256, a);
  b.wait(a.record());
  assert.deepEqual(driverCalls(device, () => x.fill(1, { stream: b })), ["fill"]);
});

contract("A pending free is waited for rather than failing", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "1GiB" });
  const other = device.createStream();
  pool.allocate(100 * MiB);
  const big = pool.allocate(900 * MiB);
  probes.busy(other, 50);
  big.fill(1, { stream: other });
  big.free();
  const again = pool.allocate(900 * MiB);
  again.fill(2);
  again.stream.synchronize();
  device.synchronize();
  assertFilled(again, 2, HEAD);
});

contract("Deferred frees do not pile up past the limit", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "1GiB" });
  const a = device.createStream();
  const b = device.createStream();
  for (let i = 0; i < 100; i++) {
    using buffer = pool.allocate(256 * MiB, a);
    probes.busy(b, 1);
    buffer.recordStream(b);
  }
  assert.ok(pool.stats().peakReservedBytes <= GiB);
});

contract("A closed stream's cache is reused, and so are the buffers that outlive it", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const [freed, survivor] = [pool.allocate(512 * MiB, stream), pool.allocate(64 * MiB, stream)];
  freed.free();
  survivor.fill(1);
  stream.synchronize();
  stream.close();
  const reserved = pool.stats().reservedBytes;
  pool.allocate(512 * MiB, device.createStream());
  assert.throws(() => pool.allocate(1, stream), /stream is closed/);
  assert.throws(() => survivor.fill(1), /stream is closed; pass an open one/);
  assertFilled(survivor, 1, { ...HEAD, stream: device.defaultStream });
  survivor.free();
  device.synchronize();
  pool.allocate(64 * MiB);
  assert.equal(pool.stats().reservedBytes, reserved);
});

/** Leaves a slow write on a stream that is then replaced by one that may get its handle. */
function assertOrderedAfterRecycling({ device, newPool, probes }, open, retire) {
  const pool = newPool({ limit: "64MiB" });
  const old = open();
  const first = pool.allocate(64 * MiB, old);
  probes.busy(old, 50);
  first.fill(1);
  first.free();
  retire(old);
  const fresh = open();
  const second = pool.allocate(64 * MiB, fresh);
  if (device.simulated) assert.equal(fresh.handle, old.handle);
  second.fill(2);
  fresh.synchronize();
  device.synchronize();
  assertFilled(second, 2, HEAD);
  return fresh;
}

contract("A stream with a recycled handle is ordered after the old one's work", (env) => {
  assertOrderedAfterRecycling(env, () => env.device.createStream(), (stream) => stream.close());
});

function foreignStreams({ device, raw }) {
  return {
    open: () => device.wrapStream(Deno.UnsafePointer.create(raw((driver) => driver.createStream()))),
    destroy: (stream) => raw((driver) => driver.destroyStream(stream.handle)),
  };
}

for (const order of ["before", "after"]) {
  contract(`A wrapped stream may be closed ${order} its owner destroys it`, (env) => {
    const { open, destroy } = foreignStreams(env);
    const steps = [(stream) => stream.close(), destroy];
    const retire = (stream) => (order === "before" ? steps : steps.toReversed()).forEach((step) => step(stream));
    // The last one is left for the device to close.
    destroy(assertOrderedAfterRecycling(env, open, retire));
  });
}

// CUDA need not give the handle out again, and then only closing the old wrapper is safe.
for (const age of ["new", "old"]) {
  for (const next of ["wrapped", "created"]) {
    Deno.test(`A wrapper that was never closed is safe when its handle is ${next} again [${age} driver]`, () => {
      using device = simulated();
      if (age === "old") device.context.driver.streamId = () => undefined;
      const env = {
        device,
        probes: loadProbes(device),
        raw: (f) => device.context.call(f),
        newPool: (o) => new MemoryPool(device, o),
      };
      const { open, destroy } = foreignStreams(env);
      const opens = [open, next === "wrapped" ? open : () => device.createStream()];
      assertOrderedAfterRecycling(env, () => opens.shift()(), destroy);
    });
  }
}

Deno.test("On an old driver, a wrapper takes on the flags of a new stream with its handle", () => {
  using device = simulated();
  const { driver } = device.context;
  const pool = new MemoryPool(device);
  driver.streamId = () => undefined;
  const wrap = (blocking) =>
    device.wrapStream(Deno.UnsafePointer.create(device.context.call(() => driver.createStream(blocking))));
  driver.destroyStream(wrap(false).handle);
  const stream = wrap(true);
  const used = pool.allocate(8 * MiB);
  used.fill(1);
  used.free();
  let x;
  stream.capture(() => (x = pool.allocate(8 * MiB, stream)).fill(2)).launch();
  assertFilled(x, 2, HEAD);
  device.createStream().capture(() => assert.equal(device.wrapStream(stream.pointer), stream));
});

contractOnce("Wrapping and closing a stream thousands of times leaves nothing behind", ({ device, newPool, raw }) => {
  const pool = newPool();
  const handle = raw((driver) => driver.createStream());
  for (let i = 0; i < 2000; i++) {
    device.synchronize();
    using stream = device.wrapStream(Deno.UnsafePointer.create(handle));
    using buffer = pool.allocate(256);
    buffer.fill(1, { stream });
  }
  assert.ok(device.context.timelines.size < 20, `${device.context.timelines.size}`);
  raw((driver) => driver.destroyStream(handle));
});

contract("A stream that failed to close still protects its memory", ({ device, newPool, probes }) => {
  const pool = newPool();
  const a = device.createStream();
  const b = device.createStream();
  const first = pool.allocate(8 * MiB, a);
  {
    using _ = failing(device, "destroyStream");
    assert.throws(() => a.close(), /made to fail/);
  }
  probes.busy(a, 30);
  first.fill(1);
  first.free();
  const second = pool.allocate(8 * MiB, b);
  second.fill(2);
  b.synchronize();
  device.synchronize();
  assertFilled(second, 2, HEAD);
});

contractOnce("wrapStream gives one Stream for each handle", ({ device }) => {
  const stream = device.createStream();
  assert.equal(device.wrapStream(stream.pointer), stream);
  assert.equal(device.wrapStream(null), device.defaultStream);
  assert.equal(device.wrapStream(Deno.UnsafePointer.create(1n)), device.defaultStream);
  assert.equal(device.defaultStream.pointer, null);
  for (const bad of [5n, 5, undefined, stream]) {
    assert.throws(() => device.wrapStream(bad), /takes a Deno.PointerValue/);
  }
  assert.throws(() => stream.wait(stream), /Expected an Event, not a Stream/);
});

contractOnce("Thousands of short-lived streams and events leave nothing behind", ({ device, newPool }) => {
  const pool = newPool();
  const shared = pool.allocate(256);
  for (let i = 0; i < 2000; i++) {
    using stream = device.createStream();
    using buffer = pool.allocate(MiB, stream);
    buffer.copyFrom(shared);
    device.defaultStream.record();
    stream.synchronize();
  }
  assert.ok(device.context.timelines.size < 10);
  assert.ok(pool.stats().reservedBytes <= 16 * MiB);
  if (device.simulated) assert.ok(device.context.driver.census().events < 100);
});

contractOnce("A graph last launched on a wrapped stream closes after that stream is destroyed", (env) => {
  const { open, destroy } = foreignStreams(env);
  const stream = open();
  const pool = env.newPool();
  const graph = stream.capture(() => pool.allocate(8, stream).fill(1));
  graph.launch();
  destroy(stream);
  graph.close();
  pool.close();
  assert.equal(pool.stats().reservedBytes, 0);
});

for (const backend of ["mempool", "expandable"]) {
  Deno.test(`Once streams contend for memory, each uses its own blocks before idle ones [${backend}]`, () => {
    for (const contended of [false, true]) {
      using device = simulated();
      const pool = new MemoryPool(device, { backend });
      const [own, finished, other] = [0, 1, 2].map(() => device.createStream());
      const plan = [[128, own], [64, finished], [96, finished], [32, other]];
      const [large, small, ...rest] = plan.map(([size, stream]) => {
        const buffer = pool.allocate(size * MiB, stream);
        // This keeps the blocks from merging.
        pool.allocate(32 * MiB, stream);
        return buffer;
      });
      const addresses = [small.address, large.address];
      for (const buffer of [small, ...rest]) buffer.free();
      device.synchronize();
      const { driver } = device.context;
      driver.streamIdle = (handle) => !contended || handle !== other.handle;
      // A miss, which what the finished stream has left serves.
      pool.allocate(96 * MiB, own);
      delete driver.streamIdle;
      large.free();
      const hit = pool.allocate(48 * MiB, own);
      assert.equal(hit.address, addresses[+contended]);
      hit.free();
      const missed = pool.tryAllocate(48 * MiB, own);
      assert.equal(missed.address, addresses[+contended]);
      // Its own blocks come first even once they are behind an event.
      missed.free();
      coreOf(pool).cacheOf(own).fence();
      assert.equal(pool.allocate(48 * MiB, own).address, addresses[+contended]);
    }
  });
}
