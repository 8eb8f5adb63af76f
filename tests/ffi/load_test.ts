import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { givenCandidates, runtimeCandidates } from "../../ffi/search.ts";
import { DRIVER_SYMBOLS, RUNTIME_SYMBOLS } from "../../ffi/symbols.ts";
import { openDevice } from "../../mod.ts";
import { NO_GPU, runProgram, tempDir, testUnless } from "../support/contract.ts";
import { findProgram, TOOLKITS } from "../support/toolkits.ts";

function pathsFor(variables, { windows = false, major = 13 } = {}) {
  return runtimeCandidates({ windows, variable: (name) => variables[name] }, major).flatMap(({ paths }) => paths);
}

function assertInOrder(paths, expected) {
  assert.deepEqual(paths.filter((path) => expected.includes(path)), expected);
}

Deno.test("The search covers toolkits, conda, wheels and the system on Linux, the user's choice first", () => {
  const paths = pathsFor({ CUDA_HOME: "/t/", CONDA_PREFIX: "/c", VIRTUAL_ENV: "/v", HOME: "/h", PATH: "/py/bin:." });
  assertInOrder(paths, [
    "/t/lib64/libcudart.so.13",
    "/t/lib64/libcudart.so.11.0",
    "/c/lib/libcudart.so.12",
    "/v/lib/python3.12/site-packages/nvidia/cu13/lib/libcudart.so.13",
    "/v/lib/python3.10/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12",
    "libcudart.so.13",
    "/usr/local/cuda/lib64/libcudart.so.12",
    "/usr/local/cuda-11.8/lib64/libcudart.so.11.0",
    "/h/.local/lib/python3.11/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12",
    "/py/lib/python3.13/site-packages/nvidia/cu13/lib/libcudart.so.13",
  ]);
  assert.ok(paths.every((path) => path.startsWith("/") || !path.includes("/")), "nothing is loaded from the cwd");
});

Deno.test("The search covers toolkits, conda and wheels on Windows", () => {
  assertInOrder(pathsFor({ CUDA_PATH: "C:\\t", CONDA_PREFIX: "C:\\c", VIRTUAL_ENV: "C:\\v" }, { windows: true }), [
    "C:\\t\\bin\\x64\\cudart64_13.dll",
    "C:\\t\\bin\\cudart64_12.dll",
    "C:\\c\\Library\\bin\\cudart64_110.dll",
    "C:\\v\\Lib\\site-packages\\nvidia\\cu13\\bin\\x86_64\\cudart64_13.dll",
    "C:\\v\\Lib\\site-packages\\nvidia\\cuda_runtime\\bin\\cudart64_12.dll",
    "cudart64_13.dll",
  ]);
});

Deno.test("The search leaves out runtimes newer than the driver", () => {
  const paths = pathsFor({ CUDA_HOME: "/t" }, { major: 12 });
  assert.ok(paths.includes("libcudart.so.12") && !paths.some((path) => path.endsWith(".13")));
});

const OPEN = `
  import { deviceCount, openDevice } from "ROOT/mod.ts";
  import { loadCuda } from "ROOT/ffi/load.ts";
  try {
    const path = loadCuda().runtimePath;
    console.log(JSON.stringify({ path, count: deviceCount() }));
    openDevice(7);
  } catch (e) {
    if (!e.message.includes("GPU 7")) console.log(JSON.stringify({ ...e, message: e.message, count: deviceCount() }));
  }`;

async function open(flags, env) {
  const { stdout, stderr } = await runProgram(OPEN, flags, { env });
  assert.equal(stderr, "");
  return JSON.parse(stdout);
}

Deno.test("Without the FFI permission, importing works and opening says what to pass", async () => {
  for (const flags of [[], ["--allow-ffi=/usr"]]) {
    const { name, missing, message, count } = await open(flags);
    assert.deepEqual([name, missing, count], ["CudaUnavailableError", "permission", 0]);
    assert.match(message, /--allow-ffi/);
  }
});

const runtimes = TOOLKITS.flatMap((root) => givenCandidates({ windows: false }, root))
  .map(({ pattern }) => pattern).filter((path) => existsSync(path));
const noRuntime = runtimes.length === 0 && "no libcudart";

testUnless(noRuntime, "Every runtime symbol resolves in each real libcudart", () => {
  for (const path of runtimes) {
    assert.deepEqual(
      Object.keys(Deno.dlopen(path, RUNTIME_SYMBOLS).symbols).sort(),
      Object.keys(RUNTIME_SYMBOLS).sort(),
    );
  }
});

