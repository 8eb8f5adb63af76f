import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { deno, offlineBy, ROOT, tempDir, testUnless } from "../support/contract.ts";

const path = (name) => JSON.stringify(fileURLToPath(new URL(name, ROOT)));

/** Each way into the pool, from a method, whose name a minifier keeps. This module is bundled before the pool's. */
const CALLERS = `export const callers = {
  plain(pool) { pool.allocate(1); },
  attempt(pool) { pool.tryAllocate(1); },
  scoped(pool) { pool.scope().allocate(1); },
  budgeted(pool) { pool.budget({ limit: 1024 }).allocate(1); },
  async awaited(pool) { await pool.allocateAsync(1); },
  resizable(pool) { pool.allocateResizable(1, { maxByteLength: 1024 }).resize(2); },
  failing(pool) { try { pool.allocate(2 ** 30); } catch {} },
};`;

const program = (imports) =>
  `import { callers } from "./callers.js";
${imports}
using device = createSimulatedDevice();
const program = {
  async main() {
    const stacks = {};
    for (const name in callers) {
      using pool = new MemoryPool(device, { limit: "64MiB", history: { stacks: true } });
      await callers[name](pool);
      const { frames } = pool.snapshot().device_traces[0].findLast(({ action }) => /^(alloc|oom)$/.test(action));
      stacks[name] = frames.slice(0, 2).map(({ name }) => name.split(".").at(-1));
    }
    return stacks;
  },
};
console.log(JSON.stringify(await program.main()));`;

const DEVICE = `import { createSimulatedDevice } from ${path("src/entry/testing.ts")};`;
const STATIC = `import { MemoryPool } from ${path("mod.ts")};\n${DEVICE}`;
const DYNAMIC = `${DEVICE}\nconst { MemoryPool } = await import(${path("mod.ts")});`;

/** Deno downloads its bundler on first use. */
const NO_BUNDLER = offlineBy((await deno(["bundle", "src/util/search.ts"])).stderr);

for (
  const [name, imports, flags] of [
    ["a bundle", STATIC, []],
    ["a minified bundle", STATIC, ["--minify"]],
    ["a bundle with a source map", STATIC, ["--minify", "--sourcemap=inline"]],
    ["a bundle that loads the pool late", DYNAMIC, ["--minify"]],
  ]
) {
  testUnless(NO_BUNDLER, `In ${name}, a stack begins at the program's own call`, async () => {
    using dir = tempDir();
    Deno.writeTextFileSync(`${dir.path}/callers.js`, CALLERS);
    Deno.writeTextFileSync(`${dir.path}/program.js`, program(imports));
    const bundled = await deno(["bundle", ...flags, "--output", "out/bundle.js", "program.js"], { cwd: dir.path });
    assert.equal(bundled.code, 0, bundled.stderr);
    const { stdout, stderr } = await deno(["run", "--allow-ffi", "out/bundle.js"], { cwd: dir.path });
    assert.equal(stderr, "");
    const callers = ["plain", "attempt", "scoped", "budgeted", "awaited", "resizable", "failing"];
    assert.deepEqual(JSON.parse(stdout), Object.fromEntries(callers.map((caller) => [caller, [caller, "main"]])));
  });
}
