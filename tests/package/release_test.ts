// data/0.1.0 has files that that release saved. None of them is ever changed.
import assert from "node:assert/strict";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { MiB } from "../support/contract.ts";
import { sample } from "../support/recordings.ts";

Deno.test("A snapshot and a log that 0.1.0 saved open whole", async () => {
  for (const name of ["snapshot.json", "log.csv"]) {
    const recording = await readRecording(sample(`0.1.0/${name}`));
    const { peakLiveBytes, failure, table } = analyze(recording);
    assert.deepEqual(
      [peakLiveBytes, table.levels.live.at(-1), failure.requestedBytes, recording.streams.length],
      [44 * MiB + 1, 36 * MiB + 1, 40 * MiB, 2],
    );
    if (name === "log.csv") continue;
    assert.equal(failure.reason, "limit");
    assert.ok(recording.sites.some(({ label, frames }) => label === "weights" && frames[0].name === "load"));
  }
});
