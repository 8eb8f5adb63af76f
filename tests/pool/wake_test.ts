// Wakes that go wrong. None loses a byte.
import assert from "node:assert/strict";
import { setImmediate } from "node:timers/promises";
import { MemoryPool, OutOfMemoryError } from "../../mod.ts";
import { assertFilled, contract, failing, MiB, simulated } from "../support/contract.ts";

const HEAD = { byteLength: 256 };

function sleeping(name, body) {
  contract(name, body, ["expandable"]);
}

async function asleepWith(pool, bytes, options = () => ({})) {
  const buffer = pool.allocate(bytes);
  buffer.fill(7, HEAD);
  await pool.sleep(options(buffer));
  return buffer;
}

sleeping("A wake whose rollback fails too has the bytes on the next try", async ({ device, newPool }) => {
  const pool = newPool();
  const x = await asleepWith(pool, 8 * MiB);
  {
    using failures = new DisposableStack();
    const { driver } = device.context;
    failures.use(failing(device, "copy"));
    const copy = driver.copy;
    driver.copy = (...args) => {
      for (const wait of ["syncStream", "streamIdle", "eventDone", "syncEvent"]) failures.use(failing(device, wait));
      copy(...args);
    };
    await assert.rejects(pool.wake(), /copy was made to fail/);
  }
  assert.ok(pool.asleep);
  await pool.wake();
  assertFilled(x, 7, HEAD);
});

sleeping("A wake that fails unmaps nothing under its own queued work", async ({ device, newPool }) => {
  const pool = newPool({ debug: { onReport() {} } });
  const x = await asleepWith(pool, 8 * MiB, () => ({ discard: [pool.allocate(8 * MiB)] }));
  {
    using _ = failing(device, "fill", { nth: 2 });
    await assert.rejects(pool.wake(), /made to fail/);
  }
  device.synchronize();
  await pool.wake();
  assertFilled(x, 7, HEAD);
});

sleeping("Closing the pool that holds a sleeper's bytes takes effect after the wake", async (env) => {
  const pool = env.newPool();
  const into = env.newPinnedPool();
  const x = await asleepWith(pool, 8 * MiB, () => ({ into }));
  into.close();
  assert.throws(() => into.allocate(1), /closed/);
  await pool.wake();
  assertFilled(x, 7, HEAD);
  assert.equal(into.stats().reservedBytes, 0);
});

Deno.test("Of two wakes at once that do not both fit, one succeeds [simulated]", async () => {
  using device = simulated({ memory: "1GiB" });
  const pools = [0, 1].map(() => new MemoryPool(device, { backend: "expandable" }));
  const buffers = [await asleepWith(pools[0], 600 * MiB), await asleepWith(pools[1], 600 * MiB)];
  const [first, second] = await Promise.allSettled(pools.map((pool) => pool.wake()));
  assert.ok(first.status === "fulfilled" && second.reason instanceof OutOfMemoryError);
  assertFilled(buffers[0], 7, HEAD);
});

Deno.test("A wake blames whoever takes the room in the middle of it [simulated]", async () => {
  using device = simulated({ memory: "1GiB" });
  const pool = new MemoryPool(device, { backend: "expandable" });
  const x = await asleepWith(pool, 600 * MiB);
  const waking = pool.wake();
  while (device.memoryInfo().free === 1024 * MiB) await setImmediate();
  const taken = new MemoryPool(device).allocate(500 * MiB);
  await assert.rejects(waking, (error) => error.reason === "other-process" && !/ulimit/.test(error.message));
  taken.free();
  await pool.wake();
  assertFilled(x, 7, HEAD);
});
