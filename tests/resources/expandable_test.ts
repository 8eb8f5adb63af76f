import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { assertFilled, contract, driverCalls, failing, GiB, KiB, MiB, simulated } from "../support/contract.ts";

const expandable = (name, body) => contract(name, body, ["expandable"]);
const backend = "expandable";

/** Fills `total` with buffers, and frees three of every four. */
function riddle(pool, total, size, stream) {
  const buffers = Array.from({ length: total / size }, () => pool.allocate(size, stream));
  buffers.forEach((buffer, i) => buffer.fill(i % 256));
  return buffers.flatMap((buffer, i) =>
    i % 4 === 0 ? { buffer, address: buffer.address, tag: i % 256 } : buffer.free() ?? []
  );
}

function assertIntact(survivors) {
  for (const { buffer, address, tag } of survivors) {
    assert.equal(buffer.address, address);
    for (const offset of [0, buffer.byteLength - 256]) assertFilled(buffer, tag, { offset, byteLength: 256 });
  }
}

expandable("Holes serve a large request, and survivors keep their addresses and bytes", ({ device, newPool }) => {
  const pool = newPool({ limit: "8GiB" });
  const survivors = riddle(pool, 8 * GiB, 64 * MiB);
  const calls = driverCalls(device, () => [GiB, 5 * GiB].forEach((bytes) => pool.allocate(bytes).fill(255)));
  assert.ok(!calls.includes("copy") && !calls.includes("unmapPage") && !calls.includes("syncEvent"));
  assertIntact(survivors);
  assert.ok(pool.stats().pageMoves > 0);
  assert.throws(() => pool.allocate(1), { reason: "limit" });
});

expandable("Pages are lent when the GPU itself is full", ({ device, newPool, raw }) => {
  const ballast = raw((driver) => driver.malloc(device.memoryInfo().free - 1100 * MiB));
  const pool = newPool();
  const survivors = riddle(pool, GiB, 16 * MiB);
  pool.allocate(768 * MiB).fill(255);
  assertIntact(survivors);
  raw((driver) => driver.free(ballast));
});

expandable("Pages come from the small pool and from a busy stream", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "128MiB" });
  const other = device.createStream();
  for (const buffer of Array.from({ length: 128 }, () => pool.allocate(512 * KiB))) buffer.free();
  probes.busy(other, 50);
  const survivors = riddle(pool, 128 * MiB, 8 * MiB, other);
  const large = pool.allocate(96 * MiB);
  large.fill(255);
  large.stream.synchronize();
  device.synchronize();
  assertFilled(large, 255);
  assertIntact(survivors);
});

expandable("emptyCache() gives back the pages between live buffers", ({ device, newPool }) => {
  const pool = newPool();
  const survivors = riddle(pool, 2 * GiB, 64 * MiB);
  const before = device.memoryInfo().free;
  assert.match(pool.summary(), /fragmented.* 0 B\n.*idle.* 1.50 GiB/);
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, GiB / 2);
  assert.ok(device.memoryInfo().free > before + 1.45 * GiB);
  assertIntact(survivors);
  assert.equal(pool.allocate(192 * MiB).address, survivors[0].address + 64 * MiB, "the addresses are used again");
});

for (const call of ["createPage", "mapPage", "grantAccess"]) {
  for (const code of [2, 999]) {
    expandable(`Growth that fails at the third ${call} with ${code} is rolled back`, ({ device, newPool }) => {
      const pool = newPool();
      const kept = pool.allocate(8 * MiB);
      kept.fill(1);
      const held =
        () => [{ ...device.context.driver.census?.(), events: 0 }, device.memoryInfo(), pool.stats().reservedBytes];
      const before = held();
      {
        using _ = failing(device, call, { nth: 3, code });
        assert.throws(() => pool.allocate(32 * MiB), code === 2 ? { name: "OutOfMemoryError" } : /made to fail/);
      }
      assert.deepEqual(held(), before);
      pool.allocate(32 * MiB).fill(2);
      assertFilled(kept, 1);
    });
  }
}

Deno.test("A GPU without the calls that a backend needs gets a clear error", () => {
  using device = simulated();
  device.context.driver.supports = () => false;
  assert.throws(() => new MemoryPool(device, { backend }), /no virtual memory management; use backend/);
  assert.throws(() => new MemoryPool(device, { backend: "mempool" }), /no CUDA memory pools; use backend: "malloc"/);
  new MemoryPool(device, { backend: "malloc" }).allocate(1);
});

Deno.test("The simulated driver shares a page between mappings, and faults when one goes from under queued work", () => {
  for (const remap of [false, true]) {
    simulated().context.call((d) => {
      const size = d.pageGranularity(0);
      const base = d.reserveRange(2 * size);
      const page = d.createPage(0, size);
      const byte = new Uint8Array(1);
      const map = (address) => {
        d.mapPage(address, size, page);
        d.grantAccess(address, size, 0);
      };
      assert.throws(() => d.createPage(0, size + 1), /granularity/);
      [base, base + size].forEach(map);
      d.fill(base, 7, 1, 0n);
      d.download(byte, base + size, 0n);
      assert.equal(byte[0], 7);
      d.fill(base, 8, 1, 0n);
      d.unmapPage(base, size);
      if (remap) map(base);
      assert.throws(() => d.synchronize(), { code: 700 });
    });
  }
});
