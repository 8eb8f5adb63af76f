// Replays logs through gpupool and its peers, each in a process of its own.
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { chooseDevice, describeDevice } from "../../src/tools/cli/choose_device.ts";
import { openRecording } from "../../src/tools/cli/open_recording.ts";
import { Progress } from "../../src/tools/cli/progress.ts";
import { Action, type Recording } from "../../src/tools/analysis/recording.ts";
import { checkInteger } from "../../src/util/check.ts";
import { median } from "../../src/util/timing.ts";
import { logName, LONG_LOGS } from "../logs.ts";
import { drawChart } from "./chart.ts";
import { type Contender, nativePeers } from "./native.ts";
import { NAMES, type Result } from "./result.ts";
import { formatResults } from "./table.ts";

const USAGE =
  `deno task bench:peers [LOG...] [--rounds N] [--busy] [--driver] [--fit] [--chart FILE] [--json FILE] [--only PEER,PEER]
Each allocator makes one pass over each log, in a new process.
--rounds runs the allocators in turn that many times on each log, and takes each figure's median.
--busy also fills each new buffer, so that the GPU has work queued.
--driver also finds how much of gpupool's time is the driver's.
--fit also finds the least memory that gpupool and PyTorch's expandable segments need, by filling the GPU.
--json saves the figures after each log, so that a run that is cut short keeps them.`;
const OURS = ["mempool", "expandable", "up-front"];
const FITTED = ["mempool", "expandable", "torch-expandable"];
const here = (path: string) => fileURLToPath(new URL(path, import.meta.url));

/** The one spelling that the C++ harness reads, so that every contender gets the same operations from any file. */
function plainLog({ action, address, bytes, stream, length }: Recording): Blob {
  const rows = ["Thread,Time,Action,Pointer,Size,Stream\n"];
  const streamAt = new Map<number, number>();
  for (let i = 0; i < length; i++) {
    if (action[i] === Action.allocate) streamAt.set(address[i], stream[i]);
    else if (action[i] !== Action.free) continue;
    const name = action[i] === Action.free ? "free" : "allocate";
    const handle = 0x100 + streamAt.get(address[i])!;
    // An address that the file did not give is negative, and moves to where no real one is.
    const pointer = address[i] < 0 ? 2 ** 52 - address[i] : address[i];
    rows.push(`1,0,${name},0x${pointer.toString(16)},${bytes[i]},0x${handle.toString(16)}\n`);
  }
  return new Blob([rows.join("")]);
}

async function run(
  { peer, program, env }: Contender,
  trace: string,
  log: Blob,
  mode: string,
): Promise<Result | undefined> {
  const args = [...OURS.includes(peer) ? ["run", "--allow-ffi", here("gpupool.ts")] : [], peer, trace, mode];
  try {
    const child = new Deno.Command(program, { args, env, stdin: "piped", stdout: "piped", stderr: "piped" }).spawn();
    const [{ success, stdout, stderr }] = await Promise.all([child.output(), log.stream().pipeTo(child.stdin)]);
    if (!success) throw new Error(new TextDecoder().decode(stderr).trim());
    return JSON.parse(new TextDecoder().decode(stdout));
  } catch (error) {
    console.error(`${NAMES[peer]} failed on ${trace}: ${(error as Error).message}`);
    Deno.exitCode = 1;
  }
}

function medianOf(runs: readonly Result[]): Result {
  const figures = Map.groupBy(runs.flatMap(Object.entries), ([name]) => name);
  return Object.fromEntries(
    [...figures].map(([name, all]) => [name, median(all.map(([, value]) => value))]),
  ) as unknown as Result;
}

const { values, positionals } = parseArgs({
  options: {
    help: { type: "boolean" },
    busy: { type: "boolean" },
    driver: { type: "boolean" },
    fit: { type: "boolean" },
    rounds: { type: "string" },
    chart: { type: "string" },
    json: { type: "string" },
    only: { type: "string" },
  },
  allowPositionals: true,
});
if (values.help) {
  console.log(USAGE);
  Deno.exit();
}
const rounds = checkInteger("--rounds", Number(values.rounds ?? 1), 1);
const chosen = chooseDevice();
const { simulated, name } = chosen.device;
const dir = Deno.makeTempDirSync();
const { peers, missing } = simulated
  ? { peers: [], missing: ["RMM, PyTorch and cudaMallocAsync are missing (they need a GPU)."] }
  : await nativePeers(dir);
const contenders = [...OURS.map((peer) => ({ peer, program: Deno.execPath() })), ...peers]
  .filter(({ peer }) => values.only?.split(",").includes(peer) ?? true);

const results: Result[] = [];
for (const path of positionals.length > 0 ? positionals : LONG_LOGS) {
  using progress = new Progress();
  const trace = logName(path);
  const log = plainLog(await openRecording(path));
  const runs: Result[] = [];
  for (let round = 0; round < rounds; round++) {
    for (const contender of contenders) {
      const { peer } = contender;
      const modes = [values.busy ? "busy" : "once"];
      if (round === 0 && values.driver && OURS.includes(peer)) modes.push("driver");
      if (round === 0 && values.fit && FITTED.includes(peer)) modes.push("fit");
      progress.show(`${trace}: ${NAMES[peer]}`);
      for (const mode of modes) {
        const result = await run(contender, trace, log, mode);
        if (result !== undefined) runs.push(result);
      }
    }
  }
  results.push(...Map.groupBy(runs, ({ peer }) => peer).values().map(medianOf));
  if (values.json !== undefined) Deno.writeTextFileSync(values.json, JSON.stringify(results));
}
Deno.removeSync(dir, { recursive: true });
console.log([describeDevice(chosen), ...missing, "", formatResults(results)].join("\n"));

// The README's chart comes only from a whole run on the standard logs.
const whole = missing.length === 0 && !values.busy && positionals.length === 0 && values.only === undefined &&
  Deno.exitCode === 0;
const chart = values.chart ?? (whole ? here("../../docs/peers.svg") : undefined);
if (chart !== undefined) {
  Deno.writeTextFileSync(chart, drawChart(results, name));
  console.log(`Wrote ${chart}`);
}
