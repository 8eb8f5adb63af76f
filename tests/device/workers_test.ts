import assert from "node:assert/strict";
import { MemoryPool, openDevice } from "../../mod.ts";
import {
  assertFilled,
  destroyedEvents,
  DEVICE_BACKENDS,
  driverCalls,
  MiB,
  NO_GPU,
  NO_REAL_GPU,
  ROOT,
  simulated,
  tempDir,
  testUnless,
} from "../support/contract.ts";
import { PTX } from "../support/probe.ptx.ts";
import { loadProbes } from "../support/probes.ts";
import { eventually, NOT_LINUX, openSockets, startWorker } from "../support/processes.ts";

const SIZE = 256 * MiB;
const cannot = NO_GPU || NOT_LINUX;
const open = (options = {}) =>
  `globalThis.device = openDevice(); globalThis.pool = new MemoryPool(device, ${JSON.stringify(options)});`;
const SIMULATE = `const { createSimulatedDevice } = await import("${ROOT}src/entry/testing.ts");`;

/** How much less is free than at the call. */
function meter(device) {
  const before = device.memoryInfo().free;
  return () => before - device.memoryInfo().free;
}

testUnless(cannot, "A Worker and the main thread open each other's buffers and events [cuda]", async () => {
  using device = openDevice();
  await using worker = startWorker();
  const mine = new MemoryPool(device).allocateShared(8);
  const event = device.createSharedEvent();
  const theirs = await worker.run(
    `${open()} const x = await device.openShared(posted[0]), event = device.openSharedEvent(posted[1]);
    const token = await (globalThis.y = pool.allocateShared(4)).share();
    x.fill(5);
    y.fill(6);
    event.record();
    event.close();
    return token`,
    [await mine.share(), event.token],
  );
  event.synchronize();
  assertFilled(mine, 5);
  const opened = await device.openShared(theirs);
  await worker.run("device.wrapStream(openDevice().createStream().pointer)");
  await worker.end();
  await assert.rejects(device.openShared(theirs), /withdrawn/);
  assert.ok(device.context.driver.reclaimFromWorkers({ wait: true }));
  assertFilled(opened, 6);
});

testUnless(cannot, "A terminated Worker's hold on an event ends when its memory is taken back [cuda]", async () => {
  using device = openDevice();
  await using worker = startWorker();
  const event = device.createSharedEvent();
  await worker.run(`${open()} device.openSharedEvent(posted)`, event.token);
  await worker.end();
  using destroyed = destroyedEvents(device);
  event.close();
  assert.deepEqual(destroyed.handles, []);
  device.context.driver.reclaimFromWorkers({ wait: true });
  await eventually(() => destroyed.handles.length === 1);
});

testUnless(cannot, "A Worker's memory is not taken back while the default stream is barred [cuda]", async () => {
  using device = openDevice();
  await using worker = startWorker();
  await worker.run(`${open()} pool.allocate(${MiB})`);
  await worker.end();
  const { driver } = device.context;
  driver.nullStreamBarred = () => true;
  try {
    assert.equal(driver.reclaimFromWorkers({ wait: true }), false);
  } finally {
    delete driver.nullStreamBarred;
  }
  assert.equal(driver.reclaimFromWorkers({ wait: true }), true);
});

for (const closes of [true, false]) {
  const how = closes ? "closed its device" : "was terminated";
  testUnless(cannot, `The event of a Worker that ${how} is destroyed once its holders are done [cuda]`, async () => {
    using device = openDevice();
    await using worker = startWorker();
    const token = await worker.run(`${open()} return device.createSharedEvent().token`);
    const accepted = device.openSharedEvent(token);
    await worker.run("await new Promise((resolve) => setTimeout(resolve, 20))");
    const latest = device.openSharedEvent(token);
    if (closes) await worker.run("device.close()");
    await worker.end();
    using destroyed = destroyedEvents(device);
    const count = () => destroyed.handles.filter((handle) => token.endsWith(`.${handle.toString(16)}`)).length;
    assert.ok(device.context.driver.reclaimFromWorkers({ wait: true }));
    latest.close();
    accepted.record();
    await new Promise((resolve) => setTimeout(resolve, 20));
    assert.equal(count(), 0);
    accepted.close();
    device.synchronize();
    await eventually(() => count() === 1);
    assert.ok(!Deno.readTextFileSync("/proc/net/unix").includes(token.split(".")[3]));
  });
}

