import assert from "node:assert/strict";
import { fileURLToPath, pathToFileURL } from "node:url";
import * as fc from "fast-check";
import { MemoryPool, openDevice, OutOfMemoryError } from "../../mod.ts";
import { loadSafetensors, saveSafetensors } from "../../src/entry/safetensors.ts";
import { denseBytes, DTYPE_NAMES } from "../../src/interop/tensor.ts";
import { formatHeader, parseHeader } from "../../src/io/safetensors/header.ts";
import { nap } from "../../src/util/turn.ts";
import {
  contract,
  contractOnce,
  driverCalls,
  failing,
  KiB,
  MiB,
  NO_GPU,
  simulated,
  tempDir,
  testUnless,
} from "../support/contract.ts";
import { assertSameBytes, delayFirstChunk, noise, rawSafetensors, safetensorsOf } from "../support/files.ts";
import { pythonWith } from "../support/toolkits.ts";

const python = pythonWith("safetensors", "numpy");
const NAMES = ["weight", "重み.0", "הטיה", "👩‍🔬", 'a"b\\\n', "", "__proto__", "10", "2"];
const METADATA = { format: "pt", "ключ": "значение\t" };
/** What Python calls each type that it can write. A byte of F4 is two elements. */
const PYTHON_TYPES = {
  BOOL: "bool",
  U8: "uint8",
  U16: "uint16",
  U32: "uint32",
  U64: "uint64",
  I8: "int8",
  I16: "int16",
  I32: "int32",
  I64: "int64",
  F16: "float16",
  BF16: "bfloat16",
  F32: "float32",
  F64: "float64",
  C64: "complex64",
  F8_E4M3: "float8_e4m3fn",
  F8_E4M3FNUZ: "float8_e4m3fnuz",
  F8_E5M2: "float8_e5m2",
  F8_E5M2FNUZ: "float8_e5m2fnuz",
  F8_E8M0: "float8_e8m0fnu",
  F4: "float4_e2m1fn_x2",
};

/** Each type, with odd names, scalars and empty tensors, as [dtype, shape, hex] by name. */
function sampleTensors(dtypes) {
  const tensors = [
    ...dtypes.map((dtype) => [dtype, dtype, [3, 4]]),
    ...NAMES.map((name, i) => [name, ["U8", "F64", "BF16"][i % 3], [[], [0], [2, 0, 3], [5]][i % 4]]),
  ];
  return Object.fromEntries(
    tensors.map(([name, dtype, shape], i) => [name, [dtype, shape, noise(denseBytes(dtype, shape), i).toHex()]]),
  );
}

function describe(model) {
  const described = Array.from(
    model,
    ([name, { buffer, dtype, shape }]) => [name, [dtype, shape, buffer.read().toHex()]],
  );
  return Object.fromEntries(described);
}

async function judge(command, path, input) {
  const args = [fileURLToPath(new URL("judge.py", import.meta.url)), command, path];
  const child = new Deno.Command(python, { args, stdin: "piped", stdout: "piped" }).spawn();
  await new Blob(input ? [JSON.stringify(input)] : []).stream().pipeTo(child.stdin);
  const { success, stdout } = await child.output();
  assert.ok(success);
  return new TextDecoder().decode(stdout);
}

testUnless(!python && "no Python with safetensors", "Python reads what gpupool writes, for every type", async () => {
  using device = NO_GPU ? simulated() : openDevice();
  using dir = tempDir();
  const pool = new MemoryPool(device);
  const expected = sampleTensors(DTYPE_NAMES);
  const tensors = Object.entries(expected).map(([name, [dtype, shape, hex]]) => {
    const buffer = pool.allocate(hex.length / 2);
    buffer.write(Uint8Array.fromHex(hex));
    return [name, { buffer, dtype, shape }];
  });
  const path = `${dir.path}/x.safetensors`;
  await saveSafetensors(path, new Map(tensors), { metadata: METADATA });
  assert.deepEqual(JSON.parse(await judge("read", path)), [expected, METADATA]);
  assert.deepEqual(describe(await loadSafetensors(pool, path)), expected);
  await saveSafetensors(path, {});
  assert.deepEqual(JSON.parse(await judge("read", path)), [{}, null]);
  assert.equal((await loadSafetensors(pool, path)).size, 0);
});

