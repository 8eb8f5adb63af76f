import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { createSimulatedDevice } from "../../src/entry/testing.ts";
import { cli } from "../support/cli.ts";
import { deno, GiB, ROOT, tempDir } from "../support/contract.ts";

const RECORD = new URL("../data/api.txt", import.meta.url);
const CONFIG = JSON.parse(Deno.readTextFileSync(new URL("deno.json", ROOT)));

/** One line for each export and member, as `deno doc` declares it, and for each command's flags and JSON keys. */
async function publicApi() {
  const lines = [];
  for (const [entry, path] of Object.entries(CONFIG.exports)) {
    const { stdout } = await deno(["doc", path]);
    let owner;
    for (const [, text] of stdout.matchAll(/^Defined in .*\n\n([^]*?)(?=^Defined in |(?![^]))/gm)) {
      const [head, ...rest] = text.split("\n").filter(Boolean);
      if (!/^(async |abstract )?(function|class|interface|type|const) /.test(head)) continue;
      lines.push(`${entry} ${head}`);
      owner = /^\w+ (\w+)/.exec(head)[1];
      const members = rest.filter((line) =>
        /^ {2}((readonly|get|set|async|override) )*(constructor|\w+|\[[\w.]+\])\??(<.*>)?(\(|: )/.test(line)
      );
      if (/^(class|interface)/.test(head)) lines.push(...members.map((line) => `${entry} ${owner}: ${line.trim()}`));
    }
  }
  for (const command of ["churn", "replay", "report"]) {
    const { stdout } = await cli(command, "--help");
    lines.push(...[...stdout.matchAll(/^ {2}(--[\w-]+)/gm)].map(([, flag]) => `./cli ${command} ${flag}`));
  }
  return [...lines, ...await jsonKeys()];
}

function keysOf(value, path) {
  if (Array.isArray(value)) return value.flatMap((item) => keysOf(item, `${path}[]`));
  if (typeof value !== "object") return [`${path}: ${typeof value}`];
  return Object.entries(value).flatMap(([key, item]) => keysOf(item, `${path}.${key}`));
}

async function jsonKeys() {
  using dir = tempDir();
  const failed = `${dir.path}/failed.csv`;
  const simulated = ["--device", "simulated"];
  const out = ["--out", `${dir.path}/out.html`];
  Deno.writeTextFileSync(failed, "Action,Pointer,Size\nallocate,0x100,8\nallocate failure,0,9\n");
  const runs = [
    ["churn", "--steps", "1", "--width", "8", ...simulated],
    ["churn", "--fragmentation", ...simulated],
    ["replay", failed, "--fit", ...simulated],
    ["replay", failed, "--limit", "1", ...simulated],
    ["replay", "tests/data/snapshot-v1.json", "--limit", "1", ...simulated],
    ["report", failed, ...out],
    ["report", "tests/data/snapshot-v1.json", ...out],
  ];
  const keys = [];
  for (const args of runs) {
    keys.push(...keysOf(JSON.parse((await cli(...args, "--json")).stdout), `./cli ${args[0]} --json `));
  }
  return new Set(keys);
}

Deno.test("The public API loses and changes nothing, and gains nothing unrecorded", async () => {
  const now = await publicApi();
  const recorded = Deno.readTextFileSync(RECORD).split(/\r?\n/).filter(Boolean);
  assert.deepEqual(recorded.filter((line) => !now.includes(line)), [], "Released programs rely on these");
  if (Deno.args.includes("--record")) return Deno.writeTextFileSync(RECORD, `${now.join("\n")}\n`);
  assert.deepEqual(
    now.filter((line) => !recorded.includes(line)),
    [],
    "Add these with: deno task test tests/package/api_test.ts -- --record",
  );
});

Deno.test("The documented defaults and the version hold", async () => {
  using device = createSimulatedDevice();
  assert.equal(device.memoryInfo().total, 16 * GiB);
  const settings = (options) => new MemoryPool(device, options).summary().split("\n")[0];
  assert.match(settings(), /\(backend mempool, no limit\)$/);
  assert.match(settings({ history: true }), /history of 100,000 events\)$/);
  assert.equal((await deno(["run", CONFIG.exports["./cli"], "--version"])).stdout, `gpupool ${CONFIG.version}\n`);
});