const hasDriver = !/no NVIDIA driver/.test(NO_GPU ?? "") && "this machine has a driver";

testUnless(noRuntime || hasDriver, "With a real libcudart and no driver, the error names the driver", () => {
  for (const library of runtimes) {
    assert.throws(() => openDevice(0, { library }), (error) => {
      assert.equal(error.missing, "driver");
      assert.match(
        error.message,
        /no NVIDIA driver[^]*nvidia-smi[^]*libcuda\.so\.1[^]*cudaErrorInsufficientDriver \(35\)/,
      );
      return error.tried.includes(library);
    });
  }
});

/** Builds a library whose functions all succeed, but for those given as C. */
function fake(path, symbols, bodies) {
  const names = new Set(Object.entries(symbols).map(([key, { name = key }]) => name));
  const source = [...names].map((name) => bodies[name] ?? `int ${name}() { return 0; }`).join("\n");
  Deno.mkdirSync(path.replace(/[^/]*$/, ""), { recursive: true });
  Deno.writeTextFileSync(`${path}.c`, source);
  assert.ok(new Deno.Command("gcc", { args: ["-shared", "-fPIC", "-o", path, `${path}.c`] }).outputSync().success);
}

function fakeRuntime(path, status) {
  fake(path, RUNTIME_SYMBOLS, {
    cudaGetDeviceCount: `int cudaGetDeviceCount(int* count) { *count = 2; return ${status}; }`,
    cudaGetErrorName: `const char* cudaGetErrorName() { return "name"; }`,
    cudaGetErrorString: `const char* cudaGetErrorString() { return "text"; }`,
  });
}

const cannotFake = Deno.build.os !== "linux" ? "needs Linux" : !findProgram("gcc") && "no gcc";

testUnless(
  cannotFake,
  "With stand-in libraries, --allow-ffi alone finds the right runtime or says why not",
  async () => {
    using dir = tempDir();
    const d = dir.path;
    const flags = ["--allow-ffi"];
    fake(`${d}/driver/libcuda.so.1`, DRIVER_SYMBOLS, {
      cuDriverGetVersion: "int cuDriverGetVersion(int* version) { *version = 12040; return 0; }",
    });
    const wheel = `${d}/venv/lib/python3.12/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12`;
    for (const path of [`${d}/both/lib64/libcudart.so.13`, `${d}/both/lib64/libcudart.so.12`, wheel]) {
      fakeRuntime(
        path,
        0,
      );
    }
    fakeRuntime(`${d}/new/libcudart.so.13`, 35);
    fakeRuntime(`${d}/empty/libcudart.so.12`, 100);
    const env = { LD_LIBRARY_PATH: `${d}/driver`, CUDA_HOME: "", CUDA_PATH: "", CONDA_PREFIX: "", GPUPOOL_CUDART: "" };

    const both = { ...env, CUDA_HOME: `${d}/both` };
    assert.deepEqual(await open(flags, both), { path: `${d}/both/lib64/libcudart.so.12`, count: 2 });
    assert.equal((await open(flags, { ...env, VIRTUAL_ENV: `${d}/venv` })).path, wheel);
    assert.doesNotMatch(JSON.stringify(await open([...flags, "--deny-env"], both)), /both/);
    for (
      const [place, missing, words] of [
        ["new", "driver", /supports CUDA 12.4, and the libcudart found is newer/],
        ["empty", "gpu", /sees no GPU[^]*CUDA_VISIBLE_DEVICES/],
        ["nowhere", "library", /no libcudart is at .*nowhere[^]*pip install/],
      ]
    ) {
      const error = await open(flags, { ...env, GPUPOOL_CUDART: `${d}/${place}` });
      assert.equal(error.missing, missing);
      assert.match(error.message, words);
    }
  },
);

testUnless(NO_GPU, "openDevice names a GPU that is not there", () => {
  assert.throws(() => openDevice(99), { name: "CudaUnavailableError", missing: "gpu", message: /GPU 99/ });
});

Deno.test("openDevice refuses bad arguments", () => {
  assert.throws(() => openDevice(-1), { name: "RangeError", message: /not -1/ });
  assert.throws(() => openDevice(0, { libary: "x" }), { name: "TypeError", message: /"libary"/ });
});