testUnless(!python && "no Python with safetensors", "gpupool reads Python's shards, through links", async () => {
  using device = NO_GPU ? simulated() : openDevice();
  using dir = tempDir();
  const expected = sampleTensors(Object.keys(PYTHON_TYPES));
  const folder = `${dir.path}/snapshots/main`;
  Deno.mkdirSync(folder, { recursive: true });
  const weightMap = [];
  for (const shard of [0, 1]) {
    const file = `model-0000${shard + 1}-of-00002.safetensors`;
    const tensors = Object.entries(expected).filter((_, i) => i % 2 === shard).map(([name, [dtype, shape, hex]]) => {
      weightMap.push([name, file]);
      return [name, [PYTHON_TYPES[dtype], dtype === "F4" ? [3, 2] : shape, hex]];
    });
    await judge("write", `${dir.path}/blob${shard}`, [Object.fromEntries(tensors), METADATA]);
    Deno.symlinkSync(`../../blob${shard}`, `${folder}/${file}`);
  }
  Deno.writeTextFileSync(`${dir.path}/blob2`, JSON.stringify({ weight_map: Object.fromEntries(weightMap) }));
  Deno.symlinkSync("../../blob2", `${folder}/model.safetensors.index.json`);
  const pool = new MemoryPool(device);
  for (const path of [folder, pathToFileURL(`${folder}/model.safetensors.index.json`)]) {
    for (const spillable of [false, true]) {
      using model = await loadSafetensors(pool, path, { spillable });
      assert.deepEqual([describe(model), model.metadata], [expected, METADATA]);
    }
  }
  assert.equal(pool.stats().liveBuffers, 0);
});

function writeModel({ path }, sizes) {
  const tensors = Object.fromEntries(sizes.map((bytes, i) => [`t${i}`, noise(bytes, i)]));
  Deno.writeFileSync(`${path}/model.safetensors`, safetensorsOf(tensors));
  return tensors;
}

contract("A model loads into aligned, labelled buffers, and a filter leaves the rest unread", async ({ newPool }) => {
  using dir = tempDir();
  const tensors = writeModel(dir, [3, 9 * MiB + 1, 0, 100, 5 * MiB, 7]);
  const pool = newPool();
  let last;
  {
    using model = await loadSafetensors(pool, dir.path, { onProgress: (...report) => last = report });
    for (const [name, bytes] of Object.entries(tensors)) assertSameBytes(model.get(name).buffer.read(), bytes, name);
    assert.ok(model.values().every(({ buffer }) => buffer.address % 256 === 0));
    assert.deepEqual([last, pool.bytesByLabel().t4], [[14 * MiB + 111, 14 * MiB + 111], 5 * MiB]);
    model.get("t1").buffer.free();
  }
  assert.equal(pool.stats().liveBuffers, 0);
  const filter = (name) => name === "t0" || name === "t5";
  const some = await loadSafetensors(pool, dir.path, { filter, onProgress: (...report) => last = report });
  assert.deepEqual([[...some.keys()], last], [["t0", "t5"], [10, 10]]);
  assertSameBytes(some.get("t5").buffer.read(), tensors.t5);
});

