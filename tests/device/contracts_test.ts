// Where CUDA's own contracts are easily broken: captures that are not ours, the free figure, and limits on kernels.
import assert from "node:assert/strict";
import { hostAvailableBytes } from "../../ffi/host_memory.ts";
import { MemoryPool } from "../../mod.ts";
import { readPtx } from "../../src/device/ptx.ts";
import {
  assertFilled,
  contract,
  contractOnce,
  DEVICE_BACKENDS,
  driverCalls,
  failure,
  GiB,
  KiB,
  MiB,
  simulated,
  testUnless,
} from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { NOT_LINUX } from "../support/processes.ts";

function foreignStream({ context }) {
  return context.call((driver) => driver.createStream());
}

/** All that marks a wrapped stream short of closing it. */
function freeOnWrappedStream(device, stream, pools) {
  const probes = loadProbes(device);
  const buffers = pools.flatMap((pool) => [
    pool.allocate(MiB, stream),
    pool.allocateResizable(MiB, { maxByteLength: MiB, stream }),
    pool.allocateShared(MiB, stream),
  ]);
  buffers.push(device.wrapMemory(pools[0].allocate(8).address, 8, { stream, onFree() {} }));
  for (const buffer of buffers) buffer.fill(1);
  probes.busy(stream, 5);
  return () => {
    for (const buffer of buffers) buffer.free();
    probes.module.close();
  };
}

contractOnce("Freeing on a wrapped stream leaves another library's capture whole", ({ device, newPool, raw }) => {
  const [handle, capturing] = [0, 1].map(() => foreignStream(device));
  const stream = device.wrapStream(Deno.UnsafePointer.create(handle));
  const free = freeOnWrappedStream(device, stream, [newPool(), newPool({ debug: { onReport() {} } })]);
  raw((driver) => driver.beginCapture(capturing));
  free();
  raw((driver) => driver.destroyGraph(driver.endCapture(capturing)));
  stream.close();
  raw((driver) => [handle, capturing].forEach((each) => driver.destroyStream(each)));
});

const TEARDOWNS = {
  "the wrapper": ({ stream }) => stream.close(),
  "a pool": ({ pool }) => pool.close(),
};

for (const [what, close] of Object.entries(TEARDOWNS)) {
  contractOnce(
    `Closing ${what} waits for a destroyed stream's work, and leaves another library's capture whole`,
    ({ device, newPool, probes, raw }) => {
      const [handle, capturing] = [0, 1].map(() => foreignStream(device));
      const stream = device.wrapStream(Deno.UnsafePointer.create(handle));
      const pool = newPool({ backend: "expandable" });
      pool.allocate(MiB, stream).fill(1);
      probes.busy(stream, 100);
      const end = raw((driver) => driver.createEvent());
      raw((driver) => driver.recordEvent(end, handle));
      raw((driver) => driver.destroyStream(handle));
      raw((driver) => driver.beginCapture(capturing));
      close({ stream, pool });
      assert.ok(raw((driver) => driver.peekEvent(end)));
      raw((driver) => driver.destroyGraph(driver.endCapture(capturing)));
      stream.close();
      raw((driver) => driver.destroyStream(capturing));
      raw((driver) => driver.destroyEvent(end));
    },
  );
}

/** A stream that synchronizes with the default one, as `cudaStreamCreate` makes them. */
function blockingStream({ context }) {
  return context.call((driver) => {
    if (driver.simulated) return driver.createStream(true);
    const handle = new BigUint64Array(1);
    driver.cuda.runtime.cudaStreamCreateWithFlags(handle, 0);
    return handle[0];
  });
}

