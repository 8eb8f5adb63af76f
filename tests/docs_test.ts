import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { deno, NO_GPU, ROOT, tempDir, testUnless } from "./support/contract.ts";
import { examplesIn, onSimulatedDevice } from "./support/docs.ts";

const PAGES = [
  "CONTRIBUTING.md",
  "CHANGELOG.md",
  "README.md",
  ...[...Deno.readDirSync(new URL("docs", ROOT))].map(({ name }) => `docs/${name}`),
]
  .filter((page) => page.endsWith(".md"));

Deno.test(`The code in the docs type-checks and runs [${NO_GPU ? "simulated" : "cuda"}]`, async (t) => {
  using dir = tempDir();
  const options = { cwd: dir.path }, config = ["--config", fileURLToPath(new URL("deno.json", ROOT))];
  const examples = PAGES.flatMap((page) =>
    examplesIn(page).map((code, i) => ({ code, file: `${page.replace(/\W/g, "_")}_${i + 1}.ts` }))
  );
  for (const { code, file } of examples) {
    Deno.writeTextFileSync(`${dir.path}/${file}`, NO_GPU ? onSimulatedDevice(code) : code);
  }
  const checked = await deno(["check", ...config, ...examples.map(({ file }) => file)], options);
  assert.equal(checked.code, 0, checked.stderr);
  for (const { file } of examples) {
    await t.step(file, async () => {
      const { code, stderr } = await deno(["run", "-A", ...config, file], options);
      assert.equal(code, 0, stderr);
    });
  }
});

const OLDEST_DENO = Deno.env.get("GPUPOOL_TEST_OLDEST_DENO");

testUnless(
  !OLDEST_DENO && "GPUPOOL_TEST_OLDEST_DENO names no program",
  "The README's example runs on the oldest Deno",
  () => {
    using dir = tempDir();
    const [example] = examplesIn("README.md"), file = `${dir.path}/example.ts`;
    const code = `${
      NO_GPU ? onSimulatedDevice(example) : example
    }console.log(await x.readAsync(new Uint8Array(4)), Deno.version.deno);`;
    Deno.writeTextFileSync(
      file,
      code.replace("@gpupool/cuda/testing", `${ROOT}src/simulated/mod.ts`).replace("@gpupool/cuda", `${ROOT}mod.ts`),
    );
    const options = { args: ["run", "--no-config", "--allow-ffi", file], env: { NO_COLOR: "1", DENO_DIR: dir.path } };
    const { stdout, stderr } = new Deno.Command(OLDEST_DENO, options).outputSync();
    assert.match(
      new TextDecoder().decode(stdout),
      /Reserved[^]*\[ 0, 0, 128, 63 \] 2\.2\.0\n$/,
      new TextDecoder().decode(stderr),
    );
  },
);

Deno.test("Every link in the docs leads somewhere", () => {
  const broken = PAGES.flatMap((page) => {
    const url = new URL(page, ROOT), links = [...Deno.readTextFileSync(url).matchAll(/\]\((?!https?:|#)([^)#]+)/g)];
    return links.filter(([, target]) => !existsSync(new URL(target, url))).map(([, target]) => `${page}: ${target}`);
  });
  assert.deepEqual(broken, []);
});
