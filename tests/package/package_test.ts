// Installs the package outside the checkout, both ways that the README gives.
import assert from "node:assert/strict";
import { fileURLToPath, pathToFileURL } from "node:url";
import { deno, offlineBy, ROOT, tempDir, testUnless } from "../support/contract.ts";
import { examplesIn, onThisDevice } from "../support/docs.ts";
import { findProgram } from "../support/toolkits.ts";

const ENTRY_POINTS = `import { MemoryPool } from "@gpupool/cuda";
import { fromDLPack, toDLPack } from "@gpupool/cuda/dlpack";
import { loadSafetensors, saveSafetensors } from "@gpupool/cuda/safetensors";
import { createSimulatedDevice } from "@gpupool/cuda/testing";
using device = createSimulatedDevice();
using pool = new MemoryPool(device);
const buffer = pool.allocate(24);
buffer.fill(Float32Array.of(1.5));
await saveSafetensors("x.safetensors", { x: { buffer, dtype: "F32", shape: [2, 3] } });
using model = await loadSafetensors(pool, "x.safetensors");
const { buffer: loaded, ...layout } = model.get("x")!;
const x = fromDLPack(device, toDLPack(loaded, layout));
console.log(x.dtype, x.shape.join(), String(x.buffer.read(new Float32Array(1))[0]));`;

function run(cwd, program, ...args) {
  const { success, stdout, stderr } = new Deno.Command(program, { args, cwd }).outputSync();
  assert.ok(success, new TextDecoder().decode(stderr));
  return new TextDecoder().decode(stdout);
}

async function assertWorks(t, cwd, name, ...flags) {
  const [example] = examplesIn("README.md");
  Deno.writeTextFileSync(`${cwd}/example.ts`, onThisDevice(example));
  const { stdout, stderr } = await deno(["run", ...flags, "--allow-ffi", "example.ts"], { cwd });
  assert.match(stdout, /Float32Array[^]*Reserved/, stderr);
  Deno.writeTextFileSync(`${cwd}/entries.ts`, ENTRY_POINTS);
  const entries = await deno(["run", ...flags, "--allow-ffi", "-RW", "entries.ts"], { cwd });
  assert.equal(entries.stdout, "F32 2,3 1.5\n", entries.stderr);
  const cli = (...args) => deno(["run", "--allow-ffi", "-RW", `${name}/cli`, ...args], { cwd });
  const churn = await cli("churn", "--steps", "2", "--width", "32");
  assert.match(churn.stdout, /identical/, churn.stderr);
  const report = await cli("report", fileURLToPath(new URL("../data/mlp.pickle", import.meta.url)));
  const offline = offlineBy(report.stderr);
  await t.step({
    name: `It reads a pickle${offline ? ` (skipped: ${offline})` : ""}`,
    ignore: Boolean(offline),
    fn: () => assert.match(report.stdout, /Wrote mlp.html/, report.stderr),
  });
}

testUnless(!findProgram("git") && "no git", "A clone runs the README's example and the commands", async (t) => {
  using dir = tempDir();
  // A repository of its own holds the tree as it is now, whether or not that has a history.
  const origin = `${dir.path}/origin.git`;
  const author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"];
  const git = (...args) => run(ROOT, "git", `--git-dir=${origin}`, "--work-tree=.", ...author, ...args);
  run(dir.path, "git", "init", "--quiet", "--bare", origin);
  git("add", "--", ".", ":!.*");
  git("commit", "--quiet", "--no-gpg-sign", "--message=The working tree");
  run(dir.path, "git", "clone", "--quiet", pathToFileURL(origin).href, "gpupool");
  Deno.mkdirSync(`${dir.path}/app`);
  Deno.writeTextFileSync(`${dir.path}/app/deno.json`, "{}");
  try {
    run(`${dir.path}/app`, Deno.execPath(), "link", "../gpupool");
  } catch (error) {
    // Linking writes its entry first, and then asks npm about the clone's test dependencies.
    if (!offlineBy(error.message)) throw error;
  }
  await assertWorks(t, `${dir.path}/app`, "@gpupool/cuda");
});

testUnless(!findProgram("npm") && "no npm", "A tarball holds no logs or tests, and runs the same", async (t) => {
  using dir = tempDir();
  run(ROOT, Deno.execPath(), "pack", "--allow-dirty", "--output", `${dir.path}/gpupool.tgz`);
  assert.doesNotMatch(run(dir.path, "tar", "-tzf", "gpupool.tgz"), /_test\.|tests\/|bench\/|\.csv|\.pickle/);
  Deno.writeTextFileSync(`${dir.path}/package.json`, "{}");
  run(dir.path, "npm", "install", "--no-audit", "--no-fund", "./gpupool.tgz");
  // Its types are declarations that packing has made, which nothing else checks.
  await assertWorks(t, dir.path, "npm:@gpupool/cuda", "--check");
});
