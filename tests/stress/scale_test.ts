// What must not grow with the pool, counted in calls and rows. bench/scale has the times.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { Rows } from "../../src/heap/table.ts";
import { Allocator } from "../../src/allocator/allocator.ts";
import { FreeLists } from "../../src/resources/free_lists.ts";
import { nextTurn } from "../../src/util/turn.ts";
import { Mapping } from "../../src/vm/mapping.ts";
import { clockThatGains } from "../support/clock.ts";
import { driverCalls, failure, MiB, runProgram, simulated } from "../support/contract.ts";
import { poolsOf } from "../support/invariants.ts";

Deno.test("A miss asks about a bounded number of streams, and in time about all", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: "4GiB" });
  const streams = Array.from({ length: 200 }, () => device.createStream());
  const buffers = streams.map((stream) => pool.allocate(MiB, stream));
  for (const buffer of buffers) {
    buffer.fill(1, { byteLength: 1 });
    buffer.free();
  }
  assert.ok(driverCalls(device, () => pool.allocate(2 * MiB)).length < 40);
  device.synchronize();
  assert.ok(driverCalls(device, () => pool.allocate(MiB)).length < 40);
  const { reservedBytes } = pool.stats();
  for (let i = 1; i < 200; i++) pool.allocate(MiB);
  assert.equal(pool.stats().reservedBytes, reservedBytes);
});

Deno.test("A buffer that outlives its stream keeps none of that stream's lists", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const before = Rows.fieldsInUse();
  const survivors = Array.from({ length: 500 }, () => {
    using stream = device.createStream();
    return pool.allocate(256, stream);
  });
  assert.ok(Rows.fieldsInUse() - before < 32 * survivors.length);
});

Deno.test("A scope of many buffers keeps, frees and forgets the right ones", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const scope = pool.scope();
  const all = Array.from({ length: 3000 }, () => scope.allocate(1));
  all.forEach((buffer, i) => i % 3 === 0 ? scope.keep(buffer) : i % 3 === 1 && buffer.free());
  for (let i = 0; i < 9000; i++) scope.allocate(1);
  assert.equal(scope.keep(all[1]), all[1], "one that was freed early may still be named");
  assert.throws(() => scope.keep(all[0]), /not in this scope/);
  scope.close();
  assert.equal(pool.stats().liveBuffers, 1000);
});

Deno.test("A long-lived scope lets go of the buffers that were freed early", async () => {
  const { stdout, stderr } = await runProgram(
    `import { MemoryPool } from "ROOT/mod.ts";
    import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const scope = new MemoryPool(createSimulatedDevice()).scope(), live = [], freed = [];
    for (let i = 0; i < 20_000; i++) {
      if (live.push(scope.allocate(1)) < 500) continue;
      freed.push(new WeakRef(live[0]));
      live.shift().free();
    }
    await new Promise((resolve) => setTimeout(resolve));
    gc();
    console.log(freed.filter((buffer) => buffer.deref()).length < 2000, scope !== undefined);`,
    ["--v8-flags=--expose-gc"],
  );
  assert.equal(stdout, "true true\n", stderr);
});

Deno.test("Pointers are right before and after the quick way of making them takes over", async () => {
  const { stdout, stderr } = await runProgram(`
    import { pointerTo } from "ROOT/ffi/pointer.ts";
    const addresses = [256, 2 ** 31, 2 ** 32, 2 ** 32 + 2 ** 31 + 256, 2 ** 47 - 256, 2 ** 53 - 256];
    let right = 0;
    for (let i = 0; i < 60_000; i++) {
      if (Deno.UnsafePointer.value(pointerTo(addresses[i % 6])) === BigInt(addresses[i % 6])) right++;
    }
    console.log(right);`);
  assert.equal(stdout, "60000\n", stderr);
});

Deno.test("A warm pool forgets the streams that have come and gone", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  for (let i = 0; i < 500; i++) {
    using stream = device.createStream();
    pool.allocate(4096, stream).free();
  }
  assert.equal(poolsOf(device)[0].memory.cache.allLists().length, 3);
});

