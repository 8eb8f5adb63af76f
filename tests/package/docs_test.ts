import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { ROOT, tempDir, testUnless } from "../support/contract.ts";
import { examplesIn, onThisDevice, PAGES } from "../support/docs.ts";

const OLDEST_DENO = Deno.env.get("GPUPOOL_TEST_OLDEST_DENO");

testUnless(
  !OLDEST_DENO && "GPUPOOL_TEST_OLDEST_DENO names no program",
  "The README's example runs on the oldest Deno",
  () => {
    using dir = tempDir();
    const [example] = examplesIn("README.md");
    const file = `${dir.path}/example.ts`;
    const code = `${onThisDevice(example)}console.log(await x.readAsync(new Uint8Array(4)), Deno.version.deno);`;
    Deno.writeTextFileSync(
      file,
      code.replace("@gpupool/cuda/testing", `${ROOT}src/entry/testing.ts`).replace("@gpupool/cuda", `${ROOT}mod.ts`),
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
    const url = new URL(page, ROOT);
    const links = [...Deno.readTextFileSync(url).matchAll(/\]\((?!https?:|#)([^)#]+)/g)];
    return links.filter(([, target]) => !existsSync(new URL(target, url))).map(([, target]) => `${page}: ${target}`);
  });
  assert.deepEqual(broken, []);
});
