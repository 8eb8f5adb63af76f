import assert from "node:assert/strict";
import { MemoryPool, OutOfMemoryError } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";
import { assertFilled, contract, GiB, MiB, simulated } from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { checkPools } from "../support/invariants.ts";

const sleeping = (name, body) => contract(name, body, ["expandable"]);

/** Marks both ends of a buffer and its middle, and returns a check of them. */
function marked(buffer, tag) {
  const places = [0, Math.floor(buffer.byteLength / 2), buffer.byteLength - 1].map((offset) => ({
    offset,
    byteLength: 1,
  }));
  for (const place of places) buffer.fill(tag, place);
  return () => places.forEach((place) => assertFilled(buffer, tag, place));
}

/** Small and large buffers, a loan, a resizable buffer, and graphs with and without shared memory. */
function furnish(device, pool) {
  const stream = device.createStream();
  const row = [0, 1, 2, 3, 4].map(() => pool.allocate(16 * MiB, stream));
  for (const i of [0, 2, 4]) row[i].free();
  pool.setLimit(pool.stats().reservedBytes + 2 * MiB);
  const loan = pool.allocate(40 * MiB, stream);
  assert.ok(pool.stats().pageMoves > 0);
  pool.setLimit(Infinity);
  const growing = pool.allocateResizable(9 * MiB, { maxByteLength: GiB, stream });
  const small = pool.allocate(1000, stream);
  const buffers = [row[1], row[3], loan, growing, small];
  const checks = buffers.map((buffer, i) => marked(buffer, i + 1));
  const weights = pool.allocate(2 * MiB, stream);
  const output = pool.allocate(256, stream);
  weights.fill(9);
  const graphs = [undefined, pool.graphMemory()].map((memory) =>
    stream.capture(() => {
      using temporary = pool.allocate(20 * MiB, stream);
      temporary.copyFrom(weights);
      output.copyFrom(temporary, { byteLength: 256 });
    }, { memory })
  );
  weights.free();
  function check() {
    checks.forEach((each) => each());
    for (const graph of graphs) {
      output.fill(0);
      graph.launch();
      assertFilled(output, 9);
    }
  }
  return { stream, buffers, graphs, check };
}

for (const debug of [false, true]) {
  sleeping(`Sleep gives the GPU everything back, and waking restores it (debug: ${debug})`, async (env) => {
    const pool = env.newPool({ history: true, debug: debug && { onReport: ({ kind }) => assert.equal(kind, "leak") } });
    const { stream, buffers, check } = furnish(env.device, pool);
    const addresses = buffers.map(({ address }) => address);
    check();
    for (const into of [undefined, env.newPinnedPool()]) {
      const { reservedBytes, allocatedBytes } = pool.stats();
      const { free } = env.device.memoryInfo();
      env.probes.busy(stream, 10);
      await pool.sleep({ into });
      assert.deepEqual([pool.asleep, pool.stats().reservedBytes, pool.stats().allocatedBytes], [
        true,
        0,
        allocatedBytes,
      ]);
      // Real CUDA may take a page for a new stream or a kernel's code.
      assert.ok(env.device.memoryInfo().free >= free + reservedBytes - (env.device.simulated ? 0 : 8 * MiB));
      if (env.device.simulated) assert.equal(env.device.context.driver.machine.gpus[0].used, 0);
      assert.match(pool.summary(), /asleep/);
      await pool.wake();
      assert.deepEqual([pool.asleep, buffers.map(({ address }) => address), into?.stats().liveBuffers ?? 0], [
        false,
        addresses,
        0,
      ]);
      check();
      checkPools(env.device);
    }
    assert.equal(analyze(readSnapshot(pool.snapshot())).peakReservedBytes <= pool.stats().peakReservedBytes, true);
    buffers[3].resize(30 * MiB);
    for (const buffer of buffers) buffer.free();
  });
}

sleeping("Only what is live and not discarded is copied, into memory that is pinned once", async (env) => {
  const pool = env.newPool();
  const into = env.newPinnedPool();
  const stream = env.device.createStream();
  const [weights, gap, scratch] = [70, 30, 50].map((size) => pool.allocate(size * MiB, stream));
  const check = marked(weights, 1);
  const keys = pool.allocateResizable(20 * MiB, { maxByteLength: GiB });
  stream.capture(() => pool.allocate(8 * MiB, stream).free());
  gap.free();
  let calls;
  for (let round = 0; round < 2; round++) {
    await pool.sleep({ discard: [scratch, keys], into });
    assert.deepEqual([into.stats().allocatedBytes, into.stats().backendCalls], [
      70 * MiB,
      calls ??= into.stats().backendCalls,
    ]);
    await pool.wake();
    [check, marked(scratch, 2), marked(keys, 3)].forEach((each) => each());
  }
});

