// What fits once fits every time.
import assert from "node:assert/strict";
import { MemoryPool, OutOfMemoryError } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { ALL_BACKENDS, contract, GiB, KiB, MiB, simulated } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

contract("A loop that fits its limit once fits it every time", ({ newPool }) => {
  const pool = newPool({ limit: 1000 * MiB });
  for (let round = 0; round < 5; round++) {
    const a = pool.allocate(800 * MiB);
    const b = pool.allocate(100 * MiB);
    a.free();
    pool.allocate(900 * MiB).free();
    b.free();
  }
  assert.equal(pool.stats().allocations, 15);
}, ALL_BACKENDS);

contract("A loop that fits a full GPU once fits it every time", ({ newPool, leaveFree }) => {
  using _ballast = leaveFree(10 * GiB + 200 * MiB);
  const pool = newPool();
  for (let round = 0; round < 5; round++) {
    const a = pool.allocate(8 * GiB);
    const b = pool.allocate(GiB);
    a.free();
    pool.allocate(9 * GiB).free();
    b.free();
  }
  assert.equal(pool.stats().allocations, 15);
});

contract("A middling survivor does not pin a huge block", ({ newPool, leaveFree }) => {
  for (const survivor of [60 * MiB, 600 * MiB]) {
    using _ballast = leaveFree(16 * GiB);
    using pool = newPool();
    pool.allocate(10 * GiB).free();
    pool.allocate(survivor);
    assert.equal(pool.allocate(11 * GiB).byteLength, 11 * GiB);
  }
  const pool = newPool();
  pool.allocate(3 * GiB).free();
  pool.allocate(16 * MiB);
  pool.emptyCache();
  assert.ok((pool.stats().driver ?? pool.stats()).reservedBytes <= 128 * MiB);
});

contract("Attempts that failed do not spoil the retry with a smaller batch", ({ newPool, leaveFree }) => {
  using _ballast = leaveFree(24 * GiB);
  const pool = newPool();
  pool.allocate(2 * GiB);
  const trains = (batch) => {
    using scope = pool.scope();
    try {
      for (let i = 0; i < 12; i++) scope.allocate(12 * MiB * batch);
      for (let i = 0; i < 24; i++) scope.allocate(160 * MiB);
      return true;
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
    }
  };
  assert.equal([1024, 512, 256, 128, 64].find(trains), 128);
  assert.ok(trains(128));
});

contract("A size that creeps upwards does not take the GPU", ({ newPool }) => {
  const pool = newPool();
  for (let size = 256; size <= 1024; size += 4) pool.allocate(size * MiB).free();
  assert.ok((pool.stats().driver ?? pool.stats()).peakReservedBytes <= 4 * GiB);
});

/** A round of allocations and frees, as [slot, bytes, stream], with 0 bytes for a free. It leaves nothing live. */
function randomRound(random) {
  const scale = [64 * KiB, 4 * MiB, 64 * MiB, 2 * GiB][random(4)];
  const spread = 1 + random(12);
  const streams = 1 + random(2);
  const steps = [];
  const live = new Map();
  let bytes = 0;
  let peak = 0;
  let slot = 0;
  for (let left = 4 + random(60); left > 0 || live.size > 0;) {
    if (left > 0 && (live.size === 0 || random(5) < 3)) {
      const size = 256 * Math.ceil(scale / 2 ** (random(100 * spread) / 100) / 256);
      steps.push([slot, size, random(streams)]);
      live.set(slot++, size);
      peak = Math.max(peak, bytes += size);
      left--;
    } else {
      const [freed, size] = [...live][random(live.size)];
      steps.push([freed, 0]);
      live.delete(freed);
      bytes -= size;
    }
  }
  return { steps, peak };
}

function completes(pool, streams, steps) {
  const buffers = [];
  try {
    for (const [slot, bytes, stream] of steps) {
      if (bytes === 0) buffers[slot].free();
      else (buffers[slot] = pool.allocate(bytes, streams[stream])).fill(0, { byteLength: 1 });
    }
    return true;
  } catch (error) {
    if (!(error instanceof OutOfMemoryError)) throw error;
    return false;
  }
}

const RUNS = 5 * Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 60);

for (const backend of ["mempool", "malloc"]) {
  for (const bound of ["limit", "GPU"]) {
    Deno.test(`A random loop that fits its ${bound} once fits it every time [simulated, ${backend}]`, () => {
      let fitted = 0;
      for (let seed = 0; seed < RUNS; seed++) {
        const random = seededRandom(seed);
        const { steps, peak } = randomRound(random);
        const room = Math.ceil(peak * (1 + [0, 0.02, 0.1, 0.3, 1][random(5)]));
        using device = simulated({ memory: bound === "GPU" ? room : "1TiB", seed });
        const pool = new MemoryPool(device, { backend, limit: bound === "limit" ? room : undefined });
        const streams = [device.createStream(), device.createStream()];
        if (!completes(pool, streams, steps)) continue;
        fitted++;
        for (let round = 2; round <= 6; round++) {
          assert.ok(completes(pool, streams, steps), `seed ${seed}, round ${round}`);
        }
        checkPools(device);
      }
      assert.ok(fitted > RUNS / 2, `only ${fitted} fitted at all`);
    });
  }
}
