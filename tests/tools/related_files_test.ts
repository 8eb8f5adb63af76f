import assert from "node:assert/strict";
import { gzipSync } from "node:zlib";
import { RecordingError } from "../../src/tools/analysis/recording.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { createReport } from "../../src/tools/trace/report.ts";
import { sample } from "../support/recordings.ts";

async function assertNamed(text, message) {
  for (const bytes of [new TextEncoder().encode(text), gzipSync(text)]) {
    await assert.rejects(
      readRecording(bytes),
      (error) => error instanceof RecordingError && message.test(error.message),
    );
  }
}

Deno.test("RMM's debug log is named, with how to log allocations", async () => {
  for (
    const text of [
      "[ 31337][10:11:12:123456][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
      "[info][31337][10:11:12:123456] ----- RMM LOG BEGIN [PTDS ENABLED] -----\n",
      "[1031337][10:11:12:123456][error ] [A][Stream 0x1][Upstream 1024B][FAILURE maximum pool size exceeded]\n",
    ]
  ) await assertNamed(text, /RMM's debug log.*logging=True.*logging_resource_adaptor/);
});

Deno.test("A trace with no GPU memory events is named, with how to record them", async () => {
  const operator = { ph: "X", cat: "cpu_op", name: "aten::add", ts: 1, dur: 1 };
  const on = (type) => ({ ph: "i", name: "[memory]", ts: 1, args: { "Device Type": type, "Device Id": -1, Bytes: 8 } });
  for (const trace of [{ traceEvents: [operator] }, { traceEvents: [] }, [operator]]) {
    await assertNamed(JSON.stringify(trace), /profiler trace with no memory events.*profile_memory=True/);
  }
  await assertNamed(JSON.stringify([operator, on(0)]), /memory events are all the CPU's.*allocates on a GPU/);
  await assertNamed(JSON.stringify([on(0), on(12)]), /none of them a CUDA device's/);
});

Deno.test("Each form of export_memory_timeline() is named, with how to record a trace", async () => {
  for (
    const text of [
      "[[1700000000000000, 1700000000000012], [[0, 512, 0, 0, 0, 0, 0, 0, 0], [0, 512, 0, 0, 1024, 0, 0, 0, 0]]]",
      "[[], []]",
      `[${Array(100_000).fill("[-1, 1, 512, 0], [1700000000000012000, 4, -512, 7]").join(", ")}]`,
      '<html>\n<head><meta charset="utf-8" /><title>GPU Memory Timeline HTML</title></head>\n' +
      `<body>\n<img src='data:image/png;base64,${"A".repeat(3e6)}'>\n</body>\n</html>`,
    ]
  ) await assertNamed(text, /export_memory_timeline\(\).*profile_memory=True.*export_chrome_trace/);
});

Deno.test("A page is named, gpupool's own among them", async () => {
  const report = await createReport(sample("mlp.csv"), { title: "My run" });
  await assertNamed(report, /report that gpupool wrote.*browser.*recording that it was made from/);
  await assertNamed('<!DOCTYPE html>\n<script type="module">import "./MemoryViz.js"</script>', /memory viewer/);
  await assertNamed("<!DOCTYPE html>\n<title>Sign in</title>", /It is a web page/);
});
