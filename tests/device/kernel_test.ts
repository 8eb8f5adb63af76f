import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { fingerprint, outputOf, SOURCES } from "../../kernels/build.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { readImage } from "../../src/device/image.ts";
import { toBfloat16 } from "../../src/util/bfloat16.ts";
import { contractOnce, NO_GPU, simulated, tempDir, testUnless } from "../support/contract.ts";
import { PTX } from "../support/probe.ptx.ts";
import { ECHO, loadProbes } from "../support/probes.ts";
import { findProgram } from "../support/toolkits.ts";

const VALUES = [-128, 255, -32768, 65535, -(2 ** 31), 2 ** 32 - 1, -(2 ** 40) - 1, 2n ** 63n, 1.5, Math.PI];

function assertEchoes(device, image) {
  using pool = new MemoryPool(device);
  using module = device.loadModule(image);
  const out = pool.allocate(13 * 8);
  const echo = module.kernel("echo", ECHO);
  // Small values come second, over the wide ones that they must wholly replace.
  for (const values of [VALUES, VALUES.map((_, i) => i)]) {
    echo.launch({ grid: [1, 3], block: [1, 1, 2], sharedMemory: 64 * 1024 }, out, ...values, null);
    assert.deepEqual([...out.read(new Float64Array(13))], [...values.map(Number), 1, 3, 2]);
  }
}

contractOnce("Every type of argument reaches a kernel, from PTX as text or bytes", ({ device }) => {
  assertEchoes(device, PTX);
  assertEchoes(device, new TextEncoder().encode(PTX));
});

contractOnce("Dynamic shared memory is granted beside static, and to every Kernel of a function", (env) => {
  const out = env.newPool().allocate(4);
  const relay = () => env.probes.module.kernel("relay", ["buffer", "u32", "u32"]);
  const [a, b] = [relay(), relay()];
  for (const [kernel, size] of [[a, 40], [a, 48], [b, 44], [a, 48]]) {
    kernel.launch({ grid: 1, block: 1, sharedMemory: size * 1024 }, out, size * 256, size);
    assert.equal(out.read(new Uint32Array(1))[0], size);
  }
});

function compile(format) {
  using dir = tempDir();
  const args = [format, NO_GPU ? "-arch=sm_90" : "-arch=native", "-o", `${dir.path}/out`, fileURLToPath(SOURCES[1])];
  assert.ok(new Deno.Command("nvcc", { args: [...args, "-std=c++17"] }).outputSync().success);
  return Deno.readFileSync(`${dir.path}/out`);
}

testUnless(!findProgram("nvcc") && "no nvcc", "A cubin and a fatbin load, unless cut off", () => {
  using device = NO_GPU ? simulated() : openDevice();
  for (const image of ["--cubin", "--fatbin"].map(compile)) {
    assert.throws(() => device.loadModule(image.subarray(0, 200)), { name: "RangeError", message: /cut off/ });
    assertEchoes(device, image);
  }
});

contractOnce("Bad modules, signatures and launches are refused, and the device works on", ({ device, newPool }) => {
  const module = device.loadModule(PTX);
  const stamp = module.kernel("stamp", ["buffer", "u32", "u32", "u32"]);
  const x = newPool().allocate(4);
  const one = { grid: 1, block: 1 };
  for (
    const [use, name, message] of [
      [() => device.loadModule("not code"), "CudaError", /./],
      [() => device.loadModule(7), "TypeError", /not 7/],
      [() => module.kernel("absent", []), "CudaError", /no kernel "absent"/],
      [() => module.kernel("spin", ["int"]), "RangeError", /not "int"/],
      [() => module.kernel("spin", ["u64"]), "TypeError", /takes parameters of \[4\] bytes/],
      [() => stamp.launch(one, x, 1, 2), "TypeError", /takes 4 arguments, not 3/],
      [
        () => stamp.launch(one, x.address, 1, 2, 0),
        "TypeError",
        /Argument 1 of kernel "stamp" must be a pool's buffer/,
      ],
      [() => stamp.launch(one, x, -1, 2, 0), "RangeError", /Argument 2.*not -1/],
      [() => stamp.launch(one, 0, 1, 2, 0), "TypeError", /Argument 1.*not 0/],
      [() => stamp.launch(one, x, 1, 0.5, 0), "RangeError", /Argument 3.*not 0.5/],
      [() => stamp.launch({ grid: -1, block: 1 }, x, 1, 2, 0), "RangeError", /grid.*not -1/],
      [() => stamp.launch({ grid: 1, block: [64, 64] }, x, 1, 2, 0), "RangeError", /threads.*not 4096/],
      [() => stamp.launch({ ...one, steam: 1 }, x, 1, 2, 0), "TypeError", /"steam"/],
    ]
  ) assert.throws(use, { name, message });
  stamp.launch(one, x, 1, 42, 1000);
  module.close();
  assert.throws(() => stamp.launch(one, x, 1, 2, 0), /module is closed/);
  assert.deepEqual(x.read(new Uint32Array(1)), Uint32Array.of(42));
});

