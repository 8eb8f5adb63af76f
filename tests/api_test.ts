import assert from "node:assert/strict";
import { deno, ROOT } from "./support/contract.ts";

const RECORD = new URL("data/api.txt", import.meta.url);
const CONFIG = JSON.parse(Deno.readTextFileSync(new URL("deno.json", ROOT)));

/** One line for each export and member, as `deno doc` declares it, and one for each command's flags. */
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
    const { stdout } = await deno(["run", CONFIG.exports["./cli"], command, "--help"]);
    lines.push(...[...stdout.matchAll(/^ {2}(--[\w-]+)/gm)].map(([, flag]) => `./cli ${command} ${flag}`));
  }
  return lines;
}

Deno.test("The public API loses and changes nothing, and gains nothing unrecorded", async () => {
  const now = await publicApi(), recorded = Deno.readTextFileSync(RECORD).split(/\r?\n/).filter(Boolean);
  assert.deepEqual(recorded.filter((line) => !now.includes(line)), [], "Released programs rely on these");
  if (Deno.args.includes("--record")) return Deno.writeTextFileSync(RECORD, `${now.join("\n")}\n`);
  assert.deepEqual(
    now.filter((line) => !recorded.includes(line)),
    [],
    "Add these with: deno task test tests/api_test.ts -- --record",
  );
});

const LAYERS = [
  "ffi",
  "src/device",
  "src/simulated",
  "src/heap",
  "src/backends",
  "src/insight",
  "src/pool",
  "src/trace",
  "kernels",
  "src/cli",
];

function* sources(dir) {
  for (const { name, isDirectory } of Deno.readDirSync(new URL(dir, ROOT))) {
    if (isDirectory) yield* sources(`${dir}/${name}`);
    else if (name.endsWith(".ts")) yield `${dir}/${name}`;
  }
}

Deno.test("Imports point down the layers only", () => {
  const layerOf = (url) => LAYERS.findIndex((layer) => url.href.startsWith(`${ROOT}${layer}/`));
  const upward = ["ffi", "src", "kernels"].flatMap((dir) => [...sources(dir)]).flatMap((path) => {
    const url = new URL(path, ROOT), imports = [...Deno.readTextFileSync(url).matchAll(/ from "(\.[^"]+)";/g)];
    return imports.filter(([, target]) => layerOf(new URL(target, url)) > layerOf(url)).map(([, target]) =>
      `${path}: ${target}`
    );
  });
  assert.deepEqual(upward, []);
});
