import { basename } from "node:path";
import { type Analysis, analyze } from "../insight/analysis.ts";
import type { PageData } from "../report/data.ts";
import { renderReport } from "../report/render.ts";
import { formatSize } from "../size.ts";
import { fitOnExpandable } from "../trace/fit.ts";
import { type Command, Failure, Flags, UsageError } from "./flags.ts";
import { openRecording, userPath } from "./open_recording.ts";

const HELP = `Usage: report FILE [FLAGS]

Writes one self-contained HTML page that shows where the memory went. FILE is a gpupool snapshot, a PyTorch .pickle
snapshot or an RMM-format CSV log, plain or gzipped. No GPU is needed.

  --out FILE   where to write the page (default: FILE's name with .html, in the current folder)
  --gpu N      which GPU of a snapshot that has several
  --json       print one JSON object`;

function sameFile(a: string, b: string): boolean {
  try {
    return Deno.realPathSync(a) === Deno.realPathSync(b);
  } catch {
    return false;
  }
}

async function run(args: string[]): Promise<void> {
  const flags = new Flags(args, { values: ["out", "gpu"], switches: ["json"], positionals: ["FILE"] });
  const [file] = flags.positionals, name = basename(file);
  const out = flags.get("out", (_, text) => text) ?? `${name.replace(/(\.[^.]+)?(\.gz)?$/, "")}.html`;
  const recording = await openRecording(file, flags.integer("gpu", 0, 1023));
  if (sameFile(userPath(file), userPath(out))) {
    throw new UsageError(`The page would overwrite ${file}; give another --out`);
  }
  const analysis = analyze(recording), { notes } = recording, fit = fitOnExpandable(recording, analysis);
  await Deno.writeTextFile(userPath(out), renderReport(analysis, { title: name, notes, fit })).catch((error: Error) => {
    throw new Failure(`Cannot write ${out}: ${error.message}`);
  });
  const result = { ...analysis, out, notes, fit };
  console.log(flags.on("json") ? toJson(result) : toText(result));
}

interface Result extends Analysis, Pick<PageData, "notes" | "fit"> {
  readonly out: string;
}

function toText({ ledger, peakLiveBytes, peakReservedBytes, failure, out, notes, fit }: Result): string {
  const reserved = ledger.reserve === "estimate" ? "" : ` Peak reserved: ${formatSize(peakReservedBytes)}.`;
  const verdict = failure === undefined ? [] : [failure.text, ...failure.advice.map((line) => `  - ${line}`)];
  const lines = [
    `Peak live: ${formatSize(peakLiveBytes)}.${reserved}`,
    ...notes,
    ...verdict,
    fit?.text,
    `Wrote ${out}`,
  ];
  return lines.filter(Boolean).join("\n");
}

function toJson({ ledger, peakLiveBytes, peakReservedBytes, failure, out, notes }: Result): string {
  return JSON.stringify({
    out,
    peakRequestedBytes: peakLiveBytes,
    peakReservedBytes: ledger.reserve === "estimate" ? undefined : peakReservedBytes,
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