for (const backend of DEVICE_BACKENDS) {
  testUnless(
    cannot,
    `The next openDevice() takes back all that a terminated Worker held [cuda, ${backend}]`,
    async () => {
      using device = openDevice();
      const taken = meter(device);
      const sockets = openSockets();
      await using worker = startWorker();
      await worker.run(`${open({ backend })} const stream = device.createStream();
      pool.allocate(${SIZE}, stream).fill(1, { byteLength: 1 });
      pool.allocate(${SIZE}).free();
      pool.allocateResizable(${SIZE}, { maxByteLength: ${2 * SIZE} });
      await device.openShared(await pool.allocateShared(8 * MiB).share());
      stream.capture(() => {});
      device.synchronize();`);
      openDevice().close();
      assert.ok(taken() >= 2 * SIZE, "A Worker that is running keeps its memory");
      await worker.end();
      openDevice().close();
      assert.ok(taken() < 4 * MiB + (NO_REAL_GPU ? 0 : 60 * MiB), `${taken()} bytes are still taken`);
      assert.deepEqual(openSockets(), sockets);
    },
  );
}

testUnless(
  cannot,
  "A terminated Worker's pinned memory is unlocked, and a transferred view lives on [cuda]",
  async () => {
    using device = openDevice();
    const resident = () => Deno.memoryUsage().rss;
    await using worker = startWorker();
    const { addresses, view } = await worker.run(`${open()} const { PinnedPool } = await import("${ROOT}mod.ts");
    const pinned = new PinnedPool(device);
    const [big, small] = [${SIZE}, 5000].map((bytes) => pinned.allocate(bytes));
    const staged = pool.allocate(${SIZE});
    staged.fill(1);
    big.copyFrom(staged);
    small.view().fill(7);
    device.synchronize();
    const channel = new MessageChannel();
    channel.port1.postMessage(small.view().buffer, [small.view().buffer]);
    return { addresses: [big.address, small.address], view: small.address }`);
    const located = () => addresses.map((address) => device.context.call((driver) => driver.locate(address)));
    assert.deepEqual(located(), ["host", "host"]);
    await worker.end();
    const before = resident();
    openDevice().close();
    assert.deepEqual(located(), [undefined, undefined]);
    assert.ok(before - resident() > SIZE / 2);
    const bytes = new Uint8Array(Deno.UnsafePointerView.getArrayBuffer(Deno.UnsafePointer.create(BigInt(view)), 5000));
    assert.ok(bytes.every((byte) => byte === 7));
  },
);

testUnless(cannot, "A shortage takes back a terminated Worker's memory, in any surviving thread [cuda]", async () => {
  using device = openDevice();
  const most = device.memoryInfo().free - SIZE;
  const hog = `globalThis.x = pool.allocate(${most})`;
  await using first = startWorker();
  await using second = startWorker();
  const pool = new MemoryPool(device, { backend: "malloc" });
  for (const worker of [first, second]) await worker.run(open({ backend: "malloc" }));
  await first.run(`device.wrapStream(openDevice().createStream().pointer); ${hog}`);
  await assert.rejects(second.run(hog), { name: "OutOfMemoryError" });
  await first.end();
  await second.run(hog);
  await second.end();
  assert.equal((await pool.allocateAsync(most)).byteLength, most);
});

testUnless(
  NO_REAL_GPU || NOT_LINUX,
  "A terminated Worker's memory stays until its kernels have finished [cuda]",
  async () => {
    using device = openDevice();
    const taken = meter(device);
    await using worker = startWorker();
    await worker.run(`${open({ backend: "expandable" })}
    const { loadProbes } = await import("${ROOT}tests/support/probes.ts"), stream = device.createStream();
    const x = pool.allocate(${SIZE}, stream);
    loadProbes(device).busy(stream, 1500);
    x.fill(1);
    stream.close();`);
    await worker.end();
    openDevice().close();
    assert.ok(taken() >= SIZE);
    device.synchronize();
    openDevice().close();
    assert.ok(taken() < SIZE / 2);
  },
);

