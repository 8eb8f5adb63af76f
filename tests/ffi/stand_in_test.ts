// Runs the CUDA tests of sharing, Workers and NCCL where there is no GPU, on libraries that stand in for NVIDIA's.
import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { DRIVER_SYMBOLS, RUNTIME_SYMBOLS } from "../../ffi/symbols.ts";
import { deno, NO_GPU, tempDir, testUnless } from "../support/contract.ts";
import { findProgram, headerFolders } from "../support/toolkits.ts";

const FILES = [
  "interop/sharing",
  "interop/processes",
  "device/workers",
  "device/kernel_author",
  "package/data_parallel",
];
const [include] = headerFolders("cuda.h");

async function build(output, ...args) {
  const { success, stderr } = await new Deno.Command("g++", {
    args: ["-std=c++20", "-shared", "-fPIC", "-w", "-I", include, "-o", output, ...args],
  }).output();
  assert.ok(success, new TextDecoder().decode(stderr));
}

async function buildStandIns(folder) {
  const source = (name) => fileURLToPath(new URL(`../support/stand_in/${name}`, import.meta.url));
  // The calls that it leaves out have nothing to do, and succeed.
  const required = Object.entries({ ...RUNTIME_SYMBOLS, ...DRIVER_SYMBOLS }).filter(([, { optional }]) => !optional);
  const names = new Set(required.map(([key, { name = key }]) => name));
  const rest = [...names].map((name) => `extern "C" __attribute__((weak)) int ${name}() { return 0; }`);
  Deno.writeTextFileSync(`${folder}/rest.cpp`, rest.join("\n"));
  await Promise.all([
    build(`${folder}/libcuda.so.1`, source("cuda.cpp"), `${folder}/rest.cpp`),
    build(`${folder}/libnccl.so.2`, source("nccl.cpp")),
  ]);
}

const cannot = !NO_GPU
  ? "there is a real GPU"
  : Deno.build.os !== "linux"
  ? "needs Linux"
  : include === undefined
  ? "no CUDA headers"
  : !findProgram("g++") && "no g++";

testUnless(cannot, "The CUDA tests that need no real GPU pass on stand-in libraries", async (t) => {
  using dir = tempDir();
  await buildStandIns(dir.path);
  for (const name of FILES) {
    await t.step(name, async () => {
      using memory = tempDir();
      const env = {
        LD_LIBRARY_PATH: dir.path,
        GPUPOOL_CUDART: `${dir.path}/libcuda.so.1`,
        STAND_IN_MEMORY: memory.path,
      };
      const args = ["test", "-A", "--no-check", "--filter", "[cuda", `tests/${name}_test.ts`];
      const { code, stdout, stderr } = await deno(args, { env });
      assert.equal(code, 0, stdout + stderr);
      assert.match(stdout, /^ok \| [1-9]\d* passed/m);
    });
  }
});