contract("A spillable model may be larger than the limit, and its small tensors share pages", async ({ newPool }) => {
  using dir = tempDir();
  const sizes = Array.from({ length: 120 }, (_, i) => i % 20 === 0 ? 6 * MiB : i % 2 === 0 ? 300 * KiB + 1 : 10);
  const tensors = writeModel(dir, sizes);
  const total = sizes.reduce((a, b) => a + b);
  const pool = newPool({ limit: "12MiB" });
  await assert.rejects(loadSafetensors(pool, dir.path), { name: "OutOfMemoryError", message: /spillable: true/ });
  {
    using model = await loadSafetensors(pool, dir.path, { spillable: true });
    const { reservedBytes, spilledBytes, liveBuffers } = pool.stats();
    assert.ok(reservedBytes + spilledBytes < 1.1 * total && liveBuffers < 12);
    for (const [name, bytes] of Object.entries(tensors)) {
      using held = model.get(name).buffer.hold({ readOnly: true });
      assert.equal(held.address % 256, 0);
      assertSameBytes(held.read(), bytes, name);
    }
    await saveSafetensors(`${dir.path}/copy`, model);
  }
  assert.deepEqual([pool.stats().liveBuffers, pool.stats().spilledBytes], [0, 0]);
  const copy = await loadSafetensors(newPool(), `${dir.path}/copy`);
  for (const [name, bytes] of Object.entries(tensors)) assertSameBytes(copy.get(name).buffer.read(), bytes, name);
});

contractOnce("A spillable model is uploaded in order, even if a reader is late", async ({ newPool }) => {
  using dir = tempDir();
  writeModel(dir, Array(6).fill(4 * MiB));
  const pool = newPool();
  const done = [];
  using _ = delayFirstChunk(() => new Promise((resolve) => setTimeout(resolve, 50)));
  await loadSafetensors(pool, dir.path, {
    spillable: true,
    onProgress: () => done.push(Object.keys(pool.bytesByLabel()).filter(Boolean).sort().at(-1)),
  });
  assert.deepEqual(done, ["t0", "t1", "t2", "t3", "t4", "t5"]);
});

for (const [call, sizes] of [["hostAlloc", [24 * MiB]], ["copy", Array(12).fill(100)]]) {
  Deno.test(`While a model loads, a timer that is due runs between any two slow calls of ${call}`, async () => {
    using dir = tempDir();
    using device = simulated();
    writeModel(dir, sizes);
    const { driver } = device.context;
    const original = driver[call].bind(driver);
    const timersWaiting = [];
    let waiting = 0;
    driver[call] = (...args) => {
      timersWaiting.push(waiting++);
      setTimeout(() => waiting--);
      nap(5);
      return original(...args);
    };
    await loadSafetensors(new MemoryPool(device), dir.path);
    assert.ok(timersWaiting.length > 1 && timersWaiting.every((count) => count === 0), `${timersWaiting}`);
  });
}

contractOnce("A load that stops midway leaves no buffer behind", async ({ device, newPool }) => {
  using dir = tempDir();
  writeModel(dir, [100, ...Array(8).fill(3 * MiB), 100]);
  for (const spillable of [false, true]) {
    const pool = newPool({ limit: "30MiB", spillLimit: 0 });
    const stop = new AbortController();
    const load = (options) => loadSafetensors(pool, dir.path, { spillable, ...options });
    await assert.rejects(load({ signal: stop.signal, onProgress: () => stop.abort() }), { name: "AbortError" });
    {
      using _ = failing(device, "copy", { nth: 4 });
      await assert.rejects(load(), /made to fail/);
    }
    {
      using _ = pool.allocate(16 * MiB);
      await assert.rejects(load(), OutOfMemoryError);
    }
    assert.deepEqual([pool.stats().liveBuffers, pool.stats().allocatedBytes], [0, 0]);
    pool.setLimit("64MiB");
    assert.equal((await load()).size, 10);
  }
});

const entry = (begin, end, more) => ({ dtype: "U8", shape: [end - begin], data_offsets: [begin, end], ...more });
const GOOD = safetensorsOf({ a: noise(8) });
const index = (weight_map) => JSON.stringify({ weight_map });
const INDEX = "model.safetensors.index.json";

