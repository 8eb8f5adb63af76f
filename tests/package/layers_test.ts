import assert from "node:assert/strict";
import { ROOT } from "../support/contract.ts";

/** From the bottom up. A file is in the layer with the longest name that its path begins with. */
const LAYERS = [
  "ffi/",
  "src/util/",
  "src/device/",
  "src/simulated/",
  "src/heap/",
  "src/vm/",
  "src/resources/",
  "src/allocator/",
  "src/storage/",
  "src/observe/",
  "src/pool/",
  "src/interop/",
  "src/io/",
  "src/entry/",
  "kernels/",
  "src/tools/analysis/",
  "src/tools/report/",
  "src/tools/trace/",
  "src/tools/cli/",
];

function* sources(dir) {
  for (const { name, isDirectory } of Deno.readDirSync(new URL(dir, ROOT))) {
    if (isDirectory) yield* sources(`${dir}/${name}`);
    else if (name.endsWith(".ts")) yield `${dir}/${name}`;
  }
}

/** Each file's imports, those of types included. */
const IMPORTS = new Map(
  ["ffi", "src", "kernels"].flatMap((dir) => [...sources(dir)]).map((path) => {
    const url = new URL(path, ROOT);
    const targets = Deno.readTextFileSync(url).matchAll(/(?: from |import\(?)"(\.[^"]+)"/g);
    return [path, [...targets].map(([, target]) => new URL(target, url).href.slice(ROOT.href.length))];
  }),
);

function layerOf(path) {
  return LAYERS.indexOf(LAYERS.filter((layer) => path.startsWith(layer)).sort((a, b) => b.length - a.length)[0]);
}

Deno.test("Imports point down the layers only", () => {
  const upward = [...IMPORTS].flatMap(([path, targets]) =>
    targets.filter((target) => layerOf(target) > layerOf(path)).map((target) => `${path}: ${target}`)
  );
  assert.deepEqual(upward, []);
});

Deno.test("No file imports itself, by way of however many others", () => {
  const cleared = new Set();
  function visit(path, trail) {
    assert.ok(!trail.includes(path), `A cycle: ${[...trail.slice(trail.indexOf(path)), path].join(" -> ")}`);
    if (cleared.has(path)) return;
    for (const target of IMPORTS.get(path)) visit(target, [...trail, path]);
    cleared.add(path);
  }
  for (const path of IMPORTS.keys()) visit(path, []);
  assert.ok(cleared.size > 100);
});
