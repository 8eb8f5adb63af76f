// Makes each driver call of a scenario fail in turn. The failed step is then simply run again.
import assert from "node:assert/strict";
import { devNull } from "node:os";
import { CudaError, MemoryPool, OutOfMemoryError, PinnedPool } from "../../mod.ts";
import {
  assertFilled,
  assertNoLeaks,
  contract,
  DEVICE_BACKENDS,
  driverMethods,
  failing,
  MiB,
  simulated,
} from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";
import { PTX } from "../support/probe.ptx.ts";

const HEAD = { byteLength: 256 };

/** Yields steps, each of which may be repeated after it fails. */
function* scenario({ device, second, library }, options) {
  let pool;
  let pinned;
  let a;
  let b;
  let module;
  let stamp;
  let kept;
  let host;
  let x;
  let y;
  let graph;
  let scope;
  const holds = (buffer, byte, stream) => assertFilled(buffer, byte, { ...HEAD, stream });
  const watched = { history: true, onOutOfMemory: () => true };
  yield () => pool = new MemoryPool(device, { limit: "65MiB", initialSize: "8MiB", ...watched, ...options });
  yield () => pinned = new PinnedPool(device, { limit: "2.5MiB" });
  yield () => a = device.createStream();
  yield () => b = device.createStream();
  yield () => module = device.loadModule(PTX);
  yield () => stamp = module.kernel("stamp", ["buffer", "u32", "u32", "u32"]);
  yield () => kept = pool.allocate(1000);
  yield () => kept.fill(Uint16Array.of(1));
  yield () => kept.fill(1);
  yield () => kept.write(new Uint8Array(256).fill(7));
  yield () => host = pinned.allocate(256);
  yield () => host.copyFrom(kept, { ...HEAD, stream: a });

  // Holes, then a request that needs another stream's memory, releasing or moving.
  yield () => scope = pool.scope();
  for (let i = 0; i < 5; i++) {
    yield () => x = scope.allocate(10 * MiB, a);
    yield () => x.fill(2, { stream: i % 2 ? a : b });
    if (i === 2) y = scope.keep(x);
  }
  yield () => scope.close();
  yield () => x = pool.allocate(30 * MiB, b);
  yield () => stamp.launch({ grid: 1, block: 1, stream: a }, x, 1, 0, 0);
  yield () => {
    try {
      pool.allocate(50 * MiB);
    } catch (error) {
      if (error instanceof OutOfMemoryError) return;
      throw error;
    }
    assert.fail("There was room");
  };
  let waiting;
  yield () => void (waiting = pool.allocateAsync(36 * MiB, { stream: a }).catch(() => {}));
  yield () => x.free();
  yield async () => x = await waiting ?? await pool.allocateAsync(36 * MiB, { stream: a });
  yield () => x.free();
  yield () => holds(y, 2, b);

  yield () =>
    graph = a.capture(() => {
      using scratch = pool.allocate(12 * MiB, a);
      scratch.write(new Uint8Array(256).fill(3));
      b.wait(a.record());
      y.copyFrom(scratch, { ...HEAD, stream: b });
    });
  yield () => graph.launch(b);
  yield async () => assert.equal((await y.readAsync(new Uint8Array(1), { stream: b }))[0], 3);
  yield () => graph.close();
  yield () => b.close();
  yield () => y.free();
  yield () => pool.stats();
  yield () => a.done();

  // On `expandable`, a loan: one that is freed on a busy stream, and one that outlives the rest of its view.
  const row = [];
  let lender;
  yield () => lender = new MemoryPool(device, { ...options, limit: "24MiB", log: undefined });
  for (let i = 0; i < 5; i++) yield () => row[i] = lender.allocate(4 * MiB - 512, a);
  for (const i of [0, 2, 4]) yield () => row[i].free();
  for (const size of [10, 6]) {
    yield () => x = lender.allocate(size * MiB, a);
    yield () => x.fill(size, { offset: 5 * MiB, byteLength: 256 });
    if (size === 6) yield () => lender.emptyCache();
    yield () => assertFilled(x, size, { offset: 5 * MiB, byteLength: 256 });
    yield () => x.free();
  }
  yield () => assert.ok(options.backend !== "expandable" || lender.stats().pageMoves > 0);
  for (const i of [1, 3]) yield () => row[i].free();
  yield () => lender.close();

  // Another library's stream, a second GPU, and pinned memory under pressure.
  let handle = library((driver) => driver.createStream(true));
  let wrapped;
  let farPool;
  let far;
  let big;
  yield () => wrapped = device.wrapStream(Deno.UnsafePointer.create(handle));
  yield () => (x = pool.allocate(MiB, wrapped)).label = "x";
  yield () => x.write(new Uint8Array(256).fill(9));
  yield () => farPool = new MemoryPool(second, { ...options, log: undefined });
  yield () => far = farPool.allocate(256);
  yield () => far.copyFrom(x, HEAD);
  yield () => holds(far, 9);
  yield () => far.free();
  yield () => big = pinned.allocate(MiB, wrapped);
  yield () => big.view().fill(4, 0, 256);
  yield () => x.copyFrom(big, HEAD);
  yield () => big.free();
  yield () => big = pinned.allocate(2 * MiB);
  yield () => big.fill(5, HEAD);
  yield () => x.readAsync(big.view().subarray(0, 256));
  yield () => holds(big, 4);
  yield () => x.free();
  handle = library((driver) => {
    driver.destroyStream(handle);
    return driver.createStream();
  });
  yield () => wrapped = device.wrapStream(Deno.UnsafePointer.create(handle));
  yield () => wrapped.close();
  library((driver) => driver.destroyStream(handle));

  yield () => pool.emptyCache();
  yield () => [pool.stats(), pool.summary(), pool.snapshot(), pool.resetPeakStats()];
  yield () => [holds(kept, 7), holds(host, 7)];
  yield () => kept.free();
  yield () => assert.equal(pool.stats().liveBuffers, 0);
  for (const resource of [module, pool]) yield () => resource.close();
}