testUnless(
  cannot,
  "Memory that a wrapped stream may be using is taken back only by a call that may wait [cuda]",
  async () => {
    using device = openDevice();
    const stream = device.createStream();
    const pool = new MemoryPool(device, { backend: "malloc" });
    const taken = meter(device);
    await using worker = startWorker();
    await worker.run(
      `${open({ backend: "malloc" })} const stream = device.wrapStream(Deno.UnsafePointer.create(posted));
    device.createStream().close();
    pool.allocate(${2 * SIZE}, stream)`,
      Deno.UnsafePointer.value(stream.pointer),
    );
    await worker.end();
    openDevice().close();
    const wanted = device.memoryInfo().free + SIZE;
    await assert.rejects(pool.allocateAsync(wanted), { name: "OutOfMemoryError" });
    assert.ok(taken() >= 2 * SIZE);
    pool.allocate(wanted);
  },
);

testUnless(cannot, "A Worker that ends in a capture does not leave synchronize() failing [cuda]", async () => {
  using device = openDevice();
  await using worker = startWorker();
  const gate = new Int32Array(new SharedArrayBuffer(8));
  await worker.run(open());
  worker.tell(
    `device.createStream().capture(() => {
      Atomics.store(posted, 0, 1);
      Atomics.notify(posted, 0);
      Atomics.wait(posted, 1, 0);
      close();
      for (;;);
    })`,
    gate,
  );
  await Atomics.waitAsync(gate, 0, 0, 10_000).value;
  assert.throws(() => device.synchronize(), { code: 900, message: /Another Worker or library is capturing/ });
  Atomics.store(gate, 1, 1);
  Atomics.notify(gate, 1);
  await worker.end({ terminate: false });
  device.synchronize();
});

testUnless(cannot, "A Worker that closes its device leaves nothing to take back [cuda]", async () => {
  using device = openDevice();
  await using worker = startWorker();
  await worker.run("");
  const taken = meter(device);
  const sockets = openSockets();
  await worker.run(`${open()} const stream = device.wrapStream(device.createStream().pointer);
    await pool.allocateShared(8, stream).share();
    pool.allocate(${SIZE}).write(new Uint8Array(8));
    device.close();`);
  assert.ok(taken() < SIZE / 4);
  assert.deepEqual(openSockets(), sockets);
});

testUnless(NOT_LINUX, "A terminated Worker's log is whole", async () => {
  using dir = tempDir();
  await using worker = startWorker();
  await worker.run(
    `${SIMULATE} new MemoryPool(createSimulatedDevice(), { log: posted }).allocate(123)`,
    `${dir.path}/log.csv`,
  );
  await worker.end();
  assert.match(Deno.readTextFileSync(`${dir.path}/log.csv`), /allocate,0x[\da-f]+,123,0x0\n$/);
});

testUnless(NOT_LINUX, "Using a buffer that was posted to a Worker says what happened", async () => {
  using device = simulated();
  await using worker = startWorker();
  await worker.run(`${SIMULATE} globalThis.device = createSimulatedDevice({ kernels: { f() {} } });
    globalThis.x = new MemoryPool(device).allocate(8);
    globalThis.f = device.loadModule(".version 8.0 .entry f(.param .u64 p)").kernel("f", ["buffer"])`);
  const buffer = new MemoryPool(device).allocate(8);
  for (
    const use of [
      "x.copyFrom(posted)",
      "x.write(posted)",
      "f.launch({ grid: 1, block: 1 }, posted)",
      "device.wrapMemory(posted, 8)",
      "await device.openShared(posted)",
    ]
  ) {
    await assert.rejects(worker.run(use, buffer), {
      name: "TypeError",
      message: /posted to or from a Worker.*share\(\)/,
    }, use);
  }
});

