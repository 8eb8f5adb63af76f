import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { ALL_BACKENDS, contract, contractOnce, driverCalls, failure, MiB } from "../support/contract.ts";
import { poolsOf } from "../support/invariants.ts";

contract("A budget caps its own live bytes, and calls no handler for that", ({ newPool }) => {
  const pool = newPool({ onPressure: assert.fail, onOutOfMemory: assert.fail });
  const budget = pool.budget({ limit: "8MiB", name: "search" });
  const x = budget.allocate(6 * MiB);
  budget.allocate(1);
  const error = failure(() => budget.allocate(2 * MiB));
  assert.match(error.message, /the budget "search", which has 6.00 MiB live of a 8.00 MiB limit/);
  assert.deepEqual([error.reason, error.limit, error.liveBytes], ["limit", 8 * MiB, 6 * MiB + 256]);
  assert.equal(budget.tryAllocate(2 * MiB), null);
  pool.allocate(20 * MiB);
  x.free();
  budget.tryAllocate(7 * MiB);
  assert.deepEqual(budget.stats(), {
    name: "search",
    limit: 8 * MiB,
    requestedBytes: 7 * MiB + 1,
    allocatedBytes: 7 * MiB + 256,
    peakAllocatedBytes: 7 * MiB + 256,
    liveBuffers: 2,
    allocations: 3,
    failedAllocations: 2,
    waitingAllocations: 0,
  });
  assert.equal(pool.stats().failedAllocations, 2);
}, ALL_BACKENDS);

contract("One tenant's queue holds up no other, whether its cap or the pool is full", async ({ newPool }) => {
  const pool = newPool({ limit: "64MiB" });
  const [small, large, other] = [8, 60, 8].map((size) => pool.budget({ limit: size * MiB }));
  const [held, ballast] = [small.allocate(6 * MiB), pool.allocate(30 * MiB)];
  const order = [];
  const ask = (from, size, name) =>
    from.allocateAsync(size * MiB).then((buffer) => {
      order.push(name);
      return buffer;
    });
  const waiting = [
    ask(small, 4, "small"),
    ask(small, 1, "behind small"),
    ask(large, 40, "large"),
    ask(pool, 58, "pool"),
  ];
  (await ask(other, 2, "other")).free();
  await sleep(5);
  assert.deepEqual([order, small.stats().waitingAllocations, pool.stats().waitingAllocations], [["other"], 2, 4]);
  held.free();
  for (const buffer of await Promise.all(waiting.slice(0, 2))) buffer.free();
  ballast.free();
  (await waiting[2]).free();
  await waiting[3];
  assert.deepEqual(order, ["other", "small", "behind small", "large", "pool"]);
});

contractOnce("A tenant that waits for its own cap leaves the others their cache hits", async ({ device, newPool }) => {
  const pool = newPool();
  const budget = pool.budget({ limit: 256 });
  const held = budget.allocate(1);
  const waiting = budget.allocateAsync(1);
  await sleep(1);
  assert.deepEqual(driverCalls(device, () => pool.allocate(256).free()), []);
  assert.equal(poolsOf(device)[0].cacheOf(device.defaultStream).fast, true);
  held.free();
  assert.equal((await waiting).byteLength, 1);
});

contractOnce("A budget's request that cannot fit, or is aborted, holds up nothing", async ({ newPool }) => {
  const budget = newPool().budget({ limit: 1024 });
  const controller = new AbortController();
  budget.allocate(512);
  await assert.rejects(budget.allocateAsync(1025), { reason: "limit", message: /The request alone/ });
  const [first, second] = [budget.allocateAsync(1024, { signal: controller.signal }), budget.allocateAsync(512)];
  controller.abort(new Error("gone"));
  await assert.rejects(first, /gone/);
  await second;
  assert.deepEqual([budget.stats().allocatedBytes, budget.stats().failedAllocations], [1024, 1]);
});