sleeping("While it sleeps, buffers can be freed and nothing else", async ({ device, newPool }) => {
  const pool = newPool();
  const { stream, buffers, graphs } = furnish(device, pool);
  const [x] = buffers;
  const part = x.subarray(8);
  const budget = pool.budget({ limit: "1GiB" });
  const memory = pool.graphMemory();
  const asleep = pool.sleep();
  const uses = [
    ...[() => pool.allocate(256, stream), () => pool.tryAllocate(256), () => budget.allocate(256), () => pool.scope()],
    ...[() => pool.allocateResizable(1, { maxByteLength: 1 }), () => pool.graphMemory(), () => pool.snapshot()],
    ...[() => pool.emptyCache(), () => pool.setLimit(GiB), () => stream.capture(() => {}, { memory })],
    ...[
      () => x.address,
      () => x.fill(0),
      () => part.read(),
      () => buffers[3].resize(0),
      ...graphs.map((g) => () => g.launch()),
    ],
  ];
  for (const wait of [undefined, asleep]) {
    await wait;
    for (const use of uses) assert.throws(use, { name: "TypeError", message: /asleep/ });
    for (const use of [pool.allocateAsync(1), x.readAsync(), pool.sleep()]) await assert.rejects(use, /asleep/);
  }
  for (const each of [...buffers.slice(1), ...graphs]) each[Symbol.dispose]();
  await Promise.all([pool.wake(), pool.wake()]);
  assertFilled(x, 1, { byteLength: 1 });
  assert.ok(pool.stats().reservedBytes <= (16 + 20 + 4) * MiB, "what was freed does not come back");
  await pool.wake();
});

sleeping(
  "A wake that finds no room loses nothing, and works when tried again",
  async ({ device, newPool, leaveFree }) => {
    const pool = newPool();
    const { check } = furnish(device, pool);
    const large = marked(pool.allocate(200 * MiB), 7);
    await pool.sleep();
    {
      using _other = leaveFree(100 * MiB);
      const { free } = device.memoryInfo();
      const error = await pool.wake().catch((error) => error);
      assert.ok(error instanceof OutOfMemoryError, error);
      assert.match(error.message, /another process[^]*still asleep/);
      assert.deepEqual([pool.asleep, pool.stats().reservedBytes, device.memoryInfo().free], [true, 0, free]);
    }
    {
      // The room goes while the pages are coming back.
      const waking = pool.wake();
      while (pool.stats().reservedBytes === 0) await new Promise((resolve) => setImmediate(resolve));
      using _other = leaveFree(40 * MiB);
      await assert.rejects(waking, OutOfMemoryError);
      assert.deepEqual([pool.asleep, pool.stats().reservedBytes], [true, 0]);
    }
    await pool.wake();
    [check, large].forEach((each) => each());
  },
);

sleeping("A sleep that finds no host memory leaves the pool awake and whole", async (env) => {
  const pool = env.newPool();
  const { check, buffers } = furnish(env.device, pool);
  const into = env.newPinnedPool({ limit: "40MiB" });
  pool.allocate(100 * MiB).free();
  const { reservedBytes } = pool.stats();
  await assert.rejects(pool.sleep({ into, discard: [buffers[0]] }), /Out of pinned host memory[^]*needs .* in all/);
  assert.equal(pool.stats().reservedBytes, reservedBytes);
  assert.deepEqual([pool.asleep, into.stats().liveBuffers], [false, 0]);
  check();
});

sleeping("Two pools take turns on a GPU that holds one, and the event loop turns", async ({ newPool, leaveFree }) => {
  const pools = [newPool(), newPool()];
  const checks = [];
  for (const pool of pools) await pool.sleep().then(() => pool.wake());
  using _rest = leaveFree(400 * MiB);
  for (const [i, pool] of pools.entries()) {
    checks.push(marked(pool.allocate(256 * MiB), i + 1));
    await pool.sleep();
  }
  for (const [i, pool] of pools.entries()) {
    let turns = 0;
    for (const waking = pool.wake(); pool.asleep; turns++) await Promise.race([waking, new Promise(setImmediate)]);
    assert.ok(turns >= 4, `${turns} turns`);
    checks[i]();
    await pool.sleep();
  }
});

