import { basename, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { formatSize } from "../../util/size.ts";
import type { Analysis } from "../analysis/analysis.ts";
import { renderReport } from "../report/render.ts";
import { assess, replayCommand } from "../trace/fit.ts";
import { type Command, Failure, Flags, UsageError } from "./flags.ts";
import { FILE_HELP, openRecording, userPath } from "./open_recording.ts";
import { print } from "./output.ts";

const HELP = `Usage: report FILE [FLAGS]

Writes one self-contained HTML page that shows where the memory went. No GPU is needed.

${FILE_HELP}

  --out FILE   where to write the page (default: FILE's name with .html, in the current folder)
  --gpu N      which GPU of a snapshot or a trace that has several
  --json       print one JSON object`;

/** Whether two paths lead to one file, by any name or link. */
function sameFile(a: string, b: string): boolean {
  try {
    const first = Deno.statSync(a);
    const second = Deno.statSync(b);
    // Some file systems do not number their files.
    if (!first.ino) return Deno.realPathSync(a) === Deno.realPathSync(b);
    return first.dev === second.dev && first.ino === second.ino;
  } catch {
    return false;
  }
}

function thisProgram(): string {
  const { mainModule } = Deno;
  return mainModule.startsWith("file:") ? fileURLToPath(mainModule) : mainModule;
}

async function run(args: string[]): Promise<void> {
  const flags = new Flags(args, { values: ["out", "gpu"], switches: ["json"], positionals: ["FILE"] });
  const [file] = flags.positionals;
  const name = basename(file);
  const out = flags.get("out", (_, text) => text) ?? `${name.replace(/(\.[^.]+)?(\.gz)?$/, "")}.html`;
  const gpu = flags.integer("gpu", 0, 1023);
  const recording = await openRecording(file, gpu);
  if (sameFile(userPath(file), userPath(out))) {
    throw new UsageError(`The page would overwrite ${file}; give another --out`);
  }
  const { notes } = recording;
  // Both are named in full, so that the command runs from any folder.
  const { analysis, fit } = assess(recording, replayCommand(thisProgram(), resolve(userPath(file)), gpu));
  const html = renderReport(analysis, { title: name, notes, fit });
  await Deno.writeTextFile(userPath(out), html).catch((error: Error) => {
    throw new Failure(`Cannot write ${out}: ${error.message}`);
  });
  if (flags.on("json")) return print([toJson(analysis, notes, out)]);
  const command = fit?.command ? [`  ${fit.command}`] : [];
  print([...toLines(analysis, notes), ...fit ? [fit.text] : [], ...command, `Wrote ${out}`]);
}

function toLines({ table, peakLiveBytes, peakReservedBytes, failure }: Analysis, notes: readonly string[]): string[] {
  const reserved = table.reserve === "estimate" ? "" : ` Peak reserved: ${formatSize(peakReservedBytes)}.`;
  const verdict = failure === undefined ? [] : [failure.text, ...failure.advice.map((line) => `  - ${line}`)];
  return [`Peak live: ${formatSize(peakLiveBytes)}.${reserved}`, ...notes, ...verdict];
}

function toJson(analysis: Analysis, notes: readonly string[], out: string): string {
  const { table, peakLiveBytes, peakReservedBytes, failure } = analysis;
  return JSON.stringify({
    out,
    peakRequestedBytes: peakLiveBytes,
    peakReservedBytes: table.reserve === "estimate" ? undefined : peakReservedBytes,
    outOfMemory: failure && {
      reason: failure.reason,
      requestedBytes: failure.requestedBytes,
      message: failure.text,
      recovered: failure.recovered,
    },
    notes,
  });
}

export const report: Command = { summary: "show where a recording's memory went, as an HTML page", help: HELP, run };
