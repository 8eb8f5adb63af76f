// The first load of a model in a process, from the page cache, beside safetensors' own loader and the bare limits.
// Usage: deno task bench:load [FILE]. With no file, it writes one of 15 GiB to the temporary folder.
import { fileURLToPath } from "node:url";
import { formatSize } from "../../src/util/size.ts";
import { formatTable } from "../../src/util/table.ts";
import { median } from "../../src/util/timing.ts";
import { device, noGpu } from "../device.ts";
import type { Figures } from "./contender.ts";
import { writeModel } from "./model.ts";

const ROUNDS = 3;
/** A way that has taken this long has averaged out its noise, and gets no further round. */
const ENOUGH_MS = 3000;
/** As for gpupool, CUDA's context is made before the clock starts. */
const PEER = `import json, sys, time, torch, safetensors.torch
torch.zeros(1, device="cuda").item()
start = time.perf_counter()
model = safetensors.torch.load_file(sys.argv[1], device="cuda")
torch.cuda.synchronize()
print(json.dumps({"ms": 1000 * (time.perf_counter() - start)}))`;
const WAYS = {
  mempool: "gpupool",
  expandable: "gpupool, expandable",
  spillable: "gpupool, spilling half",
  peer: "safetensors.torch",
  read: "Bare parallel read",
  upload: "Bare pinned upload",
};

function measure(way: string, path: string): Figures[] {
  const contender = fileURLToPath(new URL("contender.ts", import.meta.url));
  const [program, ...args] = way === "peer"
    ? ["python3", "-c", PEER, path]
    : [Deno.execPath(), "run", "--allow-ffi", "--allow-read", contender, way, path];
  const { success, stdout } = new Deno.Command(program, { args, stderr: "inherit" }).outputSync();
  return success ? [JSON.parse(new TextDecoder().decode(stdout))] : [];
}

if (noGpu) Deno.exit();
using cleanUp = new DisposableStack();
const path = Deno.args[0] ?? cleanUp.adopt(Deno.makeTempFileSync({ suffix: ".safetensors" }), Deno.removeSync);
if (Deno.args.length === 0) await writeModel(path);
const { size } = Deno.statSync(path);
// This brings it into the page cache.
measure("read", path);
const runs = Object.fromEntries(Object.keys(WAYS).map((way) => [way, [] as Figures[]]));
for (let round = 0; round < ROUNDS; round++) {
  for (const way in WAYS) {
    if (runs[way].reduce((sum, run) => sum + run.ms, 0) < ENOUGH_MS) runs[way].push(...measure(way, path));
  }
}

const ms = (way: string) => median(runs[way].map((run) => run.ms));
const most = (way: string, figure: "stallMs" | "hostBytes") => Math.max(...runs[way].map((run) => run[figure]!));
const rows = Object.entries(WAYS).filter(([way]) => runs[way].length > 0).map(([way, name]) => [
  name,
  `${runs[way].length}`,
  ms(way).toFixed(0),
  (size / ms(way) / 1e6).toFixed(1),
  (ms("peer") / ms(way)).toFixed(1),
  (Math.max(ms("read"), ms("upload")) / ms(way)).toFixed(2),
  ...name.startsWith("gpupool") ? [most(way, "stallMs").toFixed(1), formatSize(most(way, "hostBytes"))] : ["-", "-"],
]);
const heads = [
  "",
  "Processes",
  "Median ms",
  "GB/s",
  "Times the peer's rate",
  "Of the bare limit",
  "Longest stall, ms",
  "Host memory added",
];
console.log(`${device.name}, ${formatSize(size)}\n${formatTable([heads, ...rows])}`);
