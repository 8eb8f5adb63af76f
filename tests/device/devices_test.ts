// Several GPUs are tested on the simulated driver only.
import assert from "node:assert/strict";
import { MemoryPool, PinnedPool } from "../../mod.ts";
import { createSimulatedDevice } from "../../src/entry/testing.ts";
import {
  assertFilled,
  assertNoLeaks,
  DEVICE_BACKENDS,
  MiB,
  NO_GPU,
  runProgram,
  simulated,
  testUnless,
} from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";

function twoGpus() {
  const zero = simulated();
  const { driver } = zero.context;
  return { driver, zero, one: simulated({}, driver) };
}

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`Calls go to their own GPU, and leave the current one alone [${backend}]`, async () => {
    const { driver, zero, one } = twoGpus();
    driver.setContext(zero.context.handle);
    const pool = new MemoryPool(one, { backend });
    const stream = one.createStream();
    const x = pool.allocate(64 * MiB, stream);
    loadProbes(zero).busy(zero.defaultStream);
    assert.equal(zero.memoryInfo().total - zero.memoryInfo().free, 0);
    stream.capture(() => x.fill(1)).launch();
    await x.readAsync(new Uint8Array(4));
    const y = pool.allocate(64 * MiB, stream);
    y.fill(2);
    y.free();
    const written = stream.record();
    pool.emptyCache();
    assert.ok(written.query());
    assert.equal(zero.defaultStream.timeline.idle(), false, "the other GPU is not waited for");
    assert.throws(() => pool.allocate(2 ** 38), { name: "OutOfMemoryError" });
    one.close();
    assert.equal(driver.currentContext(), zero.context.handle);
    zero.close();
    assertNoLeaks(driver);
  });

  Deno.test(`A copy between GPUs keeps its source until it is done [${backend}]`, () => {
    for (const runOnSource of [false, true]) {
      using zero = createSimulatedDevice();
      using one = createSimulatedDevice();
      const [from, to] = [zero, one].map((device) => new MemoryPool(device, { backend }));
      const source = from.allocate(MiB);
      const target = to.allocate(MiB);
      const stream = (runOnSource ? zero : one).createStream();
      source.fill(1);
      target.copyFrom(source, { stream });
      source.free();
      from.allocate(MiB).fill(2);
      zero.defaultStream.synchronize();
      from.close();
      assertFilled(target, 1);
    }
  });
}

Deno.test("Mixing devices throws, but pinned memory and events serve both", () => {
  const { zero, one } = twoGpus();
  const pool = new MemoryPool(zero);
  const x = pool.allocate(4);
  const foreign = one.createStream();
  for (
    const mix of [
      () => pool.allocate(4, foreign),
      () => pool.allocate(4, one.defaultStream),
      () => x.fill(1, { stream: foreign }),
      () => x.copyFrom(pool.allocate(4), { stream: foreign }),
      () => loadProbes(one).stamp.launch({ grid: 1, block: 1 }, x, 1, 0, 0),
      () => loadProbes(zero).busy(foreign),
      () => zero.createStream().capture(() => {}).launch(foreign),
      () => zero.wrapStream(foreign.pointer),
    ]
  ) assert.throws(mix, { name: "TypeError", message: /another (Device|GPU)/ });

  const host = new PinnedPool(zero).allocate(4);
  const y = new MemoryPool(one).allocate(4, foreign);
  x.fill(3);
  host.copyFrom(x);
  foreign.wait(zero.defaultStream.record());
  y.copyFrom(host);
  assertFilled(y, 3);
});

const OPEN = {
  simulated: `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    import { PROBE_TWINS } from "ROOT/tests/support/probes.ts";
    const device = createSimulatedDevice({ kernels: PROBE_TWINS });`,
  cuda: `import { openDevice } from "ROOT/mod.ts"; const device = openDevice();`,
};
const PRELUDE = `import { MemoryPool, PinnedPool } from "ROOT/mod.ts";
  import { loadProbes } from "ROOT/tests/support/probes.ts";`;

