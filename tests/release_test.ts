// data/0.1.0 has the programs of that release's manual, and files that it saved. None of them is ever changed.
import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { analyze } from "../src/insight/analysis.ts";
import { readRecording } from "../src/trace/read.ts";
import { deno, MiB, NO_GPU, ROOT, tempDir } from "./support/contract.ts";
import { onSimulatedDevice } from "./support/docs.ts";
import { sample } from "./support/recordings.ts";

const FOLDER = new URL("data/0.1.0/", import.meta.url);

Deno.test("A snapshot and a log that 0.1.0 saved open whole", async () => {
  for (const name of ["snapshot.json", "log.csv"]) {
    const recording = await readRecording(sample(`0.1.0/${name}`)),
      { peakLiveBytes, failure, ledger } = analyze(recording);
    assert.deepEqual(
      [peakLiveBytes, ledger.levels.live.at(-1), failure.requestedBytes, recording.streams.length],
      [44 * MiB + 1, 36 * MiB + 1, 40 * MiB, 2],
    );
    if (name === "log.csv") continue;
    assert.equal(failure.reason, "limit");
    assert.ok(recording.sites.some(({ label, frames }) => label === "weights" && frames[0].name === "load"));
  }
});

Deno.test(`Programs written against 0.1.0 type-check and run [${NO_GPU ? "simulated" : "cuda"}]`, async () => {
  using dir = tempDir();
  const names = [...Deno.readDirSync(FOLDER)].map(({ name }) => name).filter((name) => name.endsWith(".ts")).sort();
  for (const name of names) {
    const code = Deno.readTextFileSync(new URL(name, FOLDER));
    Deno.writeTextFileSync(`${dir.path}/${name}`, NO_GPU && name !== "typed_calls.ts" ? onSimulatedDevice(code) : code);
  }
  Deno.writeTextFileSync(`${dir.path}/all.ts`, names.map((name) => `await import("./${name}");`).join("\n"));
  const args = ["run", "--check", "-A", "--config", fileURLToPath(new URL("deno.json", ROOT)), "all.ts"];
  const { code, stdout, stderr } = await deno(args, { cwd: dir.path });
  assert.equal(code, 0, stderr);
  assert.match(stdout, /^1\n2\n3\n[^]*\[ 7, 7, 7, 7 \] 1[^]*Reserved[^]*\[ 1, 2, 3, 4 \]/);
});