/** None of these queues work on the default stream, though the pool has free memory there. */
const UNASKED = {
  "Growing": ({ pool, stream }) => pool.allocate(128 * MiB, stream),
  "Growing with no stream named": ({ pool }) => pool.allocate(128 * MiB),
  "Taking a busy stream's memory": ({ full }) => full.allocate(32 * MiB),
  "Checking guards": ({ guarded, checked }) => {
    guarded.allocate(MiB);
    checked.free();
    guarded.close();
  },
  "Freeing": ({ shared, resizable }) => [shared, resizable].forEach((buffer) => buffer.free()),
  "Polling": ({ kept }) => kept.done(),
  "Reading stats": ({ pool }) => pool.stats(),
  "Emptying the cache": ({ pool }) => pool.emptyCache(),
  "Closing a pool": ({ pool }) => pool.close(),
  "Closing the device": ({ device }) => device.close(),
};

for (const [what, action] of Object.entries(UNASKED)) {
  contract(
    `${what} leaves another library's capture on a blocking stream whole`,
    async ({ device, newPool, probes }) => {
      const { driver, handle } = device.context;
      const pool = newPool();
      const stream = device.createStream();
      const [kept, shared, freed] = [0, 1, 2].map(() => pool.allocate(32 * MiB));
      const resizable = pool.allocateResizable(MiB, { maxByteLength: MiB });
      shared.fill(1, { stream });
      probes.busy(device.defaultStream, 20);
      for (const buffer of [shared, freed, resizable, kept]) buffer.fill(2);
      freed.free();
      const full = newPool({ limit: 32 * MiB });
      const all = full.allocate(32 * MiB, stream);
      all.fill(3);
      all.free();
      const guarded = newPool({ debug: { onReport() {} } });
      const checked = guarded.allocate(MiB);
      const capturing = blockingStream(device);
      driver.setContext(handle);
      driver.beginCapture(capturing);
      try {
        await action({ device, pool, full, guarded, checked, stream, kept, shared, resizable });
      } finally {
        driver.destroyGraph(driver.endCapture(capturing));
        driver.destroyStream(capturing);
      }
    },
  );
}

Deno.test("A report does not query the default stream under a capture on a blocking one", () => {
  using device = simulated();
  const { driver } = device.context;
  const { timeline } = device.defaultStream;
  const capturing = blockingStream(device);
  driver.beginCapture(capturing);
  assert.equal(timeline.peek(timeline.nextValue), false);
  driver.destroyGraph(driver.endCapture(capturing));
});

Deno.test("A busy segment goes back in stream order, whenever another thread's capture begins", () => {
  for (let checks = 0; checks < 8; checks++) {
    using device = simulated();
    const pool = new MemoryPool(device);
    const outgrown = pool.allocate(64 * MiB);
    outgrown.fill(1);
    outgrown.free();
    const { driver } = device.context;
    const freeAsync = driver.freeAsync.bind(driver);
    let left = checks;
    driver.nullStreamBarred = () => left-- <= 0;
    driver.freeAsync = (address, stream) => {
      assert.ok(stream === 0n || driver.streamIdle(0n), `after ${checks} checks`);
      freeAsync(address, stream);
    };
    pool.allocate(128 * MiB);
  }
});

contractOnce("A destroyed stream's wrapper can be closed inside a capture", ({ device, newPool, probes, raw }) => {
  const handle = foreignStream(device);
  const wrapper = device.wrapStream(Deno.UnsafePointer.create(handle));
  const buffer = newPool().allocate(MiB, wrapper);
  probes.busy(wrapper, 50);
  buffer.fill(1);
  raw((driver) => driver.destroyStream(handle));
  const stream = device.createStream();
  stream.capture(() => {
    wrapper.close();
    buffer.fill(2, { offset: 1 });
  }).launch();
  assert.deepEqual([...buffer.read(new Uint8Array(2), { stream })], [1, 2]);
});

Deno.test("A new stream that gets a destroyed one's handle leaves another library's capture whole", () => {
  using device = simulated();
  const { driver } = device.context;
  const [handle, capturing] = [0, 1].map(() => foreignStream(device));
  const wrapper = device.wrapStream(Deno.UnsafePointer.create(handle));
  driver.destroyStream(handle);
  driver.beginCapture(capturing);
  assert.equal(device.createStream().handle, handle);
  assert.ok(wrapper.closed);
  driver.destroyGraph(driver.endCapture(capturing));
});