contractOnce("A launch with no stream runs on its GPU buffers' stream", ({ device, newPool, newPinnedPool }) => {
  const probes = loadProbes(device);
  const stream = device.createStream();
  const pool = newPool();
  const one = { grid: 1, block: 1 };
  const x = pool.allocate(13 * 8, stream);
  probes.stamp.launch(one, x, 1, 42, 50_000);
  assert.deepEqual(x.read(new Uint32Array(1)), Uint32Array.of(42));
  const echo = probes.module.kernel("echo", ECHO);
  const other = pool.allocate(4);
  assert.throws(() => echo.launch(one, x, ...VALUES, other), { name: "TypeError", message: /different streams/ });
  echo.launch({ ...one, stream }, x, ...VALUES, other);
  assert.equal(x.read(new Float64Array(1))[0], VALUES[0]);
  echo.launch(one, x, 7, ...VALUES.slice(1), newPinnedPool().allocate(4));
  assert.equal(x.read(new Float64Array(1))[0], 7);
  stream.close();
  assert.throws(() => probes.stamp.launch(one, x, 1, 0, 0), /stream is closed; pass an open one/);
});

contractOnce("A grid of 0 runs nothing, and its arguments are still checked", ({ device, newPool }) => {
  const { stamp } = loadProbes(device);
  const x = newPool().allocate(4);
  x.fill(0);
  for (const grid of [0, [0], [1, 0], [2, 2, 0]]) stamp.launch({ grid, block: 1 }, x, 1, 42, 0);
  assert.throws(() => stamp.launch({ grid: 0, block: 1 }, x, -1, 42, 0), /not -1/);
  assert.deepEqual(x.read(new Uint32Array(1)), Uint32Array.of(0));
});

contractOnce("A device tells its properties", ({ device: { properties } }) => {
  assert.deepEqual([properties.warpSize, properties.maxThreadsPerBlock], [32, 1024]);
  assert.ok(properties.computeCapability >= 50 && properties.multiprocessors > 0);
  assert.ok(properties.maxThreadsPerMultiprocessor >= 1024 && properties.maxSharedMemoryPerBlock >= 48 * 1024);
  assert.ok(properties.maxSharedMemoryPerMultiprocessor >= properties.maxSharedMemoryPerBlock);
});

const HALVES = `.version 7.0
.target sm_50
.address_size 64
.visible .entry halves(.param .u64 out, .param .align 2 .b8 h[2], .param .align 2 .b8 b[2])
{
  .reg .u16 %h, %b;
  .reg .u64 %out;
  ld.param.u64 %out, [out];
  ld.param.u16 %h, [h];
  ld.param.u16 %b, [b];
  st.global.v2.u16 [%out], {%h, %b};
  ret;
}`;

Deno.test("f16 and bf16 arguments are rounded to the nearest", () => {
  const halves = (gpu, out, half, brain) =>
    gpu.write(out, Uint16Array.of(new Uint16Array(Float16Array.of(half).buffer)[0], toBfloat16(brain)));
  using device = NO_GPU ? simulated({ kernels: { halves } }) : openDevice();
  const kernel = device.loadModule(HALVES).kernel("halves", ["buffer", "f16", "bf16"]);
  const out = new MemoryPool(device).allocate(4);
  for (
    const [value, ...bits] of [
      [1, 0x3c00, 0x3f80],
      [-0, 0x8000, 0x8000],
      [-Math.PI, 0xc248, 0xc049],
      [1 + 2 ** -8, 0x3c04, 0x3f80],
      [1 + 2 ** -8 + 2 ** -40, 0x3c04, 0x3f81],
      [1 + 3 * 2 ** -8, 0x3c0c, 0x3f82],
      [1e39, 0x7c00, 0x7f80],
      [NaN, 0x7e00, 0x7fc0],
    ]
  ) {
    kernel.launch({ grid: 1, block: 1 }, out, value, value);
    assert.deepEqual([...out.read(new Uint16Array(2))], bits, `${value}`);
  }
});

Deno.test("Parameter sizes are read from PTX, and left open where it is unclear", () => {
  const declared = (text) => readImage(text).kernels;
  const kernels = declared(`.version 8.0
    .visible .entry plain(.param .u64 .ptr .align 8 a, /* .param .u8 gone) */ .param .f32 b) {}
    // .entry plain(.param .u8 old)
    .entry none {}
    .entry struct(.param .align 8 .b8 s[16]) {}
    .entry texture(.param .texref t) {}`);
  const sizes = Array.from(kernels, ([name, { sizes }]) => [name, sizes]);
  assert.deepEqual(sizes, [["plain", [8, 4]], ["none", []], ["struct", [16]], ["texture", undefined]]);
  assert.equal(declared("\x7fELF".padEnd(64, "\0") + "\n.version 8.0\n"), undefined);
});

Deno.test("The generated PTX is fresh, and old enough for every CUDA 12 driver", () => {
  for (const source of SOURCES) {
    const text = Deno.readTextFileSync(outputOf(source));
    assert.ok(text.includes(fingerprint(source)), `${source} has changed: run deno task build:kernels`);
    assert.match(text, /`\.version 8\.0\s/);
  }
});

const noSanitizer = NO_GPU || (!findProgram("compute-sanitizer") && "no compute-sanitizer");

testUnless(noSanitizer, "compute-sanitizer finds nothing in churn [cuda]", () => {
  const main = fileURLToPath(new URL("../../src/tools/cli/main.ts", import.meta.url));
  const args = [Deno.execPath(), "run", "--allow-ffi", main, "churn", "--steps", "3", "--width", "256", "--graph"];
  const { stdout } = new Deno.Command("compute-sanitizer", { args }).outputSync();
  assert.match(new TextDecoder().decode(stdout), /identical[^]*ERROR SUMMARY: 0 errors/);
});
