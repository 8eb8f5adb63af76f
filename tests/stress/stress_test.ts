// Slow kernels stamp and verify buffers on several streams, while the host runs far ahead of them.
import assert from "node:assert/strict";
import { MemoryPool, openDevice, OutOfMemoryError } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { DEVICE_BACKENDS, KiB, MiB, NO_GPU, simulated, testUnless } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";
import { MUTANTS } from "../support/mutants.ts";
import { loadProbes } from "../support/probes.ts";

/** Returns whether any word was wrong, and the pool's statistics. */
function stress(device, options, allocations, largest) {
  using pool = new MemoryPool(device, options);
  using tallies = new MemoryPool(device);
  const { stamp, verify } = loadProbes(device);
  const random = seededRandom(11);
  const tally = tallies.allocate(8);
  const streams = Array.from({ length: 6 }, () => device.createStream());
  const live = [];
  const on = (stream, words) => ({ grid: Math.ceil(words / 32768), block: 256, stream });
  const delay = () => random(64) === 0 ? 400 : 2;
  tally.fill(0);
  device.synchronize();

  function retire({ buffer, tag }) {
    const stream = random(4) === 0 ? streams[random(streams.length)] : buffer.stream;
    const words = buffer.byteLength / 4;
    if (stream !== buffer.stream) stream.wait(buffer.stream.record());
    verify.launch(on(stream, words), buffer, words, tag, delay(), tally.address);
    buffer.free();
  }

  let favourite = 0;
  for (let tag = 0; tag < allocations;) {
    // Bursts on one stream make memory move between them.
    if (random(50) === 0) favourite = random(streams.length);
    const stream = streams[random(2) === 0 ? favourite : random(streams.length)];
    const words = 1 + random((random(8) === 0 ? largest : 64 * KiB) / 4);
    try {
      const buffer = pool.allocate(4 * words, stream);
      stamp.launch(on(stream, words), buffer, words, tag * 7919 % 2 ** 32, delay());
      live.push({ buffer, tag: tag++ * 7919 % 2 ** 32 });
      if (live.length < 48) continue;
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
    }
    retire(live.splice(random(live.length), 1)[0]);
  }
  live.forEach(retire);
  device.synchronize();
  checkPools(device);
  const [wrong, checks] = tally.read(new Uint32Array(2));
  assert.equal(checks, allocations);
  return { corrupt: wrong !== 0, stats: pool.stats() };
}

/** For `expandable`, about the peak of live bytes, so that pages move all the time. */
const tight = (backend) => (backend === "expandable" ? 40 : 48) * MiB;
const SCALE = Number(Deno.env.get("GPUPOOL_TEST_ALLOCATIONS") ?? 1_000_000);

for (const backend of DEVICE_BACKENDS) {
  const allocations = backend === "mempool" ? SCALE : SCALE / 20;
  testUnless(NO_GPU, `${allocations} allocations on 6 streams leave no wrong byte [cuda, ${backend}]`, () => {
    using device = openDevice();
    for (const limit of [undefined, true]) {
      const { corrupt, stats } = stress(
        device,
        { backend, limit: limit && tight(backend) },
        allocations / 2,
        (backend === "expandable" ? 12 : 4) * MiB,
      );
      assert.equal(corrupt, false);
      if (limit && backend === "expandable") {
        assert.ok(stats.pageMoves > allocations / 1000, `${stats.pageMoves} moves`);
      }
      console.log(
        `limit ${limit && tight(backend)}: ${stats.backendCalls} backend calls, ${stats.pageMoves ?? 0} page moves`,
      );
    }
  });

  Deno.test(`Stamped buffers on 6 streams stay whole [simulated, ${backend}]`, () => {
    using device = simulated();
    assert.equal(stress(device, { backend, limit: 16 * MiB }, 400, 1.5 * MiB).corrupt, false);
  });
}

for (const [fault, mutate] of Object.entries(MUTANTS)) {
  testUnless(NO_GPU, `The stress test catches the corruption when ${fault} [cuda]`, () => {
    using device = openDevice();
    using _ = mutate();
    // One segment that is never released, so that the fault shows as wrong bytes and not as a dead context.
    assert.ok(stress(device, { limit: 48 * MiB, initialSize: 48 * MiB }, 30_000, 4 * MiB).corrupt);
  });
}
