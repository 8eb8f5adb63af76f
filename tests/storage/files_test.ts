// writeFromFile, readToFile and the web streams.
import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { MemoryPool } from "../../mod.ts";
import { loadSafetensors, saveSafetensors } from "../../src/entry/safetensors.ts";
import { coreOf } from "../../src/pool/pool.ts";
import {
  assertFilled,
  assertNoLeaks,
  contract,
  contractOnce,
  failing,
  KiB,
  MiB,
  runProgram,
  simulated,
  tempDir,
} from "../support/contract.ts";
import { assertSameBytes, delayFirstChunk, noise } from "../support/files.ts";

const listing = ({ path }) => [...Deno.readDirSync(path)].map(({ name }) => name).sort();

contractOnce("A file goes to the GPU and back, whole or in part, with progress", async ({ newPool, newPinnedPool }) => {
  using dir = tempDir();
  const data = noise(90 * MiB + 13);
  const [source, target] = [`${dir.path}/in`, `${dir.path}/out`];
  Deno.writeFileSync(source, data);
  const pool = newPool();
  const x = pool.allocate(data.length);
  const progress = [];
  await x.writeFromFile(source, { onProgress: (...report) => progress.push(report) });
  assertSameBytes(x.read(), data);
  assert.deepEqual(progress.at(-1), [data.length, data.length]);
  assert.ok(progress.length > 10 && progress.every(([done], i) => i === 0 || done > progress[i - 1][0]));
  assert.ok(pool.stats().stagingBytes <= 80 * MiB);

  await x.readToFile(pathToFileURL(target), { offset: 5, byteLength: 9 * MiB });
  assertSameBytes(Deno.readFileSync(target), data.subarray(5, 5 + 9 * MiB));
  for (const y of [pool.allocate(100), newPinnedPool().allocate(100), pool.allocateSpillable(100)]) {
    y.fill(0);
    await y.subarray(10).writeFromFile(source, { fileOffset: 7, offset: 1, byteLength: 3 });
    await y.readToFile(target, { offset: 10, byteLength: 5 });
    assert.deepEqual([...Deno.readFileSync(target)], [0, ...data.subarray(7, 10), 0]);
  }
  await pool.allocate(0).readToFile(target);
  await pool.allocate(0).writeFromFile(target);
  assert.deepEqual([Deno.statSync(target).size, listing(dir)], [0, ["in", "out"]]);
  pool.emptyCache();
  assert.equal(pool.stats().stagingBytes, 0);
});

Deno.test("A save pins two slots, however large its buffer", async () => {
  using dir = tempDir();
  using device = simulated();
  const pool = new MemoryPool(device);
  await pool.allocate(40 * MiB).readToFile(`${dir.path}/out`);
  assert.equal(pool.stats().stagingBytes, 8 * MiB);
});

contractOnce("The readers wait for one that is late, and every byte arrives", async ({ newPool }) => {
  using dir = tempDir();
  const data = noise(100 * MiB);
  const path = `${dir.path}/in`;
  Deno.writeFileSync(path, data);
  using _ = delayFirstChunk(() => new Promise((resolve) => setTimeout(resolve, 200)));
  const x = newPool().allocate(data.length);
  await x.writeFromFile(path);
  assertSameBytes(x.read(), data);
});