function closing(...devices) {
  return devices.map((device) => () => device.close());
}

/** The same for the calls that serve a model. */
function* servingScenario({ device, inPairs }, options) {
  let pool;
  let into;
  let a;
  let b;
  let memory;
  let keys;
  let output;
  let budget;
  let x;
  const graphs = [];
  const holds = (buffer, byte, offset = 0) => assertFilled(buffer, byte, { ...HEAD, offset });
  yield () => pool = new MemoryPool(device, { limit: "32MiB", history: true, onPressure() {}, ...options });
  yield () => into = new PinnedPool(device);
  yield () => a = device.createStream();
  yield () => b = device.createStream();
  yield () => budget = pool.budget({ limit: "30MiB" });
  yield () => x = budget.tryAllocate(24 * MiB, a) ?? budget.allocate(24 * MiB, a);
  yield () => x[Symbol.dispose]();
  yield () => output = pool.allocate(256, a);
  yield () => keys = pool.allocateResizable(MiB, { maxByteLength: 64 * MiB, stream: a });
  yield () => keys.resize(10 * MiB);
  yield () => keys.subarray(9 * MiB).fill(1, { ...HEAD, stream: b });
  yield () => keys.resize(3 * MiB);
  yield () => keys.resize(5 * MiB);
  yield () => keys.fill(2, { ...HEAD, offset: 4 * MiB });
  yield () => pool.emptyCache({ keep: "12MiB" });
  yield () => memory = pool.graphMemory();
  for (const size of [2, 6]) {
    const step = () => {
      for (let i = 0; i < 2; i++) {
        using temporary = pool.allocate(size * MiB, a);
        temporary.copyFrom(keys, { ...HEAD, sourceOffset: 4 * MiB });
        b.wait(a.record());
        output.copyFrom(temporary, { ...HEAD, stream: b });
        assert.ok(temporary.address > 0);
        a.wait(b.record());
      }
    };
    yield () => graphs.push(a.capture(step, { memory }));
  }
  yield () => graphs[0].launch(b);
  yield () => graphs[1].launch(a);
  yield () => pool.setLimit("16MiB");
  for (const host of options.backend === "expandable" ? [undefined, into] : []) {
    yield () => x = pool.allocate(1000);
    yield async () => {
      if (inPairs) await pool.wake();
      assert.equal(pool.asleep, false, "a sleep that failed has left it awake");
      await pool.sleep({ into: host, discard: [x] });
    };
    yield () => x[Symbol.dispose]();
    yield async () => {
      assert.ok(pool.asleep && (inPairs || pool.stats().reservedBytes === 0), "a wake that failed has left it asleep");
      await pool.wake();
    };
  }
  yield () => output.fill(0);
  yield () => graphs[0].launch();
  yield () => [holds(output, 2), holds(keys, 2, 4 * MiB)];
  for (const resource of [...graphs, memory, keys, output]) yield () => resource[Symbol.dispose]();
  yield () => pool.emptyCache();
  yield () => assert.deepEqual([pool.stats().reservedBytes, into.stats().liveBuffers], [0, 0]);
  yield () => pool.close();
}