/** Runs `action` while a Worker is in the middle of a capture, which has to succeed. */
async function duringWorkersCapture(capture, action) {
  await using worker = startWorker();
  const gate = new Int32Array(new SharedArrayBuffer(8));
  await worker.run("globalThis.device = openDevice(); globalThis.stream = device.createStream();");
  const captured = worker.run(
    `const pause = () => {
      Atomics.store(posted, 0, 1);
      Atomics.notify(posted, 0);
      Atomics.wait(posted, 1, 0);
    };
    ${capture};
    device.close();`,
    gate,
  );
  await Atomics.waitAsync(gate, 0, 0, 10_000).value;
  try {
    await action();
  } finally {
    Atomics.store(gate, 1, 1);
    Atomics.notify(gate, 1);
    await captured;
  }
}

testUnless(
  cannot,
  "A wrapped stream is closed during a Worker's capture, and stays ordered [cuda]",
  async () => {
    using device = openDevice();
    const pool = new MemoryPool(device);
    const stream = device.wrapStream(Deno.UnsafePointer.create(device.context.call((driver) => driver.createStream())));
    const resizable = pool.allocateResizable(MiB, { maxByteLength: MiB, stream });
    const module = device.loadModule(PTX);
    const x = pool.allocate(MiB, stream);
    const probes = NO_REAL_GPU ? undefined : loadProbes(device);
    await duringWorkersCapture("stream.capture(pause)", () => {
      resizable.free();
      module.close();
      probes?.busy(stream, 200);
      x.fill(7);
      stream.close();
      pool.allocate(64 * MiB);
      assertFilled(x, 7, { stream: device.defaultStream });
    });
  },
);

for (const [kind, flags] of [["blocking", 0], ["non-blocking", 1]]) {
  const whole = `another thread's global-mode capture on a ${kind} stream whole [cuda]`;
  const capture = `const { runtime } = device.context.driver.cuda;
    const out = new BigUint64Array(1);
    runtime.cudaStreamCreateWithFlags(out, ${flags});
    runtime.cudaStreamBeginCapture(out[0], 0);
    pause();
    const status = runtime.cudaStreamEndCapture(out[0], out);
    if (status !== 0) throw new Error("The capture ended with " + status)`;

  testUnless(NO_REAL_GPU, `Growing, polling and closing leave ${whole}`, async () => {
    using device = openDevice();
    const stream = device.createStream();
    const probes = loadProbes(device);
    await duringWorkersCapture(capture, async () => {
      for (const backend of DEVICE_BACKENDS) {
        using pool = new MemoryPool(device, { backend });
        const x = pool.allocate(64 * MiB, stream);
        probes.busy(stream, 5);
        x.fill(Uint16Array.of(258));
        assert.deepEqual([...await x.readAsync(new Uint16Array(1))], [258]);
      }
      device.close();
    });
  });

  testUnless(NO_REAL_GPU, `Closing a wrapper leaves ${whole}`, async () => {
    using device = openDevice();
    const wrapper = device.wrapStream(
      Deno.UnsafePointer.create(device.context.call((driver) => driver.createStream())),
    );
    const probes = loadProbes(device);
    probes.busy(wrapper, 1);
    await duringWorkersCapture(capture, () => {
      probes.busy(wrapper, 100);
      const event = device.context.record(wrapper.handle);
      wrapper.close();
      assert.ok(device.context.call((driver) => driver.eventDone(event)));
    });
  });
}

testUnless(cannot, "A wrapper closes when nothing more can be pinned [cuda]", () => {
  using device = openDevice();
  const { driver, driver: { cuda: { runtime } } } = device.context;
  const wrapper = device.wrapStream(Deno.UnsafePointer.create(device.context.call(() => driver.createStream())));
  const { cudaHostAlloc } = runtime;
  runtime.cudaHostAlloc = () => 2;
  try {
    assert.ok(driverCalls(device, () => wrapper.close()).includes("synchronize"));
  } finally {
    runtime.cudaHostAlloc = cudaHostAlloc;
  }
});
