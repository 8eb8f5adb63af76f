// Makes each driver call of a scenario fail in turn. The failed step is then simply run again.
import assert from "node:assert/strict";
import { CudaError, MemoryPool, OutOfMemoryError, PinnedPool } from "../mod.ts";
import { assertNoLeaks, DEVICE_BACKENDS, driverMethods, MiB, simulated } from "./support/contract.ts";
import { checkPools } from "./support/invariants.ts";
import { PTX } from "./support/probe.ptx.ts";

const HEAD = { byteLength: 256 };

/** Yields steps, each of which may be repeated after it fails. */
function* scenario(device, options) {
  let pool, pinned, a, b, module, stamp, kept, host, x, y, graph, scope;
  const holds = (buffer, byte, stream) =>
    assert.deepEqual([...new Set(buffer.read(undefined, { ...HEAD, stream }))], [byte]);
  yield () => pool = new MemoryPool(device, { limit: "65MiB", initialSize: "8MiB", history: true, ...options });
  yield () => pinned = new PinnedPool(device);
  yield () => a = device.createStream();
  yield () => b = device.createStream();
  yield () => module = device.loadModule(PTX);
  yield () => stamp = module.kernel("stamp", ["buffer", "u32", "u32", "u32"]);
  yield () => kept = pool.allocate(1000);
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
  yield () => a.done();
  yield () => pool.emptyCache();
  yield () => [pool.stats(), pool.summary(), pool.snapshot(), pool.resetPeakStats()];
  yield () => [holds(kept, 7), holds(host, 7)];
  yield () => kept.free();
  yield () => assert.equal(pool.stats().liveBuffers, 0);
  for (const resource of [module, pool, device]) yield () => resource.close();
}

/** Returns the name of the call that failed, or undefined if the scenario has fewer calls. */
async function run(options, failAt, code) {
  const device = simulated(), { driver } = device.context;
  let calls = 0, depth = 0, failed;
  for (const name of driverMethods(driver).filter((name) => !/View$/.test(name))) {
    const real = driver[name].bind(driver);
    driver[name] = (...args) => {
      if (depth === 0 && ++calls === failAt) {
        failed = name;
        // CUDA ends a capture even when it reports a failure.
        if (name === "endCapture") driver.destroyGraph(real(...args));
        throw new CudaError(code, `${name} was made to fail`);
      }
      depth++;
      try {
        return real(...args);
      } finally {
        depth--;
      }
    };
  }
  try {
    for (const step of scenario(device, options)) {
      try {
        await step();
      } catch (error) {
        if (!(error instanceof CudaError || error instanceof OutOfMemoryError) || failed === undefined) throw error;
        checkPools(device);
        await step();
      }
    }
    assertNoLeaks(driver);
  } catch (cause) {
    throw new Error(`With call ${failAt} (${failed}) failing with ${code}: ${cause.message}`, { cause });
  }
  return failed;
}

for (
  const options of [...DEVICE_BACKENDS.map((backend) => ({ backend })), {
    debug: { onReport: assert.fail },
    backend: "mempool",
  }]
) {
  Deno.test(`Any driver call may fail, and nothing is lost [simulated, ${options.debug ? "debug" : options.backend}]`, async () => {
    const kinds = new Set();
    // Debug mode reads whole buffers back, and is swept more coarsely.
    for (let at = 1, name; (name = await run(options, at, 999)) !== undefined; at += options.debug ? 9 : 1) {
      kinds.add(name);
      if (/alloc|create|map|grant|reserve/i.test(name)) await run(options, at, 2);
    }
    assert.ok(kinds.size >= (options.debug ? 8 : 20), `${[...kinds]}`);
  });
}
