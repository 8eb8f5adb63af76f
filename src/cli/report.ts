import { basename } from "node:path";
import { analyze } from "../insight/analysis.ts";
import { renderReport } from "../insight/report/render.ts";
import { formatSize } from "../size.ts";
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
  const analysis = analyze(recording);
  await Deno.writeTextFile(userPath(out), renderReport(recording, name, analysis)).catch((error: Error) => {
    throw new Failure(`Cannot write ${out}: ${error.message}`);
  });
  const { peakLiveBytes, peakReservedBytes, reserveEstimated, failure } = analysis, { notes } = recording;
  const reserved = reserveEstimated ? undefined : peakReservedBytes;
  if (flags.on("json")) {
    const result = {
      out,
      peakRequestedBytes: peakLiveBytes,
      peakReservedBytes: reserved,
      outOfMemory: failure && { reason: failure.reason, requestedBytes: failure.requestedBytes, message: failure.text },
      notes,
    };
    return console.log(JSON.stringify(result));
  }
  const peaks = `Peak live: ${formatSize(peakLiveBytes)}.${reserved ? ` Peak reserved: ${formatSize(reserved)}.` : ""}`;
  console.log([peaks, ...notes, ...failure ? [failure.text] : [], `Wrote ${out}`].join("\n"));
}

export const report: Command = { summary: "show where a recording's memory went, as an HTML page", help: HELP, run };