Deno.test("What is no whole model gets an error that names the cause, before anything is allocated", async () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const alone = [
    ["", /is empty/],
    [GOOD.subarray(0, 5), /cut off at 5 bytes/],
    [GOOD.subarray(0, 20), /cut off: its header takes \d+ bytes/],
    [GOOD.subarray(0, -1), /cut off: its tensors take 8 bytes, and it has 7/],
    [rawSafetensors({ a: entry(0, 8) }, noise(9)), /1 more bytes after/],
    ["version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", /Git LFS pointer/],
    ["GGUF\x03\0\0\0" + "\0".repeat(40), /GGUF file/],
    ["PK\x03\x04\0\0\x08\x08" + "\0".repeat(40), /pickle or a zip/],
    [Deno.readFileSync(new URL("../data/mlp.pickle", import.meta.url)), /pickle or a zip/],
    ["<!DOCTYPE html><title>401</title>", /web page/],
    [index({ a: "a" }), /It is JSON/],
    [new Uint8Array(BigUint64Array.of(100_000_001n, 123n).buffer), /100000001 bytes, and the limit is 100000000/],
    [rawSafetensors("{\x1b[31m"), /not valid JSON\.$/],
    [rawSafetensors(Uint8Array.of(123, 255, 125)), /not UTF-8/],
    [rawSafetensors([]), /must be a JSON object/],
    [rawSafetensors({ a: entry(0, 1, { dtype: "F128" }) }, noise(1)), /dtype of "a" .* not "F128"/],
    [rawSafetensors({ a: entry(0, 1, { shape: [-1] }) }, noise(1)), /shape of "a" .* not -1/],
    [rawSafetensors({ a: entry(0, 1, { dtype: "F32" }) }, noise(1)), /"a" has 1 bytes, but F32 of shape \[1\] takes 4/],
    [rawSafetensors({ a: entry(0, 2), b: entry(1, 3) }, noise(3)), /"b" overlaps/],
    [rawSafetensors({ a: entry(1, 2) }, noise(2)), /"a" leaves a gap/],
    [rawSafetensors({ __metadata__: { n: 1 } }), /metadata "n" must be a string/],
  ].map(([bytes, message]) => [{ "model.safetensors": bytes }, message]);
  const folders = [
    [{}, /no safetensors file/],
    [{ "pytorch_model.bin": "" }, /only the pickle or GGUF file "pytorch_model.bin"/],
    [{ "a.safetensors": GOOD, "b.safetensors": GOOD }, /several models/],
    [{ "model-00001-of-00002.safetensors": GOOD }, /has shards, but no model.safetensors.index.json/],
    [{ [INDEX]: index({ a: "one", b: "two" }), one: GOOD }, /shard "two" is missing/],
    [{ [INDEX]: index({ a: "one", b: "one" }), one: GOOD }, /"b" in "one", which has no such tensor/],
    [{ [INDEX]: "{}" }, /no "weight_map"/],
    ...["../one", "/etc/passwd", "a/../../one", "..\\one", "C:one"].map((path) => [
      { [INDEX]: index({ a: path }) },
      /outside its folder/,
    ]),
  ];
  for (const [files, message] of [...alone, ...folders]) {
    using dir = tempDir();
    for (const [name, bytes] of Object.entries(files)) {
      Deno.writeFileSync(`${dir.path}/${name}`, typeof bytes === "string" ? new TextEncoder().encode(bytes) : bytes);
    }
    await assert.rejects(loadSafetensors(pool, dir.path), { message });
  }
  assert.deepEqual([pool.stats().allocations, pool.stats().stagingBytes], [0, 0]);
});

contractOnce("An index as an editor saves it loads, and needs only the shards that are wanted", async ({ newPool }) => {
  using dir = tempDir();
  Deno.writeTextFileSync(`${dir.path}/${INDEX}`, `\ufeff${index({ a: "./one", b: "two" })}\r\n`);
  Deno.writeFileSync(`${dir.path}/one`, GOOD);
  const model = await loadSafetensors(newPool(), dir.path, { filter: (name) => name === "a" });
  assertSameBytes(model.get("a").buffer.read(), noise(8));
});

