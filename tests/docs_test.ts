import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { deno, NO_GPU, ROOT, tempDir } from "./support/contract.ts";
import { examplesIn, onSimulatedDevice } from "./support/docs.ts";

const PAGES = ["README.md", ...[...Deno.readDirSync(new URL("docs", ROOT))].map(({ name }) => `docs/${name}`)]
  .filter((page) => page.endsWith(".md"));

for (const page of PAGES.filter((page) => examplesIn(page).length > 0)) {
  Deno.test(`The code in ${page} type-checks and runs [${NO_GPU ? "simulated" : "cuda"}]`, async () => {
    using dir = tempDir();
    for (const [i, code] of examplesIn(page).entries()) {
      const file = `${dir.path}/example${i}.ts`, config = fileURLToPath(new URL("deno.json", ROOT));
      Deno.writeTextFileSync(file, NO_GPU ? onSimulatedDevice(code) : code);
      const { code: exit, stderr } = await deno(["run", "--check", "-A", "--config", config, file], { cwd: dir.path });
      assert.equal(exit, 0, `${code}\n${stderr}`);
    }
  });
}

Deno.test("Every link in the docs leads somewhere", () => {
  const broken = PAGES.flatMap((page) => {
    const url = new URL(page, ROOT), links = [...Deno.readTextFileSync(url).matchAll(/\]\((?!https?:|#)([^)#]+)/g)];
    return links.filter(([, target]) => !existsSync(new URL(target, url))).map(([, target]) => `${page}: ${target}`);
  });
  assert.deepEqual(broken, []);
});
