// A long run of all the backends at once on a nearly full GPU, while another process takes and releases memory.
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { MemoryPool, openDevice, OutOfMemoryError } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { assertFilled, DEVICE_BACKENDS, GiB, MiB, NO_GPU, ROOT, testUnless } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

const SECONDS = Number(Deno.env.get("GPUPOOL_SOAK_SECONDS") ?? 0);
const RIVAL = `
  import { openDevice } from "${ROOT}mod.ts";
  const device = openDevice(), pause = () => new Promise((resolve) => setTimeout(resolve, 100));
  console.log("ready");
  for (let i = 0; i < ${SECONDS * 10}; i++) {
    let address;
    try {
      address = device.context.call((driver) => driver.malloc((1 + i % 8) * 2 ** 28));
    } catch {}
    await pause();
    if (address) device.context.call((driver) => driver.free(address));
    await pause();
  }`;

function soak(device) {
  using scope = new DisposableStack();
  const pools = DEVICE_BACKENDS.map((backend) => scope.use(new MemoryPool(device, { backend, spillLimit: GiB })));
  let leastFree = Infinity;
  const streams = [0, 1, 2].map(() => scope.use(device.createStream()));
  const random = seededRandom(6);
  const live = [];
  const reasons = {};
  const ends = ({ byteLength }) => [{ byteLength: 256 }, { offset: byteLength - 256 }];
  function retire() {
    const [{ buffer, tag }] = live.splice(random(live.length), 1);
    try {
      for (const end of ends(buffer)) assertFilled(buffer, tag, end);
    } catch (error) {
      // A spilled buffer may find no room to come back.
      if (!(error instanceof OutOfMemoryError)) throw error;
    }
    buffer.free();
  }
  for (const stop = performance.now() + 1000 * SECONDS; performance.now() < stop;) {
    try {
      const pool = pools[random(3)];
      const buffer = random(8) === 0
        ? pool.allocateSpillable(256 + random(64 * MiB), streams[random(3)])
        : pool.allocate(256 + random([MiB, 64 * MiB, GiB][random(3)]), streams[random(3)]);
      const tag = random(256);
      buffer.fill(tag, { stream: streams[random(3)] });
      live.push({ buffer, tag });
      if (random(5) < 2) retire();
    } catch (error) {
      if (!(error instanceof OutOfMemoryError)) throw error;
      leastFree = Math.min(leastFree, error.deviceFreeBytes);
      reasons[error.reason] = (reasons[error.reason] ?? 0) + 1;
      for (let n = Math.ceil(live.length / 16); n > 0; n--) retire();
      if (random(4) === 0) checkPools(device);
    }
  }
  while (live.length > 0) retire();
  return {
    allocations: pools.map((pool) => pool.stats().allocations),
    restored: pools.map((pool) => pool.stats().restoredBytes),
    leastFree,
    reasons,
  };
}

const skip = NO_GPU || (SECONDS === 0 && "set GPUPOOL_SOAK_SECONDS to run it");
testUnless(
  skip,
  `A soak beside another process leaves the GPU's free memory where it began [cuda]`,
  async () => {
    using device = openDevice();
    for (const backend of DEVICE_BACKENDS) {
      // CUDA keeps what a first fill loads, and 0.5 MiB for each stream: the soak's three and each pool's own.
      using pool = new MemoryPool(device, { backend });
      using scope = new DisposableStack();
      for (let i = 0; i < 12; i++) pool.allocate(1, scope.use(device.createStream())).fill(0);
    }
    const before = device.memoryInfo().free;
    const rival = new Deno.Command(Deno.execPath(), { args: ["eval", RIVAL], stdout: "piped" }).spawn();
    let result;
    try {
      await rival.stdout.values().next();
      result = soak(device);
    } finally {
      rival.kill();
      await rival.status;
    }
    for (let tries = 0; tries < 30 && device.memoryInfo().free < before; tries++) await sleep(100);
    const lost = before - device.memoryInfo().free;
    console.log(`soak: ${JSON.stringify({ ...result, lost })}`);
    assert.ok(result.leastFree < GiB, "the GPU was full");
    assert.ok(result.restored.every((bytes) => bytes > 0));
    assert.ok(lost <= 0, `${lost} bytes were lost`);
  },
);