contractOnce("A save refuses a bad tensor before it touches the file", async ({ device, newPool }) => {
  using dir = tempDir();
  const buffer = newPool().allocate(16);
  const good = { buffer, dtype: "F32", shape: [2, 2] };
  const saves = [];
  const calls = driverCalls(device, () => {
    for (
      const [tensors, message, options] of [
        [{ x: { ...good, shape: [5] } }, /"x" has 16 bytes, but F32 of shape \[5\] takes 20/],
        [{ x: { ...good, dtype: "float32" } }, /not "float32"/],
        [{ x: { ...good, strides: [1, 2] } }, /only dense rows/],
        [{ x: buffer }, /must be \{ buffer, dtype, shape \}/],
        [{ x: { ...good, buffer: new Float32Array(4) } }, /must be a pool's buffer/],
        [[good], /needs a name/],
        [[["x", good], ["x", good]], /Two tensors are named "x"/],
        [{ __metadata__: good }, /No tensor may be named/],
        [{ "\ud800": good }, /not valid Unicode/],
        [{ x: good }, /metadata "n" must be a string/, { metadata: { n: 1 } }],
      ]
    ) saves.push(assert.rejects(saveSafetensors(`${dir.path}/x`, tensors, options), message));
  });
  await Promise.all(saves);
  assert.deepEqual([calls, [...Deno.readDirSync(dir.path)]], [[], []]);
});

Deno.test("The header's parser accepts only tensors that tile the data, and otherwise says why", () => {
  const tensor = fc.tuple(fc.constantFrom(...DTYPE_NAMES), fc.array(fc.constantFrom(0, 4, 8, 12), { maxLength: 3 }));
  const damage = fc.oneof(
    fc.record({
      at: fc.nat(),
      byte: fc.oneof(fc.nat(255), fc.constantFrom(...new TextEncoder().encode('019-.e,"[]{}'))),
    }),
    fc.record({ at: fc.nat(), field: fc.constantFrom("dtype", "shape", "data_offsets"), value: fc.jsonValue() }),
  );
  const outcomes = new Set();
  const property = fc.property(fc.dictionary(fc.string(), tensor, { minKeys: 1 }), damage, (tensors, change) => {
    let size = 0;
    const entries = Object.entries(tensors).filter(([, [dtype, shape]]) => denseBytes(dtype, shape) % 1 === 0)
      .map(([name, [dtype, shape]]) => ({ name, dtype, shape, begin: size, end: size += denseBytes(dtype, shape) }));
    let bytes = formatHeader({ entries, metadata: {} }).subarray(8);
    assert.deepEqual(new Set(parseHeader(bytes, size).entries), new Set(entries));
    const json = JSON.parse(new TextDecoder().decode(bytes));
    if (change.field === undefined || entries.length === 0) bytes[change.at % bytes.length] = change.byte ?? 0;
    else {
      Object.values(json)[change.at % entries.length][change.field] = change.value;
      bytes = new TextEncoder().encode(JSON.stringify(json));
    }
    let parsed;
    try {
      parsed = parseHeader(bytes, size).entries;
    } catch (error) {
      outcomes.add("refused");
      return void assert.match(
        error.message,
        /^(Its? |The (tensor|entry|dtype|shape|data_offsets|metadata) |Each entry )/,
      );
    }
    outcomes.add("accepted");
    const ends = parsed.map(({ dtype, shape, begin }) => begin + denseBytes(dtype, shape));
    assert.deepEqual([0, ...ends], [...parsed.map(({ begin }) => begin), size]);
  });
  fc.assert(property, { seed: 24, numRuns: 3000 });
  assert.equal(outcomes.size, 2);
});