contractOnce("A transfer that began while slots were scarce takes more once they are free", async ({ newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/in`;
  Deno.writeFileSync(path, noise(48 * MiB));
  const pool = newPool();
  const slots = coreOf(pool).fileSlots;
  const rivals = slots.allocatePinned(slots.memory.reserve.limit - 4 * MiB);
  let most = 0;
  await pool.allocate(48 * MiB).writeFromFile(path, {
    onProgress(done) {
      if (done === 8 * MiB) rivals.dropHandle();
      most = Math.max(most, slots.memory.cache.usage.total.buffers);
    },
  });
  assert.ok(most > 2, `${most} slots`);
});

contractOnce("A file's transfer follows earlier work on any stream", async ({ device, newPool, probes }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  const stream = device.createStream();
  const pool = newPool();
  const [x, y] = [0, 1].map(() => pool.allocate(MiB));
  probes.busy(stream, 50);
  x.fill(1, { stream });
  await x.readToFile(path);
  probes.busy(stream, 50);
  x.fill(2, { stream });
  y.copyFrom(x, { stream });
  await x.writeFromFile(path);
  assertFilled(x, 1);
  assertFilled(y, 2);
});

contractOnce("A use that conflicts with a file's transfer is refused, and no other", async ({ device, newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  const pool = newPool();
  const [x, y] = [0, 1].map(() => pool.allocate(2 * KiB));
  const writes = device.createStream().capture(() => x.fill(3));
  writes.launch();
  const saving = x.readToFile(path, { byteLength: KiB });
  const early = /Cannot write to this buffer .* until readToFile\(\) has finished/;
  assert.throws(() => x.fill(1), early);
  assert.throws(() => writes.launch(), early);
  await assert.rejects(x.writeFromFile(path), early);
  y.copyFrom(x);
  x.fill(4, { offset: KiB });
  x.free();
  await saving;
  assert.deepEqual(new Set(Deno.readFileSync(path)), new Set([3]));

  const halves = [0, KiB].map((offset) => y.writeFromFile(path, { offset, byteLength: KiB }));
  assert.throws(() => y.read(), /Cannot use this buffer .* until writeFromFile\(\) has finished/);
  await Promise.all(halves);
  assertFilled(y, 3);
  writes.launch();
  writes.close();
  assert.equal(pool.stats().liveBuffers, 1);
});

contractOnce("Bad paths and ranges are named, and change nothing", async ({ newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  Deno.writeFileSync(path, new Uint8Array(10));
  const x = newPool().allocate(16);
  x.fill(7);
  for (
    const [call, name, message] of [
      [() => x.writeFromFile(path), "RangeError", /16 bytes at fileOffset 0: ".*x" has 10 bytes/],
      [() => x.writeFromFile(path, { byteLength: 4, fileOffset: 7 }), "RangeError", /4 bytes at fileOffset 7/],
      [() => x.writeFromFile(path, { offset: 17 }), "RangeError", /offset 17/],
      [() => x.writeFromFile(path, { start: 1 }), "TypeError", /"start"/],
      [() => x.writeFromFile(path, { signal: AbortSignal.abort() }), "AbortError", /abort/],
      [() => x.writeFromFile(`${path}y`), "NotFound", /xy/],
      [() => x.writeFromFile(dir.path), "TypeError", /is a folder/],
      [() => x.writeFromFile(new URL("https://example.com/x")), "TypeError", /writable\(\)/],
      [() => x.readToFile(7), "TypeError", /not 7/],
      [() => x.readToFile(`${path}y/z`), "NotFound", /Cannot write ".*xy\/z"/],
      [() => x.readToFile(dir.path), "TypeError", /is a folder/],
      [() => x.readToFile("/dev/null"), "TypeError", /a pipe or a device/],
    ]
  ) await assert.rejects(call, { name, message });
  assertFilled(x, 7);
  assert.deepEqual(listing(dir), ["x"]);
});

contractOnce("A save that stops midway leaves the old file, and a whole one keeps its mode", async (env) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  Deno.writeTextFileSync(path, "old");
  Deno.chmodSync(path, 0o660);
  const pool = env.newPool();
  const x = pool.allocate(20 * MiB);
  const stop = new AbortController();
  await assert.rejects(x.readToFile(path, { signal: stop.signal, onProgress: () => stop.abort("why") }), /^why$/);
  await assert.rejects(x.readToFile(path, { onProgress: () => assert.fail("mine") }), /mine/);
  {
    using _ = failing(env.device, "copy", { nth: 3 });
    await assert.rejects(x.readToFile(path), /made to fail/);
  }
  assert.deepEqual([Deno.readTextFileSync(path), listing(dir)], ["old", ["x"]]);
  await x.readToFile(path);
  const { size, mode } = Deno.statSync(path);
  assert.deepEqual([size, mode & 0o777], [20 * MiB, 0o660]);
});

contractOnce("A file that is cut or replaced while it is read gives an error, not other bytes", async ({ newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  Deno.writeFileSync(path, new Uint8Array(100 * MiB));
  const loading = newPool().allocate(100 * MiB).writeFromFile(path, { onProgress: () => Deno.truncateSync(path, 1) });
  await assert.rejects(loading, /was changed while it was being read/);
  Deno.writeFileSync(path, new Uint8Array(8));
  const onProgress = () => Deno.utimeSync(path, 1, 1);
  Deno.truncateSync(path, 100 * MiB);
  await assert.rejects(newPool().allocate(100 * MiB).writeFromFile(path, { onProgress }), /was changed/);
});

contractOnce("Many transfers at once share a bounded amount of pinned memory", async ({ newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  const data = noise(300);
  Deno.writeFileSync(path, data);
  const pool = newPool();
  const buffers = Array.from({ length: 100 }, () => pool.allocate(3));
  await Promise.all(buffers.map((x, i) => x.writeFromFile(path, { fileOffset: 3 * i })));
  assert.deepEqual(buffers.flatMap((x) => [...x.read()]), [...data]);
  assert.ok(pool.stats().stagingBytes <= 256 * MiB);
});

for (const closed of ["pool", "device"]) {
  Deno.test(`Closing the ${closed} ends a transfer, whose threads keep their memory until then`, async () => {
    using dir = tempDir();
    const path = `${dir.path}/x`;
    Deno.writeFileSync(path, new Uint8Array(80 * MiB));
    for (const method of ["writeFromFile", "readToFile"]) {
      const device = simulated();
      const pool = new MemoryPool(device);
      const onProgress = () => ({ pool, device })[closed].close();
      await assert.rejects(pool.allocate(80 * MiB)[method](path, { onProgress }), /closed/);
      if (closed === "pool") device.close();
      assertNoLeaks(device.context.driver);
      assert.deepEqual([Deno.statSync(path).size, listing(dir)], [80 * MiB, ["x"]]);
    }
  });
}

Deno.test("No file is opened that Deno's permissions refuse", async () => {
  using dir = tempDir();
  Deno.mkdirSync(`${dir.path}/open`);
  Deno.writeTextFileSync(`${dir.path}/secret`, "abcd");
  const program = `import { MemoryPool } from "ROOT/mod.ts";
    import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const x = new MemoryPool(createSimulatedDevice()).allocate(4);
    for (const path of ["${dir.path}/secret", "${dir.path}/open/x"]) {
      for (const call of ["readToFile", "writeFromFile"]) console.log(await x[call](path).then(() => "ok", (e) => e.name));
    }`;
  const flags = ["--no-prompt", "--allow-ffi", `--allow-read=${dir.path}/open`, `--allow-write=${dir.path}/open`];
  const { stdout, stderr } = await runProgram(program, flags);
  assert.equal(stdout, "NotCapable\nNotCapable\nok\nok\n", stderr);
  assert.equal(Deno.readTextFileSync(`${dir.path}/secret`), "abcd");
});

Deno.test("A save that could not be renamed is refused before any of it is written", async () => {
  using dir = tempDir();
  const program = `import { MemoryPool } from "ROOT/mod.ts";
    import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const x = new MemoryPool(createSimulatedDevice()).allocate(4);
    await x.readToFile("${dir.path}/x", { onProgress: console.log }).catch((error) => console.log(error.name));`;
  for (const read of [[], [`--allow-read=${dir.path}/x`]]) {
    const { stdout, stderr } = await runProgram(program, ["--no-prompt", "--allow-ffi", "--allow-write", ...read]);
    assert.equal(stdout, "NotCapable\n", stderr);
    assert.deepEqual(listing(dir), []);
  }
});

contract("A pool does not sleep under a file's transfer", async ({ newPool }) => {
  using dir = tempDir();
  const path = `${dir.path}/x`;
  const pool = newPool();
  const x = pool.allocate(MiB);
  const tensors = { x: { buffer: x, dtype: "U8", shape: [MiB] } };
  x.fill(5);
  const transfers = [
    () => x.readToFile(path),
    () => x.writeFromFile(path),
    () => {
      using held = pool.allocateSpillable(MiB).hold();
      return held.writeFromFile(path);
    },
    () => saveSafetensors(path, tensors),
    () => loadSafetensors(pool, path),
  ];
  for (const begin of transfers) {
    const transfer = begin();
    await assert.rejects(pool.sleep(), /while a file is being loaded or saved/);
    await transfer;
  }
  await assert.rejects(loadSafetensors(pool, `${dir.path}/missing`), Deno.errors.NotFound);
  await pool.sleep();
  await pool.wake();
  assert.deepEqual(x.read(), new Uint8Array(MiB).fill(5));
}, ["expandable"]);

contractOnce("A buffer is a web stream's sink and source", async ({ newPool }) => {
  const data = noise(3 * MiB + 5);
  const pool = newPool();
  const [x, y] = [0, 1].map(() => pool.allocate(data.length));
  const parts = [data.subarray(0, 1), new Uint8Array(), data.slice(1, 99).buffer, data.subarray(99)];
  await ReadableStream.from(parts).pipeTo(x.writable());
  await x.readable().pipeTo(y.writable());
  assertSameBytes(await new Response(y.readable()).bytes(), data);
  assertSameBytes(await new Response(y.readable({ offset: 2, byteLength: 3 })).bytes(), data.subarray(2, 5));
  assert.equal((await new Response(pool.allocate(0).readable()).bytes()).length, 0);

  const send = (chunk, options) => ReadableStream.from([chunk]).pipeTo(x.writable(options));
  await assert.rejects(send(data, { offset: 1 }), /has room for 3145732/);
  await assert.rejects(send(new Uint8Array(3), { byteLength: 4 }), /ended after 3 of its 4 bytes/);
  await assert.rejects(send("text"), /must be a typed array/);
  assertSameBytes(x.read(undefined, { offset: 3 }), data.subarray(3));
  const late = x.readable();
  x.free();
  await assert.rejects(late.getReader().read(), /Use after free/);
});

contractOnce("Bytes that are being saved keep their pages", async ({ newPool }) => {
  using dir = tempDir();
  const pool = newPool();
  const resizable = pool.allocateResizable(4 * MiB, { maxByteLength: "4MiB" });
  const sparse = pool.allocateSparse(4 * MiB);
  sparse.commit(0);
  const saves = [resizable, sparse].map((x, i) => x.readToFile(`${dir.path}/${i}`, { byteLength: 2 * MiB }));
  assert.throws(() => resizable.resize(MiB), /until readToFile/);
  assert.throws(() => sparse.decommit(0), /until readToFile/);
  resizable.resize(2 * MiB);
  sparse.decommit(2 * MiB);
  await Promise.all(saves);
});

contractOnce("Transfers of spillable buffers that do not fit together take turns", async ({ newPool }) => {
  using dir = tempDir();
  const pool = newPool({ limit: "16MiB" });
  const buffers = [1, 2, 3].map((byte) => {
    const x = pool.allocateSpillable(12 * MiB);
    x.fill(byte);
    return x;
  });
  await Promise.all(buffers.map((x, i) => x.readToFile(`${dir.path}/${i}`)));
  await Promise.all(buffers.map((x, i) => x.writeFromFile(`${dir.path}/${2 - i}`)));
  buffers.forEach((x, i) => assertFilled(x, 3 - i));
});