Deno.test("Closing a pool waits for the GPU once, however many streams are wrapped", () => {
  using device = simulated();
  for (let i = 0; i < 4; i++) device.wrapStream(Deno.UnsafePointer.create(foreignStream(device)));
  const pool = new MemoryPool(device);
  assert.equal(driverCalls(device, () => pool.close()).filter((name) => name === "waitForAll").length, 1);
});

contractOnce("Freeing does not touch a wrapped stream that its owner has destroyed", ({ device, newPool, raw }) => {
  const handle = foreignStream(device);
  const stream = device.wrapStream(Deno.UnsafePointer.create(handle));
  const free = freeOnWrappedStream(device, stream, [newPool()]);
  raw((driver) => driver.destroyStream(handle));
  const touches = driverCalls(device, free).filter((name) => /^(streamId|waitForAll)$/.test(name));
  assert.deepEqual(touches, []);
  stream.close();
});

contractOnce("Asking about the whole context spoils a capture in it", ({ device, raw }) => {
  const capturing = foreignStream(device);
  raw((driver) => driver.beginCapture(capturing));
  assert.throws(() => device.synchronize(), { code: 900 });
  assert.throws(() => raw((driver) => driver.endCapture(capturing)), { code: 901 });
  raw((driver) => driver.destroyStream(capturing));
});

for (const backend of DEVICE_BACKENDS) {
  for (const integrated of [false, true]) {
    Deno.test(`A free figure that leaves out the page cache is no ceiling [${backend}${integrated ? ", integrated" : ""}]`, () => {
      using device = simulated({ memory: "128GiB" });
      Object.assign(device.context.driver.machine.gpus[0], { reclaimable: 87 * GiB, integrated });
      const pool = new MemoryPool(device, { backend, onPressure: () => pressed++ });
      let pressed = 0;
      assert.equal(device.memoryInfo().free, 41 * GiB);
      pool.allocate(60 * GiB);
      for (let i = 0; i < 20; i++) pool.allocate(2 * GiB);
      pool.allocateResizable(10 * GiB, { maxByteLength: "10GiB" });
      assert.equal(pressed, 0);
      assert.equal(failure(() => pool.allocate(30 * GiB)).reason, "live-data");
      pool.allocate(10 * GiB);
    });

    Deno.test(`Nor is it one for initialSize [${backend}${integrated ? ", integrated" : ""}]`, () => {
      using device = simulated({ memory: "128GiB" });
      Object.assign(device.context.driver.machine.gpus[0], { reclaimable: 87 * GiB, integrated });
      assert.equal(new MemoryPool(device, { backend, initialSize: "60GiB" }).stats().reservedBytes, 60 * GiB);
      assert.throws(() => new MemoryPool(device, { backend, initialSize: "70GiB" }), { name: "OutOfMemoryError" });
    });
  }
}

testUnless(NOT_LINUX, "The host's available memory is read with no permission but FFI's", () => {
  assert.ok(Math.abs(hostAvailableBytes() - Deno.systemMemoryInfo().available) < GiB);
});

contractOnce(
  "A shared event's done() is for the record that was the latest at its call",
  async ({ device, probes }) => {
    const event = device.createSharedEvent();
    const [first, second] = [0, 1].map(() => device.createStream());
    probes.busy(first, 20);
    event.record(first);
    const done = event.done();
    probes.busy(second, 500);
    const later = second.record();
    event.record(second);
    await done;
    assert.equal(later.query(), false);
    const pending = event.done();
    event.close();
    await assert.rejects(pending, /closed/);
  },
);

