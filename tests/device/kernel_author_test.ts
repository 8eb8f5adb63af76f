// compile(), struct parameters, timing and wrapMemory().
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { loadNvrtc } from "../../ffi/nvrtc.ts";
import { givenCandidates, NVRTC, runtimeCandidates } from "../../ffi/search.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { architectureOption } from "../../src/device/compile.ts";
import {
  assertFilled,
  assertNoLeaks,
  contractOnce,
  deno,
  driverCalls,
  NO_GPU,
  NO_REAL_GPU,
  runProgram,
  simulated,
  tempDir,
  testUnless,
} from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { TOOLKITS } from "../support/toolkits.ts";

const SOURCE = Deno.readTextFileSync(new URL("../support/affine.cu", import.meta.url));
const AFFINE = ["buffer", { bytes: 24 }, "u32"];

const compilers = TOOLKITS.flatMap((root) => givenCandidates({ windows: false }, root, NVRTC))
  .map(({ pattern }) => pattern).filter((path) => existsSync(path));

function whyNoNvrtc() {
  if (NO_REAL_GPU && compilers.length > 0) Deno.env.set("GPUPOOL_NVRTC", compilers.at(-1));
  try {
    loadNvrtc();
  } catch (error) {
    return error.message.split("\n")[0];
  }
}

const NO_NVRTC = whyNoNvrtc();

function affine(gpu, values, struct, first) {
  const by = new DataView(struct.buffer);
  const data = gpu.read(values, new Float32Array(by.getUint8(16)));
  gpu.write(values, data.map((x, i) => i < first ? x : x * by.getFloat32(0, true) + by.getFloat64(8, true)));
}

function compileTest(name, body) {
  for (
    const [kind, reason, open] of [["simulated", undefined, () => simulated({ kernels: { affine } })], [
      "cuda",
      NO_GPU,
      openDevice,
    ]]
  ) {
    testUnless(reason ?? NO_NVRTC, `${name} [${kind}]`, async () => {
      using device = open();
      await body(device);
    });
  }
}

compileTest("A compiled kernel takes a struct by value, as it was at each launch", async (device) => {
  let turns = 0;
  const ticking = setInterval(() => turns++);
  const module = await device.compile(SOURCE);
  clearInterval(ticking);
  assert.ok(turns > 0, "The event loop turned");
  const kernel = module.kernel("affine", AFFINE);
  const x = new MemoryPool(device).allocate(16);
  const by = new DataView(new ArrayBuffer(40), 8, 24);
  x.write(Float32Array.of(1, 2, 3, 4));
  by.setUint8(16, 3);
  for (const [scale, offset] of [[10, 0.5], [2, 0]]) {
    by.setFloat32(0, scale, true);
    by.setFloat64(8, offset, true);
    kernel.launch({ grid: 1, block: 8 }, x, by, 1);
  }
  assert.deepEqual([...x.read(new Float32Array(4))], [1, 41, 61, 4]);

  const launch = (struct) => kernel.launch({ grid: 1, block: 1 }, x, struct, 0);
  assert.throws(
    () => launch(new Float32Array(5)),
    /Argument 2 of kernel "affine" is a struct of 24 bytes, but was given 20/,
  );
  assert.throws(() => launch(7), /must be a typed array or a DataView, not 7/);
  assert.throws(
    () => module.kernel("affine", ["buffer", { bytes: 17 }, "u32"]),
    /\[8, 24, 4\] bytes, but .*\{ bytes: 17 \}/,
  );
  assert.throws(() => module.kernel("affine", [{ bytes: 0 }]), /from 1 to 32764, not 0/);
  assert.throws(() => module.kernel("affine", [{ size: 4 }]), /Unknown option "size"/);
  assert.throws(() => module.kernel("absent", []), /no kernel "absent"/);
});

