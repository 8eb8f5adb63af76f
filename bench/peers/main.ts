// deno task bench:peers [LOG...] [--fit] [--chart FILE] [--only PEER,PEER]
// --fit also finds the least memory that the two expandable allocators need, by filling the GPU.
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { chooseDevice, describeDevice } from "../../src/cli/choose_device.ts";
import { openRecording } from "../../src/cli/open_recording.ts";
import { Progress } from "../../src/cli/progress.ts";
import { Action, type Recording } from "../../src/insight/recording.ts";
import { logName, LOGS } from "../logs.ts";
import { drawChart } from "./chart.ts";
import { type Contender, nativePeers } from "./native.ts";
import { NAMES, type Result } from "./result.ts";
import { formatResults } from "./table.ts";

const OURS = ["mempool", "expandable"];
const here = (path: string) => fileURLToPath(new URL(path, import.meta.url));

/** The one spelling that the C++ harness reads, so that every contender gets the same operations from any file. */
function plainLog({ action, address, bytes, stream, length }: Recording): Blob {
  const rows = ["Thread,Time,Action,Pointer,Size,Stream\n"], streamAt = new Map<number, number>();
  for (let i = 0; i < length; i++) {
    if (action[i] === Action.allocate) streamAt.set(address[i], stream[i]);
    else if (action[i] !== Action.free) continue;
    const name = action[i] === Action.free ? "free" : "allocate", handle = 0x100 + streamAt.get(address[i])!;
    rows.push(`1,0,${name},0x${address[i].toString(16)},${bytes[i]},0x${handle.toString(16)}\n`);
  }
  return new Blob([rows.join("")]);
}

async function run(
  { peer, program, env }: Contender,
  trace: string,
  log: Blob,
  ...mode: string[]
): Promise<Result | undefined> {
  const args = [...OURS.includes(peer) ? ["run", "--allow-ffi", here("gpupool.ts")] : [], peer, trace, ...mode];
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

const { values, positionals } = parseArgs({
  options: { fit: { type: "boolean" }, chart: { type: "string" }, only: { type: "string" } },
  allowPositionals: true,
});
const chosen = chooseDevice(), { simulated, name } = chosen.device, dir = Deno.makeTempDirSync();
const { peers, missing } = simulated
  ? { peers: [], missing: ["RMM, PyTorch and cudaMallocAsync are missing (they need a GPU)."] }
  : await nativePeers(dir);
const contenders = [...OURS.map((peer) => ({ peer, program: Deno.execPath() })), ...peers]
  .filter(({ peer }) => values.only?.split(",").includes(peer) ?? true);

const results: Result[] = [];
for (const path of positionals.length > 0 ? positionals : LOGS) {
  using progress = new Progress();
  const trace = logName(path), log = plainLog(await openRecording(path));
  for (const contender of contenders) {
    progress.show(`${trace}: ${NAMES[contender.peer]}`);
    const result = await run(contender, trace, log);
    const fit = values.fit && contender.peer.endsWith("expandable")
      ? await run(contender, trace, log, "fit")
      : undefined;
    if (result !== undefined) results.push({ ...result, ...fit });
  }
}
Deno.removeSync(dir, { recursive: true });
console.log([describeDevice(chosen), ...missing, "", formatResults(results)].join("\n"));

// The README's chart comes only from a whole run on the standard logs.
const whole = missing.length === 0 && positionals.length === 0 && values.only === undefined && Deno.exitCode === 0;
const chart = values.chart ?? (whole ? here("../../docs/peers.svg") : undefined);
if (chart !== undefined) {
  Deno.writeTextFileSync(chart, drawChart(results, name));
  console.log(`Wrote ${chart}`);
}