// A real GPU may put any two streams in one queue.
Deno.test("A slow producer does not hold up a wait for another's record of a shared event", async () => {
  using device = simulated();
  const probes = loadProbes(device);
  const event = device.createSharedEvent();
  const [slow, quick] = [0, 1].map(() => device.createStream());
  probes.busy(slow, 2000);
  const slowEnd = slow.record();
  event.record(slow);
  const first = event.done();
  probes.busy(quick);
  event.record(quick);
  event.synchronize();
  assert.equal(slowEnd.query(), false);
  await first;
});

Deno.test("However many waits for a shared event are outstanding, they take at most eight streams", async () => {
  using device = simulated();
  const event = device.createSharedEvent();
  const stream = device.createStream();
  const probes = loadProbes(device);
  const waits = [];
  // The simulator would finish the work of an event that is polled often.
  device.context.driver.eventDone = () => false;
  const before = device.context.driver.census().streams;
  for (let i = 0; i < 30; i++) {
    probes.busy(stream);
    event.record(stream);
    waits.push(event.done());
  }
  delete device.context.driver.eventDone;
  assert.equal(device.context.driver.census().streams - before, 8);
  await Promise.all(waits);
});

Deno.test("A kernel's static shared memory includes that of the functions that it reaches", () => {
  const { kernels } = readPtx(`.version 7.0
.shared .b8 outside[100];
.func (.param .b32 result) inner(.param .b64 a)
{
  .shared .b8 tile[4096];
  ld.shared.u8 %x, [tile];
  ld.shared.u8 %x, [outside];
}
.func outer()
{
  call.uni (x), inner, (y);
}
.entry caller()
{
  call.uni outer;
}
.entry other()
{
  ret;
}`);
  assert.deepEqual([...kernels.values()].map((kernel) => kernel.staticSharedBytes), [4196, 0]);
});

const LIMITED = `.version 7.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u32 n) .maxntid 64, 1, 1
{
  ret;
}
.visible .entry stamp(.param .u64 a) .reqntid 8, 4
{
  .reg .u32 %x;
  .reg .u64 %a;
  .shared .align 4 .b8 tile[49152];
  ld.param.u64 %a, [a];
  st.volatile.shared.u32 [tile+49148], 1;
  ld.volatile.shared.u32 %x, [tile+49148];
  st.global.u32 [%a], %x;
  ret;
}`;

contractOnce(
  "Launch bounds, shared memory and the PTX version are refused as CUDA refuses them",
  ({ device, newPool }) => {
    const module = device.loadModule(LIMITED);
    const bounded = module.kernel("spin", ["u32"]);
    const tiled = module.kernel("stamp", ["buffer"]);
    const x = newPool().allocate(4);
    const rest = device.properties.maxSharedMemoryPerBlock - 48 * KiB;
    bounded.launch({ grid: 1, block: [32, 2] }, 0);
    tiled.launch({ grid: 1, block: [8, 4], sharedMemory: rest }, x);
    assert.throws(() => bounded.launch({ grid: 1, block: 65 }, 0), { code: 1 });
    assert.throws(() => tiled.launch({ grid: 1, block: 16 }, x), { code: 1 });
    assert.throws(() => tiled.launch({ grid: 1, block: [8, 4], sharedMemory: rest + 1 }, x), { code: 1 });
    assert.throws(() => device.loadModule(LIMITED.replace("7.0", "99.0")), { code: 222 });
    device.synchronize();
  },
);

contract("A graph can copy and fill a spillable buffer that is away as it is captured", ({ device, newPool }) => {
  const pool = newPool({ limit: "8MiB" });
  const stream = device.createStream();
  const bytes = 2 * MiB - 3;
  const [a, b] = [0, 1].map(() => pool.allocateSpillable(bytes));
  a.fill(5);
  pool.allocate(8 * MiB).free();
  assert.ok(!a.resident && !b.resident);
  stream.capture(() => {
    b.copyFrom(a);
    a.fill(6, { offset: 1 });
    a.write(Uint8Array.of(6));
  }).launch();
  assertFilled(b, 5);
  assertFilled(a, 6);
});