for (const [kind, open] of Object.entries(OPEN)) {
  const skip = kind === "cuda" && NO_GPU;

  testUnless(skip, `Workers run pools and captures side by side [${kind}]`, async () => {
    const { stdout, stderr } = await runProgram(
      `${PRELUDE} ${open}
      if (!self.name) {
        const results = [1, 2, 3].map((name) => new Promise((resolve) => {
          new Worker(import.meta.url, { type: "module", name: String(name) }).onmessage = ({ data }) => resolve(data);
        }));
        console.log(String(await Promise.all(results)));
      } else {
        const stream = device.createStream(), tag = Number(self.name);
        let right = 0;
        for (let i = 0; i < 50; i++) {
          using pool = new MemoryPool(device);
          const x = pool.allocate(100000 * (i + 1), stream);
          using graph = stream.capture(() => x.fill(tag));
          graph.launch();
          right += (await x.readAsync(new Uint8Array(1000))).every((byte) => byte === tag);
        }
        device.close();
        postMessage(right);
        close();
      }`,
      ["--allow-ffi", "--allow-read"],
    );
    assert.equal(stdout + stderr, "50,50,50\n");
  });

  testUnless(skip, `A sticky fault is named by every later call, and closing still works [${kind}]`, async () => {
    const { stdout, stderr } = await runProgram(`${PRELUDE} ${open}
      import assert from "node:assert/strict";
      const pool = new MemoryPool(device), pinned = new PinnedPool(device), stream = device.createStream();
      const x = pool.allocate(8), shared = pool.allocate(8), view = pinned.allocate(8).view(), probes = loadProbes(device);
      const graph = stream.capture(() => x.fill(1, { stream }));
      graph.launch();
      shared.recordStream(stream);
      await x.readAsync();
      probes.stampAt.launch({ grid: 1, block: 1, stream }, 256, 1, 0, 50000);
      const waits = [stream.done(), x.readAsync(undefined, { stream }), stream.record().done()];
      await Promise.all(waits.map((wait) => assert.rejects(wait, { name: "CudaError", code: 700 })));
      const calls = [() => x.fill(1), () => x.read(), () => pool.allocate(2 ** 30), () => device.createStream(),
        () => graph.launch(), () => stream.synchronize(), () => pool.emptyCache(), () => probes.busy(stream)];
      for (const call of calls) assert.throws(call, { code: 700, message: /first fault: .*illegal/i });
      assert.equal(pool.stats().liveBuffers, 2);
      shared.free();
      for (const resource of [graph, stream, pool, device]) resource.close();
      console.log("closed", view.length);`);
    assert.equal(stdout + stderr, "closed 0\n");
  });

  testUnless(skip, `Leaving with pools open and work queued keeps the exit code [${kind}]`, async () => {
    const endings = [[0, ""], [7, "Deno.exit(7);"], [1, "throw new Error();"], [0, "worker"]];
    await Promise.all(endings.map(async ([expected, ending]) => {
      const work =
        `const stream = device.createStream(), x = new MemoryPool(device, { backend: Deno.env.get("BACKEND") }).allocate(2 ** 22, stream);
        loadProbes(device).busy(stream, 100);
        x.copyFrom(new PinnedPool(device).allocate(2 ** 22));
        stream.done();`;
      const body = ending !== "worker" ? work + ending : `if (self.name) { ${work} postMessage(0); } else {
        const worker = new Worker(import.meta.url, { type: "module", name: "w" });
        worker.onmessage = () => worker.terminate();
      }`;
      for (let run = 0; run < (kind === "cuda" ? 2 : 1) * DEVICE_BACKENDS.length; run++) {
        const { code, stderr } = await runProgram(`${PRELUDE} ${open} ${body}`, ["-A"], {
          env: { BACKEND: DEVICE_BACKENDS[run % DEVICE_BACKENDS.length] },
        });
        assert.equal(code, expected, stderr);
      }
    }));
  });
}

Deno.test("Closing a pool waits for another GPU's graph, on whichever stream it was launched", () => {
  const { zero, one } = twoGpus();
  const pinned = new PinnedPool(zero);
  const host = pinned.allocate(8);
  const stream = one.createStream();
  const x = new MemoryPool(one).allocate(8, stream);
  host.fill(4);
  stream.capture(() => x.copyFrom(host)).launch(one.createStream());
  pinned.close();
  one.synchronize();
  assertFilled(x, 4);
});
