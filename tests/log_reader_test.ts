import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { gzipSync } from "node:zlib";
import { analyze } from "../src/insight/analysis.ts";
import { RecordingError } from "../src/insight/recording.ts";
import { renderReport } from "../src/report/render.ts";
import { seededRandom } from "../src/random.ts";
import { wholeNumberColumn } from "../src/trace/csv.ts";
import { readRecording } from "../src/trace/read.ts";

const data = (name) => Deno.readFileSync(new URL(`data/${name}`, import.meta.url));
const LOG = new TextDecoder().decode(data("mlp.csv")), HEADER = "Thread,Time,Action,Pointer,Size,Stream\n";
const read = (text) => readRecording(typeof text === "string" ? new TextEncoder().encode(text) : text);
const essence = ({ action, address, bytes, stream, slot, notes }) => ({ action, address, bytes, stream, slot, notes });
const rows = (change) => LOG.trim().split("\n").map((line) => change(line.split(","))).join("\n");

Deno.test("A log and a pickle of one run give its known peak", async () => {
  for (const name of ["mlp.csv", "mlp.pickle"]) {
    assert.equal(analyze(await read(data(name))).peakLiveBytes, 234_065_444);
  }
});

Deno.test("A log reads the same however it was saved", async () => {
  const clean = essence(await read(LOG));
  const variants = {
    "gzip": gzipSync(LOG),
    "byte-order mark and CRLF": `\ufeff${LOG.replaceAll("\n", "\r\n")}`,
    "CR": LOG.replaceAll("\n", "\r"),
    "UTF-16 with tabs": Buffer.from(`\ufeff${LOG.replaceAll(",", "\t")}`, "utf16le"),
    "semicolons": `sep=;\n${LOG.replaceAll(",", ";")}`,
    "quotes and spaces": rows((fields) => fields.map((field) => ` "${field}"`).join(",")),
    "upper case": LOG.toUpperCase(),
    "other column order": rows((fields) => fields.reverse().join(",")),
    "no thread column": rows((fields) => fields.slice(1).join(",")),
    "blank rows and a title": `My run,,,\n\n${LOG.replaceAll("\n", "\n,,,,,\n\n")}`,
    "grouped digits": rows((f) => f.with(4, `"${f[4].replace(/\B(?=(\d{3})+$)/g, ",")}"`).join(",")),
    "a mangled time": LOG.replace(/\d\d:(\d\d:\d\d\.\d)\d+/g, "$1"),
  };
  for (const [name, variant] of Object.entries(variants)) assert.deepEqual(essence(await read(variant)), clean, name);
});

Deno.test("Numbers are read exactly or not at all", () => {
  for (const text of ["1234567", "1,234,567", "1.234.567", "1 234 567", "1234567.00", "1,234,567.00", "1.234567E+06"]) {
    assert.equal(wholeNumberColumn("size")(text), 1234567, text);
  }
  for (const text of ["1.2E+09", "1,2E+09", "12.5", "-1", "", "12,34", "4KiB", "9007199254740993"]) {
    assert.throws(() => wholeNumberColumn("size")(text), RecordingError, text);
  }
});

Deno.test("What cannot be read is refused with its line and cause", async () => {
  for (
    const [text, message] of [
      [`${HEADER}1,0,allocate,0x10,8,0\n1,0,allocate,0x20,1.2E+09,0`, /^Line 3: the size "1.2E\+09" was rounded/],
      [`${HEADER}1,0,allocate,1.4E+14,8,0\n`, /^Line 2: the pointer "1.4E\+14" was rounded/],
      [`${HEADER}1,0,allocate,0x10,1,024,0\n`, /^Line 2: it has 7 fields/],
      [`${HEADER}1,0,allocate,0x10\n1,0,free,0x10,8,0\n`, /^Line 2: the size ""/],
      [`${HEADER}1,0,allocate,0x10,512.000,0\n1,0,allocate,0x20,4096.000,0\n`, /"512.000" is ambiguous/],
      [`${HEADER}1,0,allocate,0x10,512.000,0\n1,0,allocate,0x20,4096.000,0`, /"512.000" is ambiguous/],
      [`${HEADER}1,0,allocate,1.4E+14,8,0`, /^Line 2: the pointer "1.4E\+14" was rounded/],
      ["a,b\n1,2\n", /not an RMM log/],
      ["Event Type,Device ID,Address\n", /dropped in 2020/],
      ["", /empty/],
      ["PK\x03\x04", /zip archive/],
      ["x".repeat(3e6), /Line 1 is longer/],
      [gzipSync(LOG).subarray(0, 500), /gzip data is damaged or cut off/],
      [gzipSync(new Uint8Array(2 ** 28)), /unpacks to more than/],
    ]
  ) await assert.rejects(read(text), (error) => error instanceof RecordingError && message.test(error.message));
});

Deno.test("A log may start mid-run, fail, repeat itself and be cut off", async () => {
  const recording = await read(`${HEADER}1,23:59:59.5,allocate,0x100,10,0x0
1,00:00:00:500000,free,0x200,100,0x1
1,0,free,0x200,100,0
1,0,allocate failure,(nil),999,0
1,0,prefetch,0x100,1,0
1,0,allocate,0x100,20,0x2
2,0,allocate,0x300,5,0x2
1,0,allocate,0x4`);
  assert.deepEqual([analyze(recording).peakLiveBytes, recording.streams.length], [110, 3]);
  assert.equal(recording.time[2] - recording.time[1], 1);
  assert.match(
    recording.notes.join(),
    /line \(9\) is cut off.*"prefetch".*mid-run.*1 \(100 B\).*still live.*already free/,
  );
  assert.match(analyze(recording).failure.text, /asking for 999 B.*cause is unknown/);
});

Deno.test("Mutated files end in a result or a clear error", async () => {
  const random = seededRandom(9), outcomes = new Set();
  for (const name of ["mlp.csv", "mlp.pickle", "snapshot-v1.json"]) {
    for (let round = 0; round < Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 200); round++) {
      let bytes = data(name);
      for (let edits = 1 + random(3); edits > 0; edits--) {
        const at = random(bytes.length), other = random(bytes.length), kind = random(8);
        if (kind === 0) bytes = bytes.subarray(0, at);
        else if (kind === 1) bytes = Buffer.concat([bytes.subarray(0, at), bytes.subarray(other)]);
        else bytes[at] = kind < 5 ? random(256) : bytes[other];
      }
      const outcome = await read(bytes).then(
        (recording) => renderReport(analyze(recording), { title: name, notes: [] }) && "read",
        (error) => {
          assert.ok(error instanceof RecordingError, error.stack);
          return "refused";
        },
      );
      outcomes.add(`${name} ${outcome}`);
    }
  }
  assert.equal(outcomes.size, 6);
});