Deno.test("On a full GPU, a waiter looks for ended Workers only now and then, and a failing request always", async () => {
  using device = simulated({ memory: "64MiB" });
  const pool = new MemoryPool(device);
  const small = Array.from({ length: 10 }, () => pool.allocate(256));
  pool.allocate(40 * MiB);
  let searches = 0;
  device.context.driver.reclaimFromWorkers = () => {
    searches++;
    return false;
  };
  using _clock = clockThatGains(0.001);
  const gaveUp = assert.rejects(pool.allocateAsync(40 * MiB), /closed/);
  for (const buffer of small) {
    device.synchronize();
    buffer.free();
    await nextTurn();
  }
  assert.equal(searches, 1);
  for (let i = 0; i < 3; i++) failure(() => pool.allocate(40 * MiB));
  assert.equal(searches, 4);
  pool.close();
  await gaveUp;
});

Deno.test("A small request that fits once the fast bins are merged does not count as a miss", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const { attempt } = Allocator.prototype;
  // These fill one slab.
  for (const buffer of Array.from({ length: 512 }, () => pool.allocate(4096))) buffer.free();
  let misses = 0;
  Allocator.prototype.attempt = function (request) {
    misses++;
    return attempt.call(this, request);
  };
  try {
    pool.allocate(8192);
    assert.equal(misses, 0);
    pool.allocate(64 * MiB);
    assert.equal(misses, 1);
  } finally {
    Allocator.prototype.attempt = attempt;
  }
});

function callsTo(owner, method, action) {
  const original = owner[method];
  let calls = 0;
  owner[method] = function (...args) {
    calls++;
    return original.apply(this, args);
  };
  try {
    action();
  } finally {
    owner[method] = original;
  }
  return calls;
}

function assertFlat(stepsWith) {
  const [few, many] = [400, 4000].map(stepsWith);
  assert.ok(few > 0 && many < 1.5 * few, `${few} steps became ${many}`);
}

Deno.test("A miss looks at no more holes when there are ten times as many", () => {
  assertFlat((holes) => {
    using device = simulated();
    const pool = new MemoryPool(device, { backend: "expandable" });
    Array.from({ length: 2 * holes }, () => pool.allocate(2 * MiB)).forEach((buffer, i) => i % 2 && buffer.free());
    return callsTo(Mapping.prototype, "boundaryAfter", () => Array.from({ length: 20 }, () => pool.allocate(4 * MiB)));
  });
});

Deno.test("Growing at the limit looks at no more segments when there are ten times as many", () => {
  assertFlat((segments) => {
    using device = simulated();
    const pool = new MemoryPool(device, { backend: "malloc", limit: segments * MiB });
    for (const buffer of Array.from({ length: segments }, () => pool.allocate(MiB))) buffer.free();
    pool.allocate(2 * MiB);
    return callsTo(FreeLists, "holding", () => Array.from({ length: 20 }, () => pool.allocate(2 * MiB)));
  });
});

Deno.test("A free asks only its own budget's waiter, however many budgets have one", async () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const budgets = Array.from({ length: 1000 }, () => pool.budget({ limit: 256 }));
  const held = budgets.map((budget) => budget.allocate(256));
  const { waiters } = poolsOf(device)[0];
  const { join } = waiters;
  let asked = 0;
  waiters.join = (claim) => {
    const { admits } = claim.tenant;
    claim.tenant.admits = (bytes) => ++asked && admits(bytes);
    return join.call(waiters, claim);
  };
  const waiting = budgets.map((budget) => budget.allocateAsync(256).catch(() => {}));
  await nextTurn();
  asked = 0;
  held[500].free();
  assert.equal((await waiting[500]).byteLength, 256);
  await nextTurn();
  assert.ok(asked > 0 && asked < 10, `${asked} times`);
});