/** The same for sharing, and for what a kernel's author uses. */
function* sharingScenario({ device, second }, options) {
  let pool;
  let a;
  let b;
  let x;
  let token;
  let y;
  let event;
  let opened;
  let wrapped;
  let start;
  let end;
  yield () => pool = new MemoryPool(device, { limit: "8MiB", ...options });
  yield () => a = device.createStream();
  yield () => b = second.createStream();
  yield () => x = pool.allocateShared(3 * MiB, a);
  yield async () => token = await x.share();
  yield async () => y = await second.openShared(token, { stream: b });
  yield () => event = device.createSharedEvent();
  yield () => opened = second.openSharedEvent(event.token);
  yield () => start = a.record({ timing: true });
  yield () => x.fill(4, HEAD);
  yield () => event.record(a);
  yield () => end = a.record({ timing: true });
  yield () => b.wait(opened);
  yield () => assertFilled(y, 4, HEAD);
  yield () => end.elapsedSince(start);
  for (const resource of [x, event]) yield () => resource[Symbol.dispose]();
  yield () => pool.emptyCache();
  yield () => wrapped = second.wrapMemory(y.address, 256);
  yield () => assertFilled(wrapped, 4);
  yield () => y[Symbol.dispose]();
  yield () => second.synchronize();
  yield () => assert.deepEqual([pool.stats().reservedBytes, device.context.driver.machine.gpus[0].used], [0, 0]);
}

/** The same for buffers whose pages come and go, and for one that a capture places over a temporary. */
function* spillingScenario({ device }, options) {
  const layers = [];
  const TAIL = { offset: 17 * MiB, byteLength: 256 };
  const holds = (i, byte) => [HEAD, TAIL].forEach((range) => assertFilled(layers[i], byte, range));
  let pool;
  let a;
  let x;
  let graph;
  let sparse;
  yield () => pool = new MemoryPool(device, { limit: "40MiB", spillLimit: "72MiB", history: true, ...options });
  yield () => a = device.createStream();
  for (let i = 0; i < 3; i++) {
    yield () => layers[i] = pool.allocateSpillable(18 * MiB, a);
    for (const range of [HEAD, TAIL]) yield () => layers[i].fill(i + 1, range);
  }
  for (const i of [0, 1, 2, 0]) yield () => holds(i, i + 1);
  yield () => x = pool.allocate(30 * MiB);
  yield () => x[Symbol.dispose]();
  yield () => layers[1].prefetch();
  yield () => layers[1].hold().free();
  yield () => x = layers[2].hold({ stream: a });
  yield () => x.copyRanges(layers[0], [HEAD, { ...TAIL, sourceOffset: TAIL.offset }]);
  yield () => x[Symbol.dispose]();
  yield async () => x = await pool.allocateAsync(30 * MiB);
  yield () => x[Symbol.dispose]();
  yield () => pool.emptyCache();
  yield () => sparse = pool.allocateSparse(64 * MiB, a);
  yield () => sparse.commit(0, 6 * MiB);
  yield () =>
    graph = a.capture(() => {
      x[Symbol.dispose]();
      pool.allocate(256).free();
      using scope = pool.scope();
      x = scope.allocate(256);
      sparse.copyFrom(x);
      layers[1].copyFrom(x);
      scope.keep(x);
    });
  yield () => x.fill(2);
  yield () => graph.launch();
  yield () => sparse.decommit(2 * MiB);
  yield () => assertFilled(sparse, 2, HEAD);
  yield () => pool.setLimit("26MiB");
  for (const [i, byte] of [1, 2, 1].entries()) yield () => holds(i, byte);
  for (const resource of [graph, x, sparse, ...layers]) yield () => resource[Symbol.dispose]();
  yield () => pool.emptyCache();
  yield () => assert.deepEqual([pool.stats().reservedBytes, pool.stats().stagingBytes], [0, 0]);
  yield () => pool.close();
}