compileTest("A compiler's error has its log, with the name and the line", async (device) => {
  await assert.rejects(device.compile("\n\n__global__ void f() { TILE; }", { name: "tiles.cu" }), {
    name: "CudaError",
    code: 300,
    message: /Cannot compile tiles.cu:\ntiles.cu\(3\): error: identifier "TILE" is undefined/,
  });
  await assert.rejects(device.compile(SOURCE, { options: ["--fast"] }), /unrecognized option --fast/);
  const defined = SOURCE.replace("unsigned first", "INDEX first");
  const modules = await Promise.all(
    [[], ["-arch=compute_80"]].map((more) => device.compile(defined, { options: ["-DINDEX=short", ...more] })),
  );
  for (const module of modules) assert.throws(() => module.kernel("affine", AFFINE), /\[8, 24, 2\] bytes/);
});

contractOnce("compile() refuses bad arguments before it loads anything", async ({ device }) => {
  for (
    const [args, message] of [
      [[new Uint8Array(1)], /source must be a string, not a Uint8Array/],
      [["a\0b"], /NUL character at index 1/],
      [["", { options: "-O3" }], /options must be a list .* not "-O3"/],
      [["", { options: [3] }], /option must be a string, not 3/],
      [["", { flags: [] }], /Unknown option "flags"/],
    ]
  ) await assert.rejects(device.compile(...args), message);
});

const chain = (length) =>
  `extern "C" __global__ void f(int* p, int x) {
    ${Array.from({ length }, (_, i) => `if (x == ${i}) *p = ${7 * i};`).join(" else ")}
  }`;

compileTest("A kernel that nests thousands deep compiles", async (device) => {
  const source = `extern "C" __global__ void affine(int* p) { *p = ${"(".repeat(20_000)}1${")".repeat(20_000)}; }`;
  const module = await device.compile(source);
  assert.throws(() => module.kernel("affine", []), /takes parameters of \[8\] bytes/);
});

testUnless(NO_NVRTC, "A program that ends during a compilation keeps its exit code", async () => {
  const endings = [[7, "Deno.exit(7)"], [1, "throw new Error()"]];
  await Promise.all(endings.flatMap(([expected, ending]) =>
    [5, 50].map(async (delay) => {
      const { code } = await runProgram(`import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
        createSimulatedDevice().compile(${JSON.stringify(chain(300))});
        setTimeout(() => { ${ending} }, ${delay});`);
      assert.equal(code, expected);
    })
  ));
});

testUnless(compilers.length === 0 && "no NVRTC", "Headers are found in a wheel beside NVRTC's own", async () => {
  using dir = tempDir();
  const [nvrtc, runtime] = ["cuda_nvrtc/lib", "cuda_runtime/include"].map((wheel) => `${dir.path}/nvidia/${wheel}`);
  for (const folder of [nvrtc, runtime]) Deno.mkdirSync(folder, { recursive: true });
  const from = dirname(compilers[0]);
  for (const { name } of Deno.readDirSync(from)) {
    if (name.startsWith("libnvrtc")) Deno.symlinkSync(`${from}/${name}`, `${nvrtc}/${name}`);
  }
  Deno.writeTextFileSync(`${runtime}/cuda_fp16.h`, "#define FROM_THE_WHEEL 1");
  const program = `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    await createSimulatedDevice().compile("#include <cuda_fp16.h>\\n__global__ void f(int* p) { *p = FROM_THE_WHEEL; }");`;
  const { code, stderr } = await runProgram(program, ["--allow-ffi"], { env: { GPUPOOL_NVRTC: nvrtc } });
  assert.deepEqual([code, stderr], [0, ""]);
});

const COMPILE = `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
  const device = createSimulatedDevice({ kernels: { f() {} } });
  console.log(await device.compile("oops").then((module) => module.kernel("f", []) && "unchecked", (e) => e.code));
  await device.compile('extern "C" __global__ void f() {}');`;

testUnless(
  compilers.length === 0 && "no NVRTC",
  "Each NVRTC compiles from its own folder, and doctor reports it",
  async () => {
    for (const path of compilers) {
      const env = { GPUPOOL_NVRTC: path };
      const { stdout, stderr } = await runProgram(COMPILE, ["--allow-ffi"], { env });
      assert.deepEqual([stdout, stderr], ["300\n", ""], path);
      assert.match(
        (await deno(["run", "--allow-ffi", "src/tools/cli/main.ts", "doctor"], { env })).stdout,
        /NVRTC.*: \/.*, CUDA 1\d\.\d/,
      );
    }
  },
);

