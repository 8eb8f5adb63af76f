// Shortages that something could relieve: another pool, a cache, memory taken up front, or a graph that has gone.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { assertFilled, contract, DEVICE_BACKENDS, GiB, MiB, simulated } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

const HEAD = { byteLength: 256 };

/** For a case that needs a GPU of a certain size. */
function onGpuOf(memory, name, body) {
  for (const backend of DEVICE_BACKENDS) {
    Deno.test(`${name} [simulated, ${backend}]`, async () => {
      using device = simulated({ memory });
      await body({ device, backend, newPool: (options) => new MemoryPool(device, { backend, ...options }) });
      checkPools(device);
    });
  }
}

contract("An idle cache gives way to another pool's request, or to its wake", async ({ newPool, leaveFree }) => {
  const sleeper = newPool({ backend: "expandable" });
  const kept = sleeper.allocate(600 * MiB);
  kept.fill(1, HEAD);
  await sleeper.sleep();
  using _ballast = leaveFree(GiB);
  const [idle, other] = [newPool(), newPool()];
  const fillCache = () => {
    using x = idle.allocate(700 * MiB);
    x.fill(1, HEAD);
  };
  fillCache();
  other.allocate(600 * MiB).free();
  fillCache();
  await sleeper.wake();
  assertFilled(kept, 1, HEAD);
});

contract("In a capture, onPressure evicts no more than the request needs", ({ device, newPool }) => {
  const stream = device.createStream();
  const cache = [];
  const pool = newPool({ limit: "64MiB", onPressure: () => cache.pop()?.free() });
  for (let i = 0; i < 8; i++) cache.push(pool.allocate(8 * MiB, stream));
  for (const buffer of cache) buffer.fill(1, HEAD);
  stream.capture(() => pool.allocate(8 * MiB).fill(2, HEAD)).launch();
  assert.equal(cache.length, 7);
  for (const buffer of cache) assertFilled(buffer, 1, HEAD);
});

contract("Memory that was taken up front serves resizable buffers and graph memory too", ({ device, newPool }) => {
  const stream = device.createStream();
  const uses = [
    (pool) => pool.allocateResizable(2 * MiB, { maxByteLength: GiB }),
    (pool) => stream.capture(() => pool.allocate(8 * MiB).free(), { memory: pool.graphMemory() }),
  ];
  for (const use of uses) {
    using pool = newPool({ limit: GiB, initialSize: GiB });
    const small = pool.allocate(256);
    small.fill(1);
    use(pool);
    assertFilled(small, 1);
  }
});

onGpuOf("16GiB", "A small survivor strands no third of the GPU", ({ newPool }) => {
  const pool = newPool();
  pool.allocate(7 * GiB).free();
  pool.allocate(128 * MiB);
  assert.equal(pool.allocate(10 * GiB).byteLength, 10 * GiB);
});

onGpuOf("16GiB", "Graph memory shrinks when its largest graph is closed", ({ device, newPool }) => {
  const pool = newPool();
  const stream = device.createStream();
  const memory = pool.graphMemory();
  const output = pool.allocate(256);
  const [small, large] = [64 * MiB, 10 * GiB].map((bytes) =>
    stream.capture(() => {
      using temporary = pool.allocate(bytes);
      temporary.fill(7, { offset: bytes - 256 });
      output.copyFrom(temporary, { sourceOffset: bytes - 256 });
    }, { memory })
  );
  large.launch();
  large.close();
  pool.allocate(8 * GiB);
  output.fill(0);
  small.launch();
  assertFilled(output, 7);
});

onGpuOf("80GiB", "emptyCache keeps what it is asked to, in a form that serves", ({ newPool, backend }) => {
  const pool = newPool();
  const four = (bytes) => Array.from({ length: 4 }, () => pool.allocate(bytes));
  for (const bytes of [100 * MiB, GiB]) for (const buffer of four(bytes)) buffer.free();
  pool.emptyCache({ keep: "512MiB" });
  const { backendCalls, reservedBytes } = pool.stats();
  four(100 * MiB);
  assert.ok(reservedBytes <= 512 * MiB && pool.stats().backendCalls - backendCalls <= 1, backend);
});

onGpuOf(1000 * MiB, "What the pool has given back to the driver serves a resizable buffer", ({ newPool }) => {
  const pool = newPool();
  const filled = (bytes) => {
    const buffer = pool.allocate(bytes * MiB);
    buffer.fill(1, HEAD);
    return buffer;
  };
  [400, 300].map(filled)[0].free();
  filled(100);
  assert.equal(pool.allocateResizable(450 * MiB, { maxByteLength: GiB }).byteLength, 450 * MiB);
});

/** "+id:bytes@stream" allocates and fills. "-id" frees, and "-id@stream" first fills on that stream. */
const LOOP = `+0:65M@2 -0 +3:30456@2 +5:97M@0 +6:1M@2 -6 -5 +9:166006@0 +11:10M@1 +13:7M@0 +14:1M@0 -13 -11 +18:2M@0 -3
  -18@1 -14 +45:92M@0 +46:21252@1 +50:5M@0 -45 +62:68M@3 +64:32M@0 +67:16M@3 +70:3M@0 -67@0 +73:11M@0 +77:15M@3 +80:1M@0
  +81:9M@0 -46@0 -9 +88:24M@0 -50 -62 -64 -70 -73 -77 -80 -81 -88`;

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`A loop on four streams that fits once fits on every schedule [simulated, ${backend}]`, () => {
    const operations = [...LOOP.matchAll(/(\d+)(?::(\d+)(M)?)?(?:@(\d))?/g)];
    for (let seed = 0; seed < 20; seed++) {
      using device = simulated({ seed });
      const pool = new MemoryPool(device, { backend, limit: 212 * MiB });
      const streams = Array.from({ length: 4 }, () => device.createStream());
      const held = [];
      for (let pass = 0; pass < 20; pass++) {
        for (const [, id, size, inMiB, on] of operations) {
          if (size) held[id] = pool.allocate(size * (inMiB ? MiB : 1), streams[on]);
          if (on) held[id].fill(1, { byteLength: 1, stream: streams[on] });
          if (!size) held[id].free();
        }
      }
      assert.equal(pool.stats().liveBuffers, 0);
    }
  });
}