/** These make no CUDA call or keep their failures to themselves, or come before there is anything to lose. */
function fallible(driver) {
  return [
    ...driverMethods(driver).filter((name) =>
      !/View$|^(deviceName|properties|peekEvent|closeDescriptor|reclaimFromWorkers)$/.test(name) &&
      !/^(hostMemoryBytes|sharedHostBytes|refusesExcess)$/.test(name)
    ),
    "launch",
  ];
}

/** Calls `hear` before each driver call that is not another library's or the driver's own. It throws to fail the call. */
function intercept(device, hear) {
  const { driver } = device.context;
  const getKernel = driver.getKernel.bind(driver);
  let depth = 0;
  const unheard = (action) => {
    depth++;
    try {
      return action();
    } finally {
      depth--;
    }
  };
  driver.launch = (kernel, ...args) => kernel.launch(...args);
  driver.getKernel = (...args) => {
    const kernel = getKernel(...args);
    return { ...kernel, launch: (...args) => driver.launch(kernel, ...args) };
  };
  for (const name of fallible(driver)) {
    const real = driver[name].bind(driver);
    driver[name] = (...args) => {
      try {
        if (depth === 0) hear(name);
      } catch (error) {
        // CUDA ends a capture even when it reports a failure.
        if (name === "endCapture") unheard(() => driver.destroyGraph(real(...args)));
        throw error;
      }
      return unheard(() => real(...args));
    };
  }
  return (action) => unheard(() => device.context.call(action));
}

/**
 * Runs a scenario, and returns each step's calls. `codeFor(step, calls)` is asked at each call of a step's first try,
 * and gives the error code that the call is to fail with, if any. With `gap`, that many calls later one more fails.
 */
async function run(steps, options, codeFor, gap = 0) {
  const device = simulated();
  const { driver } = device.context;
  const second = simulated({}, driver);
  const calls = [];
  const failed = [];
  let firstTry = false;
  let untilSecond = 0;
  const library = intercept(device, (name) => {
    if (untilSecond > 0 && --untilSecond === 0) {
      failed.push(`then ${name}`);
      throw new CudaError(999, `${name} was made to fail too`);
    }
    const code = firstTry && calls.at(-1).push(name) && codeFor(calls.length - 1, calls.at(-1));
    if (!code) return;
    firstTry = false;
    untilSecond = gap;
    failed.push(`call ${calls.at(-1).length} (${name}) of step ${calls.length} with ${code}`);
    throw new CudaError(code, `${name} was made to fail`);
  });
  const all = [steps({ device, second, library, inPairs: gap > 0 }, options), closing(device, second)].values().flatMap(
    (each) => each,
  );
  try {
    for (const step of all) {
      calls.push([]);
      firstTry = true;
      for (let tries = gap > 0 ? 3 : 2; tries > 0; tries--) {
        try {
          await step();
          break;
        } catch (error) {
          const expected = error instanceof CudaError || error instanceof OutOfMemoryError;
          if (!expected || failed.length === 0 || tries === 1) throw error;
          firstTry = false;
          [device, second].forEach(checkPools);
        }
      }
      untilSecond = 0;
    }
    assertNoLeaks(driver);
  } catch (cause) {
    throw new Error(`${cause.message}, after failing ${failed.join(", ")}`, { cause });
  }
  return calls;
}

/**
 * Fails each `chosen` call of each step, and returns the names of all. One run fails a call in each step that still begins as it
 * does when nothing fails, which takes far fewer runs than there are calls.
 */