sleeping(
  "A request that was waiting is served after the wake, and wake() may follow sleep() at once",
  async ({ newPool }) => {
    const pool = newPool({ limit: "16MiB" });
    const x = pool.allocate(12 * MiB);
    const waiting = pool.allocateAsync(12 * MiB);
    const asleep = pool.sleep();
    x.free();
    await Promise.all([asleep, pool.wake()]);
    marked(await waiting, 1)();
  },
);

sleeping("Closing a pool at any step of its sleep leaks nothing", async ({ device, newPool, newPinnedPool }) => {
  const into = newPinnedPool();
  let ended = false;
  for (let turns = 0; !ended; turns += 1 + (turns >> 1)) {
    const pool = newPool({ debug: turns % 2 === 0 && { onReport() {} } });
    furnish(device, pool);
    const outcome = pool.sleep({ into }).then(() => pool.wake()).then(() => ended = true, (error) => error);
    for (let i = 0; i < turns; i++) await new Promise(setImmediate);
    pool.close();
    if (await outcome !== true) assert.match((await outcome).message, /pool (was|is) closed/);
    assert.deepEqual([pool.asleep, pool.stats().reservedBytes, into.stats().liveBuffers], [false, 0, 0]);
  }
});

sleeping("In debug mode, a discarded buffer wakes poisoned and guarded", async ({ newPool }) => {
  const pool = newPool({ debug: true });
  const x = pool.allocate(3 * MiB);
  x.fill(1);
  await pool.sleep({ discard: new Set([x]) });
  await pool.wake();
  assertFilled(x, 0xff);
  x.free();
});

sleeping("Misuse of sleep is named, and changes nothing", async ({ device, newPool, newPinnedPool }) => {
  const pool = newPool();
  const x = pool.allocate(256);
  const freed = pool.allocate(256);
  const closed = newPinnedPool();
  freed.free();
  closed.close();
  for (
    const [options, message] of [
      [{ discard: x }, /list of buffers, not a DeviceBuffer/],
      [{ discard: [7] }, /takes buffers, not 7/],
      [{ discard: [freed] }, /Use after free/],
      [{ discard: [x.subarray(1)] }, /not a subarray/],
      [{ discard: [newPool().allocate(1)] }, /another pool's/],
      [{ into: pool }, /must be a PinnedPool/],
      [{ into: closed }, /is closed/],
      [{ level: 2 }, /Unknown option "level"/],
    ]
  ) await assert.rejects(pool.sleep(options), { name: "TypeError", message });
  await assert.rejects(new MemoryPool(device, { backend: "mempool" }).sleep(), /"expandable", not "mempool"/);
  let inCapture;
  device.createStream().capture(() => void (inCapture = pool.sleep()));
  await assert.rejects(inCapture, /being captured/);
  assert.equal(pool.asleep, false);
});

sleeping("What is freed during the sleep does not come back, though its streams are busy", async (env) => {
  const pool = env.newPool();
  const [own, other] = [env.device.createStream(), env.device.createStream()];
  const check = marked(pool.allocate(20 * MiB, own), 1);
  const shared = pool.allocate(50 * MiB, own);
  const freed = [
    shared,
    pool.allocate(50 * MiB, own),
    pool.allocateResizable(50 * MiB, { maxByteLength: GiB, stream: own }),
  ];
  shared.recordStream(other);
  await pool.sleep();
  for (const stream of [own, other]) env.probes.busy(stream);
  for (const buffer of freed) buffer.free();
  await pool.wake();
  assert.equal(pool.stats().reservedBytes, 20 * MiB);
  check();
});

sleeping("A waiter's handler may put the pool back to sleep as it wakes", async ({ newPool }) => {
  let again;
  const pool = newPool({ limit: "64MiB", onPressure: () => again === null && (again = pool.sleep()) });
  const check = marked(pool.allocate(40 * MiB), 7);
  const refused = assert.rejects(pool.allocateAsync(40 * MiB), /asleep/);
  await pool.sleep();
  again = null;
  await pool.wake();
  await Promise.all([pool.wake(), again, refused]);
  check();
});

Deno.test("Sleep waits for another GPU's graph, on whichever stream it was launched [simulated]", async () => {
  using first = simulated();
  using second = simulated({}, first.context.driver);
  const pool = new MemoryPool(first, { backend: "expandable" });
  const stream = second.createStream();
  const [x, far] = [pool, new MemoryPool(second)].map((each) => each.allocate(256));
  x.fill(1);
  stream.capture(() => {
    x.recordStream(stream);
    loadProbes(second).busy(stream);
    far.fill(1, { stream });
  }).launch(second.defaultStream);
  const end = second.defaultStream.record();
  await pool.sleep();
  assert.equal(end.query(), true);
});
