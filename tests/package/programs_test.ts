import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { deno, NO_GPU, ROOT, tempDir } from "../support/contract.ts";
import { examplesIn, onThisDevice, PAGES } from "../support/docs.ts";

const CONFIG = ["--config", fileURLToPath(new URL("deno.json", ROOT))];

const documented = PAGES.flatMap((page) =>
  examplesIn(page).map((code, i) => ({ file: `${page.replace(/\W/g, "_")}_${i + 1}.ts`, code: onThisDevice(code) }))
);

/** Gives a command one module that imports the programs in turn, and returns what it printed. */
async function runDeno(command, programs, ...more) {
  using dir = tempDir();
  for (const { file, code } of programs) Deno.writeTextFileSync(`${dir.path}/${file}`, code);
  Deno.writeTextFileSync(`${dir.path}/all.ts`, programs.map(({ file }) => `await import("./${file}");`).join("\n"));
  const { code, stdout, stderr } = await deno([...command, ...CONFIG, "all.ts", ...more], { cwd: dir.path });
  assert.equal(code, 0, stderr);
  return stdout;
}

// Together, since each run of the checker takes seconds.
Deno.test("The code in the docs and the recorded typed calls type-check", async () => {
  await runDeno(["check"], documented, fileURLToPath(new URL("tests/support/typed_calls.ts", ROOT)));
});

Deno.test(`The code in the docs runs [${NO_GPU ? "simulated" : "cuda"}]`, async () => {
  const printed = await runDeno(["run", "-A"], documented);
  assert.match(printed, /Float32Array[^]*Reserved/);
  assert.match(printed, /\[ 11, 11 \]\n136\n136\n/, "the guide");
});