testUnless(compilers.length === 0 && "no NVRTC", "A program that a compiler's error ends prints the log", async () => {
  const { code, stderr } = await runProgram(
    `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const device = createSimulatedDevice(), slow = \`__global__ void f(int* x) {
      #pragma unroll
      for (int i = 0; i < 500; i++) x[i] = x[i / 2] * i;
    }\`;
    await Promise.all([slow, "oops", slow].map((source) => device.compile(source)));`,
    ["--allow-ffi"],
    { env: { GPUPOOL_NVRTC: compilers.at(-1) } },
  );
  assert.deepEqual([code, /kernel.cu\(1\): error/.test(stderr)], [1, true], stderr);
});

const withHeaders = compilers.filter((path) =>
  existsSync(path.replace(/lib(64)?\/[^/]*$/, "targets/x86_64-linux/include/cuda_fp16.h"))
);

testUnless(withHeaders.length === 0 && "no NVRTC with headers", "The toolkit's own headers are found", async () => {
  const { code, stderr } = await runProgram(
    `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    await createSimulatedDevice().compile("#include <cuda_fp16.h>\\n#include <cuda/std/cstdint>");`,
    ["--allow-ffi"],
    { env: { GPUPOOL_NVRTC: withHeaders.at(-1) } },
  );
  assert.equal(code, 0, stderr);
});

Deno.test("A simulated device that cannot load NVRTC still finds the twins, and doctor says how to get it", async () => {
  assert.equal((await runProgram(COMPILE, [])).stdout, "unchecked\n");
  const { stdout } = await deno(["run", "--allow-ffi", "src/tools/cli/main.ts", "doctor"], {
    env: { GPUPOOL_NVRTC: "/nowhere" },
  });
  assert.match(stdout, /Cannot load NVRTC: it is not at \/nowhere.\n.*conda install cuda-nvrtc/);
});

Deno.test("NVRTC is looked for where libcudart is, and compiles for the nearest architecture that it knows", () => {
  const variables = { CUDA_HOME: "/t", VIRTUAL_ENV: "/v" };
  const paths = runtimeCandidates({ windows: false, variable: (name) => variables[name] }, 12, NVRTC).flatMap((
    { paths },
  ) => paths);
  assert.deepEqual(paths.slice(0, 2), ["/t/lib64/libnvrtc.so.12", "/t/lib/libnvrtc.so.12"]);
  assert.ok(paths.includes("/v/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"));
  const nvrtc = { architectures: [75, 80, 90], version: 13000 };
  assert.deepEqual([90, 100].map((gpu) => architectureOption(nvrtc, gpu).split("=")[1]), ["sm_90", "compute_90"]);
  assert.throws(() => architectureOption(nvrtc, 61), /NVRTC 13.0 cannot compile for this GPU \(sm_61\)/);
});

contractOnce(
  "Events that keep time give the milliseconds between them, and others say why not",
  ({ device, newPool }) => {
    const stream = device.createStream();
    const x = newPool().allocate(2 ** 20, stream);
    const timed = () => stream.record({ timing: true });
    const start = timed();
    x.fill(1);
    const end = timed();
    assert.ok(end.elapsedSince(start) > 0);
    assert.equal(end.query(), true);
    assert.throws(() => end.elapsedSince(stream.record()), /The start has no time: .*timing: true/);
    assert.throws(() => stream.record({ timing: false }).elapsedSince(start), /The end has no time/);
    assert.throws(() => end.elapsedSince(0), /takes an Event, not 0/);
    assert.throws(() => stream.record({ timing: 1 }), /timing must be true or false, not 1/);
    assert.throws(() => stream.capture(timed), /Cannot time a stream that is being captured/);
    start.close();
    start.close();
    assert.throws(() => end.elapsedSince(start), /it is closed/);
    stream.record().synchronize();
    assert.deepEqual(driverCalls(device, timed).filter((name) => name === "createEvent"), []);
    assert.ok(timed().elapsedSince(end) >= 0, "No event is lent twice");
  },
);