contractOnce("Closing a budget frees its buffers and rejects its waiters", async ({ newPool }) => {
  const pool = newPool();
  const [budget, other] = ["a", "b"].map((name) => pool.budget({ limit: 1024, name }));
  const [x, y] = [budget.allocate(1024), other.allocate(1024)];
  const waiting = [budget, other].map((b) => b.allocateAsync(1));
  budget.close();
  await assert.rejects(waiting[0], /The budget "a" was closed/);
  assert.throws(() => x.read(), /was freed, because its budget "a" was closed/);
  x.free();
  assert.throws(() => x.free(), /Double free/);
  assert.throws(() => budget.allocate(1), /The budget "a" is closed/);
  assert.deepEqual([budget.stats().liveBuffers, pool.stats().liveBuffers, pool.stats().waitingAllocations], [0, 1, 1]);
  pool.close();
  await assert.rejects(waiting[1], /pool was closed/);
  assert.equal(other.stats().allocatedBytes, 0);
  other.close();
  y.free();
});

contractOnce("A budget's cap holds against a handler that allocates from it", ({ newPool }) => {
  const pool = newPool({
    limit: "16MiB",
    onPressure: () => {
      ballast.free();
      return budget.allocate(4 * MiB);
    },
  });
  const budget = pool.budget({ limit: "8MiB" });
  const ballast = pool.allocate(14 * MiB);
  assert.match(failure(() => budget.allocate(6 * MiB)).message, /the budget, which has 4.00 MiB live/);
  assert.equal(pool.stats().allocatedBytes, 4 * MiB);
});

contractOnce("Misuse of a budget is named", async ({ newPool }) => {
  const pool = newPool();
  const full = pool.budget({ limit: 0 });
  assert.throws(() => pool.budget(), /options of budget\(\)/);
  assert.throws(() => pool.budget({}), /A budget's limit must be .*not undefined/);
  assert.throws(() => pool.budget({ limit: 1, name: 7 }), /name must be a string, not 7/);
  assert.throws(() => full.allocate("1"), TypeError);
  assert.throws(() => full.tryAllocate(1, "stream"), /Expected a Stream/);
  await assert.rejects(full.allocateAsync(0, { timeout: 1 }), /Unknown option "timeout"/);
  assert.equal(full.stats().failedAllocations, 0);
});

contractOnce(
  "A free tries the smallest of the tenants' requests that wait for the pool, not each",
  async ({ newPool }) => {
    let calls = 0;
    const pool = newPool({ limit: "8MiB", onPressure: () => calls++ });
    const small = pool.allocate(256);
    pool.allocate(6 * MiB);
    const budgets = Array.from({ length: 50 }, () => pool.budget({ limit: "8MiB" }));
    const waiting = Promise.allSettled(budgets.map((budget) => budget.allocateAsync(4 * MiB)));
    await sleep(5);
    calls = 0;
    small.free();
    await sleep(5);
    assert.deepEqual([calls, pool.stats().waitingAllocations], [1, 50]);
    pool.close();
    await waiting;
  },
);

contractOnce("A budget has a scope and every kind of buffer, and counts each as it changes", ({ newPool }) => {
  const pool = newPool();
  const budget = pool.budget({ limit: "10MiB", name: "tenant" });
  const counted = () => budget.stats().allocatedBytes / MiB;
  const overCap = (action) => assert.match(failure(action).message, /the budget "tenant"/);
  {
    using scope = budget.scope();
    scope.allocate(6 * MiB);
    overCap(() => scope.allocate(6 * MiB));
  }
  const resizable = budget.allocateResizable(MiB, { maxByteLength: "1GiB" });
  const sparse = budget.allocateSparse(2 ** 30);
  const others = [budget.allocateSpillable(MiB), budget.allocateShared(MiB)];
  assert.deepEqual([counted(), resizable.maxByteLength], [3, 2 ** 30]);
  resizable.resize(3 * MiB);
  sparse.commit(0, 3 * MiB);
  assert.equal(counted(), 9);
  overCap(() => resizable.resize(5 * MiB));
  overCap(() => sparse.commit(0, 5 * MiB));
  overCap(() => budget.allocateSpillable(2 * MiB));
  sparse.decommit(0);
  resizable.resize(8 * MiB);
  assert.deepEqual([counted(), budget.stats().failedAllocations], [10, 4]);
  budget.close();
  assert.ok([resizable, sparse, ...others].every(({ freed }) => freed));
  assert.deepEqual([counted(), pool.stats().liveBuffers], [0, 0]);
});
