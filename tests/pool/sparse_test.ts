import assert from "node:assert/strict";
import { assertFilled, contract, contractOnce, failure, GiB, MiB } from "../support/contract.ts";

contract("Committing rounds outwards, and decommitting inwards", ({ newPool }) => {
  const pool = newPool({ limit: "16MiB" });
  const sparse = pool.allocateSparse(1024 * GiB + 1);
  const figures = () => [sparse.committedBytes, pool.stats().allocatedBytes, pool.stats().liveBuffers];
  assert.deepEqual([...figures(), pool.stats().reservedBytes], [0, 0, 1, 0]);
  sparse.commit(3 * MiB, 6 * MiB + 1);
  sparse.commit(4 * MiB, 5 * MiB);
  sparse.commit(1024 * GiB);
  sparse.commit(9 * MiB, 9 * MiB);
  assert.deepEqual(figures(), [8 * MiB, 8 * MiB, 1]);
  sparse.fill(1, { offset: 2 * MiB, byteLength: 6 * MiB });
  sparse.decommit(2 * MiB + 1, 8 * MiB - 1);
  assert.equal(sparse.committedBytes, 6 * MiB);
  for (const offset of [2 * MiB, 6 * MiB]) assertFilled(sparse, 1, { offset, byteLength: 2 * MiB });
  for (const end of [20 * MiB, 1024 * GiB]) failure(() => sparse.commit(0, end));
  sparse.decommit(0);
  assert.deepEqual(figures(), [0, 0, 1]);
  sparse.free();
  pool.allocate(16 * MiB);
});

contractOnce("A copy, fill or read of bytes that are not committed throws, and nothing is lost", async (env) => {
  const pool = env.newPool();
  const sparse = pool.allocateSparse(8 * MiB);
  const x = pool.allocate(8);
  const across = { offset: 2 * MiB - 4, byteLength: 8 };
  sparse.commit(0, 1);
  sparse.fill(1, { byteLength: 8 });
  const misuses = [
    () => sparse.fill(0, across),
    () => sparse.read(undefined, across),
    () => sparse.write(new Uint8Array(8), { offset: across.offset }),
    () => sparse.subarray(MiB).copyFrom(x, { offset: MiB }),
    () => x.copyFrom(sparse, { sourceOffset: across.offset, byteLength: 8 }),
    () => sparse.copyRanges(x, [{ byteLength: 8 }, across]),
  ];
  for (const misuse of misuses) {
    assert.throws(misuse, { name: "RangeError", message: /page at 2097152 is not committed/ });
  }
  await assert.rejects(sparse.readAsync(), RangeError);
  assert.throws(() => sparse.commit(4, 2), /end of the bytes to commit.*not 2/);
  assertFilled(sparse, 1, { byteLength: 8 });
});

contract("Pages come and go under a graph, and what is dropped serves any request", ({ device, newPool, probes }) => {
  const pool = newPool({ limit: "8MiB" });
  const stream = device.createStream();
  const sparse = pool.allocateSparse(GiB, stream);
  const part = sparse.subarray(512 * MiB, 516 * MiB);
  const graph = stream.capture(() => probes.stamp.launch({ grid: 1, block: 32 }, part, 1, 7, 3000));
  for (let round = 0; round < 3; round++) {
    sparse.commit(512 * MiB, 520 * MiB);
    graph.launch();
    assert.equal(part.read(new Uint32Array(1))[0], 7);
    graph.launch();
    sparse.decommit(0);
    using plain = pool.allocate(8 * MiB);
    plain.fill(1);
    assertFilled(plain, 1);
  }
  sparse.commit(0, 1);
  const fills = stream.capture(() => sparse.fill(1, { byteLength: 4 }));
  sparse.decommit(0);
  assert.throws(() => fills.launch(), /Cannot launch a graph that copies or fills bytes 0 to 4/);
  sparse.commit(0, 1);
  fills.launch();
  assertFilled(sparse, 1, { byteLength: 4 });
});

contractOnce("A snapshot shows the committed pages", ({ newPool }) => {
  const pool = newPool();
  const sparse = pool.allocateSparse(GiB);
  sparse.label = "cache";
  for (const begin of [0, 2, 10]) sparse.commit(begin * MiB, begin * MiB + 1);
  const blocks = pool.snapshot().segments.map(({ blocks }) => blocks.map(({ user_metadata }) => user_metadata));
  assert.deepEqual([blocks, pool.bytesByLabel()], [[["cache", "cache"], ["cache"]], { cache: 6 * MiB }]);
});