async function sweep(steps, options, chosen, gap) {
  const usual = await run(steps, options, () => undefined);
  const codesFor = (name) => /alloc|create|map|grant|reserve|import/i.test(name) ? [999, 2] : [999];
  const toFail = usual.map((calls) =>
    calls.flatMap((name, at) => chosen(at) ? codesFor(name).map((code) => ({ at, code })) : [])
  );
  for (let left; (left = toFail.flat().length) > 0;) {
    await run(steps, options, (step, calls) => {
      const due = toFail[step][0]?.at === calls.length - 1 && calls.every((name, at) => name === usual[step][at]);
      return due ? toFail[step].shift().code : undefined;
    }, gap);
    assert.ok(
      toFail.flat().length < left,
      `Step ${toFail.findIndex((each) => each.length > 0) + 1} makes other calls each time`,
    );
  }
  return usual.flat();
}

Deno.test("Any driver call may fail, and nothing is lost [simulated]", async (t) => {
  const swept = new Set();
  for (const [i, backend] of DEVICE_BACKENDS.entries()) {
    for (const debug of [false, { onReport: assert.fail }]) {
      for (const steps of [scenario, servingScenario, sharingScenario, spillingScenario]) {
        await t.step(`${steps.name}, ${backend}${debug ? ", debug" : ""}`, async () => {
          const log = steps === scenario ? devNull : undefined;
          // Debug mode reads whole buffers back, so the backends share out its calls.
          const chosen = (at) => !debug || steps === sharingScenario || at % 6 === 2 * i;
          for (const name of await sweep(steps, { backend, debug, log }, chosen)) swept.add(name);
        });
      }
    }
  }
  assert.deepEqual(fallible(simulated().context.driver).filter((name) => !swept.has(name)), []);
});

/** A rollback is at most a few calls long, and the try after it begins with what it has left undone. */
const MOST_GAP = Number(Deno.env.get("GPUPOOL_TEST_GAP") ?? 3);

Deno.test("Any two driver calls close together may fail, and nothing is lost [simulated]", async (t) => {
  for (const backend of DEVICE_BACKENDS) {
    for (const steps of [scenario, servingScenario, sharingScenario, spillingScenario]) {
      await t.step(`${steps.name}, ${backend}`, async () => {
        for (let gap = 1; gap <= MOST_GAP; gap++) await sweep(steps, { backend }, () => true, gap);
      });
    }
  }
});

for (
  const [backend, call, rollback] of [["expandable", "grantAccess", "unmapPage"], [
    "mempool",
    "syncStream",
    "freeAsync",
  ]]
) {
  contract(`If ${call} fails and ${rollback} cannot undo it, nothing is lost`, ({ device, newPool }) => {
    const stream = device.createStream();
    const pool = newPool();
    {
      using _call = failing(device, call);
      using _rollback = failing(device, rollback);
      // In a capture, mempool allocates on a stream of its own and waits for that.
      assert.throws(() => stream.capture(() => pool.allocate(8 * MiB, stream)), /made to fail/);
      newPool({ backend: "mempool" }).close();
    }
    const x = pool.allocate(8 * MiB, stream);
    x.fill(1);
    assertFilled(x, 1, HEAD);
    x.free();
    pool.emptyCache();
    assert.equal((pool.stats().driver ?? pool.stats()).reservedBytes, 0);
  }, [backend]);
}

Deno.test("A new stream that could be neither set up nor destroyed goes when the device closes", () => {
  const device = simulated();
  const { driver } = device.context;
  const handle = device.context.call(() => driver.createStream());
  device.wrapStream(Deno.UnsafePointer.create(handle));
  driver.destroyStream(handle);
  {
    using _call = failing(device, "waitForAll");
    using _rollback = failing(device, "destroyStream");
    assert.throws(() => device.createStream(), /made to fail/);
  }
  device.close();
  assertNoLeaks(driver);
});

Deno.test("allocateAsync rejects, and does not wait for ever, if the driver cannot say when work has finished", async () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend: "malloc", limit: "40MiB" });
  const stream = device.createStream();
  const [, large] = [MiB, 30 * MiB].map((bytes) => pool.allocate(bytes, stream));
  large.fill(1, HEAD);
  large.free();
  const { timeline } = stream;
  timeline.done = () => Promise.reject(new CudaError(999, "The query was made to fail"));
  await assert.rejects(pool.allocateAsync(36 * MiB, { stream }), /made to fail/);
  delete timeline.done;
  assert.equal((await pool.allocateAsync(36 * MiB, { stream })).byteLength, 36 * MiB);
});