testUnless(NO_REAL_GPU, "The time between two events covers the kernel between them [cuda]", () => {
  using device = openDevice();
  const stream = device.createStream();
  const { busy } = loadProbes(device);
  const start = stream.record({ timing: true });
  busy(stream, 20);
  assert.ok(stream.record({ timing: true }).elapsedSince(start) >= 19);
});

Deno.test("Events that keep time are used again once they have been collected [simulated]", async () => {
  const { stdout, stderr } = await runProgram(
    `import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    const device = createSimulatedDevice();
    for (let round = 0; round < 20; round++) {
      for (let i = 0; i < 100; i++) device.defaultStream.record({ timing: true });
      gc();
      await new Promise((resolve) => setTimeout(resolve, 1));
    }
    console.log(device.context.driver.census().events);`,
    ["--v8-flags=--expose-gc"],
  );
  assert.ok(Number(stdout) > 0 && Number(stdout) < 500, stdout + stderr);
});

contractOnce("Another library's memory works as a buffer, and is left as it was", async ({ device, newPool, raw }) => {
  const address = raw((driver) => driver.malloc(1024));
  const stream = device.createStream();
  const x = newPool().allocate(1000, stream);
  const wrapped = device.wrapMemory(Deno.UnsafePointer.create(BigInt(address + 3)), 1000, { stream });
  assert.deepEqual([wrapped.address, wrapped.byteLength, wrapped.stream], [address + 3, 1000, stream]);
  x.fill(1);
  wrapped.copyFrom(x);
  wrapped.subarray(998).write(Uint8Array.of(2, 3));
  assert.deepEqual([...await wrapped.readAsync(undefined, { offset: 997 })], [1, 2, 3]);
  wrapped.free();
  assert.throws(() => wrapped.fill(0), /Use after free/);
  assert.throws(() => wrapped.free(), /Double free/);
  assertFilled(device.wrapMemory(BigInt(address + 3), 998), 1);
  assert.equal(device.wrapMemory(null, 0).pointer, null);
  raw((driver) => driver.free(address));
});

contractOnce("wrapMemory() refuses what is not this GPU's memory", ({ device, newPinnedPool, raw }) => {
  const address = raw((driver) => driver.malloc(2 ** 21));
  for (
    const [args, message] of [
      [[null, 8], /8 bytes at 0x0: CUDA knows no memory there/],
      [[Deno.UnsafePointer.of(new Uint8Array(8)), 8], /CUDA knows no memory there|host memory/],
      [[newPinnedPool().allocate(8).pointer, 8], /that is host memory/],
      [[address, 2 ** 44], /the memory there ends sooner/],
      [[address], /byteLength must be a number, not undefined/],
      [["0x10", 8], /takes a Deno.PointerValue or an address, not "0x10"/],
      [[address, 8, device.createStream()], /must be an object such as \{ stream, onFree \}/],
    ]
  ) assert.throws(() => device.wrapMemory(...args), message);
  raw((driver) => driver.free(address));
});

Deno.test("A wrapper's other streams follow the work that its own had queued, and kernels take it [simulated]", () => {
  const device = simulated();
  const { driver } = device.context;
  const far = simulated({}, driver);
  const [own, other] = [device.createStream(), device.createStream()];
  const x = new MemoryPool(device).allocate(8, own);
  x.fill(9);
  const wrapped = device.wrapMemory(x.address, 8, { stream: own });
  loadProbes(device).stamp.launch({ grid: 1, block: 1, stream: other }, wrapped, 1, 5, 0);
  assert.deepEqual([...wrapped.read(undefined, { stream: other })], [5, 0, 0, 0, 9, 9, 9, 9]);
  assert.throws(() => far.wrapMemory(x.address, 8), /is on GPU 0, not on GPU 1/);
  for (const each of [device, far]) each.close();
  assert.throws(() => wrapped.read(), /is closed/);
  assertNoLeaks(driver);
});
