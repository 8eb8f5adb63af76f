import assert from "node:assert/strict";
import { parseConf } from "../../src/pool/conf.ts";
import { runProgram } from "../support/contract.ts";

Deno.test("GPUPOOL_CONF is read as gpupool's and PyTorch's users type it", () => {
  for (
    const [text, options] of [
      ["", {}],
      ["backend:expandable,limit:80%", { backend: "expandable", limit: "80%" }],
      [" initial_size = 1 GiB , debug:True, ", { initialSize: "1 GiB", debug: true }],
      ["expandable_segments:True", { backend: "expandable" }],
      ["history:stacks", { history: { stacks: true } }],
      ["history:500,history:500", { history: { maxEvents: 500 } }],
      ...["False", "false", "0"].map((
        off,
      ) => [`expandable_segments:${off},debug:${off},history:${off}`, { debug: false, history: false }]),
    ]
  ) assert.deepEqual(parseConf(text), options);
});

Deno.test("A mistake in GPUPOOL_CONF is named", () => {
  for (
    const [text, message] of [
      ["max_split_size_mb:128", /Unknown key "max_split_size_mb" in GPUPOOL_CONF/],
      ["constructor:1", /Unknown key "constructor"/],
      ["backend:native", /backend in GPUPOOL_CONF .* not "native"/],
      ["limit:lots", /limit in GPUPOOL_CONF .* not "lots"/],
      ["expandable_segments:Ture", /expandable_segments .* not "Ture"/],
      ["history:99999999", /history in GPUPOOL_CONF .* 10000000, not 99999999/],
      ["debug", /key:value pairs, not "debug"/],
      ["backend:malloc,expandable_segments:True", /sets backend twice/],
    ]
  ) assert.throws(() => parseConf(text), message);
});

Deno.test("GPUPOOL_CONF gives defaults only where it may be read, and code wins", async () => {
  const program =
    `import { MemoryPool } from "ROOT/mod.ts"; import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    console.log(new MemoryPool(createSimulatedDevice(), { limit: "1GiB", backend: undefined }).summary().split("\\n")[0]);`;
  const run = async (flags) =>
    (await runProgram(program, flags, { env: { GPUPOOL_CONF: "backend:expandable,limit:80%" } })).stdout;
  assert.match(await run(["--allow-env=GPUPOOL_CONF"]), /\(backend expandable from GPUPOOL_CONF, limit 1.00 GiB\)/);
  assert.match(await run([]), /\(backend mempool, limit 1.00 GiB\)/);
});

Deno.test("An error says which settings came from GPUPOOL_CONF", async () => {
  const program =
    `import { MemoryPool } from "ROOT/mod.ts"; import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
    for (const options of [{}, { initialSize: "2MiB" }]) {
      try { new MemoryPool(createSimulatedDevice(), options).allocate(2 ** 21); } catch (e) { console.log(e.message); }
    }`;
  const { stdout } = await runProgram(program, ["--allow-env=GPUPOOL_CONF"], { env: { GPUPOOL_CONF: "limit:1MiB" } });
  assert.match(stdout, /GPUPOOL_CONF set this pool's limit\.\n.*more than limit \(1.00 MiB from GPUPOOL_CONF\)/);
});
