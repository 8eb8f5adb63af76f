import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { gunzipSync, gzipSync } from "node:zlib";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { RecordingError } from "../../src/tools/analysis/recording.ts";
import { renderReport } from "../../src/tools/report/render.ts";
import { seededRandom } from "../../src/util/random.ts";
import { loadSplitters, wholeNumberColumn } from "../../src/tools/trace/csv.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { sample } from "../support/recordings.ts";

const LOG = new TextDecoder().decode(sample("mlp.csv"));
const HEADER = "Thread,Time,Action,Pointer,Size,Stream\n";
const read = (text) => readRecording(typeof text === "string" ? new TextEncoder().encode(text) : text);
const essence = ({ action, address, bytes, stream, slot, notes }) => ({ action, address, bytes, stream, slot, notes });
const rows = (change) => LOG.trim().split("\n").map((line) => change(line.split(","))).join("\n");

Deno.test("A log and a pickle of one run give its known peak", async () => {
  for (const name of ["mlp.csv", "mlp.pickle"]) {
    assert.equal(analyze(await read(sample(name))).peakLiveBytes, 234_065_444);
  }
});

Deno.test("A log reads the same however it was saved", async () => {
  const clean = essence(await read(LOG));
  const variants = {
    "gzip": gzipSync(LOG),
    "byte-order mark and CRLF": `\ufeff${LOG.replaceAll("\n", "\r\n")}`,
    "CR": LOG.replaceAll("\n", "\r"),
    "tabs": LOG.replaceAll(",", "\t"),
    "bars": LOG.replaceAll(",", " | "),
    "lined up with spaces": rows((fields) => fields.map((field) => field.padStart(20)).join("")),
    "a byte-order mark before a quote": `\ufeff${rows((fields) => fields.reverse().map((field) => `"${field}"`))}`,
    "a thread with an exponent": LOG.replace(/^1,/gm, "1E+00,"),
    "a thread with grouped digits": LOG.replace(/^1,/gm, '"2,768",'),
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

Deno.test("Quoted fields keep their delimiters and their doubled quotes", async () => {
  const [split] = await loadSplitters();
  assert.deepEqual(split('"say ""a, b"" ""c""",1,  "2,048" ,""'), ['say "a, b" "c"', "1", "2,048", ""]);
  await assert.rejects(read(`${HEADER}1,0,allocate,0x10,"1""6",0\n`), /Line 2: the size "1\\"6"/);
});

const ROWS = LOG.trim().split("\n").slice(1);
const lines = (...all) => `${all.flat().join("\n")}\n`;
const OTHER_OUTPUT = [
  '{"step": 1, "loss": 0.5}',
  'WARN a stray " quote, and, some, commas',
  '"an open quote',
  "memory,used,free,12,34,56",
  "the action failed because the pointer has a size of 4",
  "[ 4242][12:00:00:000001][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----",
  "# 1,00:00:00.000000,allocate,0x10,999999999,0x0",
  "    at Main.run(Main.java:12)",
];

Deno.test("A log needs no header", async () => {
  const clean = essence(await read(LOG));
  const threadless = ROWS.map((row) => row.replace(/^\d+,/, ""));
  for (const text of [lines(ROWS), lines(threadless)]) {
    for (const saved of [text, text.replaceAll(",", ";"), text.replace(/[^,\n]+/g, '"$&"'), text.toUpperCase()]) {
      assert.deepEqual(essence(await read(saved)), clean, saved.slice(0, 60));
    }
  }
});

Deno.test("Other output before and between a log's rows is left out, and counted", async () => {
  const clean = essence(await read(LOG));
  const before = Array(50).fill(OTHER_OUTPUT).flat();
  const mixed = ROWS.flatMap((row, i) => [row, OTHER_OUTPUT[i % OTHER_OUTPUT.length]]);
  const notes = [`Lines that are not part of the log, left out: ${before.length + ROWS.length}.`];
  for (const header of [[], HEADER.trim()]) {
    const recording = await read(lines(before, header, mixed));
    assert.deepEqual(essence(recording), { ...clean, notes });
    assert.equal(recording.position[0], before.length + [header].flat().length + 1);
  }
});

Deno.test("A logger's prefix is passed over, unless it shows that two processes wrote the rows", async () => {
  const clean = essence(await read(LOG));
  const notes = [`Rows with other text before them, read without it: ${ROWS.length}.`];
  for (
    const prefix of ["2026-01-02 03:04:05,678 INFO [stdout] ", "[1,0]<stdout>:", '"app" | ', " 50%|##  | 5/10 [1s]"]
  ) {
    for (const all of [ROWS, [HEADER.trim(), ...ROWS], ROWS.map((row) => row.replace(/^\d+,/, ""))]) {
      assert.deepEqual(essence(await read(lines(all.map((line) => prefix + line)))), { ...clean, notes }, prefix);
    }
  }
  const perThread = [1, 2, 3].map((i) => `at ${i} s: ${i < 3 ? 77 : 78},00:00:0${i}.000000,allocate,0x${i}00,8,0x2`);
  assert.deepEqual((await read(lines(perThread))).streams, ["0x2 of thread 77", "0x2 of thread 78"]);
  const floats = await read(lines(HEADER.trim(), [7, 8].map((i) => `${i}.0,00:00:01.000000,allocate,0x${i}00,8,0x2`)));
  assert.deepEqual([floats.streams, floats.notes], [["0x2 of thread 7.0", "0x2 of thread 8.0"], []]);
  await assert.rejects(
    read(lines(`[rank0]:${ROWS[0]}`, `[rank1]:${ROWS[1]}`)),
    /Line 2: .*"\[rank0\]" and "\[rank1\]"/,
  );
  // A spreadsheet's index is a column, and no prefix.
  assert.deepEqual(essence(await read(lines(`,${HEADER.trim()}`, ROWS.map((row, i) => `${i},${row}`)))), clean);
});

Deno.test("Among other output, a damaged row is still an error that names its line", async () => {
  for (
    const [row, message] of [
      ["1,00:00:00.000001,allocate,0x10,lots,0x0", /^Line 3: the size "lots"/],
      ["INFO, 1,00:00:00.000001,free,here,8,0x0", /^Line 3: the pointer "here"/],
      ["1,noon,allocate,0x10,-8,0x0", /^Line 3: the size "-8"/],
      ["1,00:00:00.000001,allocate,0x10,8,0x0Epoch 2", /^Line 3: the stream "0x0Epoch 2"/],
      ["1,00:00:00.000001,,0x10,8,0x0", /^Line 3: it is only part of a row/],
      ["1,00:00:00.000001", /^Line 3: it is only part of a row/],
      ["01,allocate,0x10,8,0x0", /^Line 3: it is only part of a row/],
    ]
  ) await assert.rejects(read(lines("Starting", ROWS[0], row, ROWS[1])), { message });
  await assert.rejects(read(lines("Starting", "1,00:00:00.000001,allocate,0x10,lots,0x0")), /Line 2: the size "lots"/);
});

Deno.test("The search for a first row gives up", async () => {
  await assert.rejects(read(lines(OTHER_OUTPUT.slice(1, 5))), /not an RMM log.*no row in RMM's format$/);
  await assert.rejects(read("x\n".repeat(1_000_001) + LOG), /not an RMM log.* in its first 1,000,000 lines$/);
  await assert.rejects(
    read(`${"x".repeat(2 ** 15)}\n`.repeat(2049) + LOG),
    /not an RMM log.* in its first 2,048 lines$/,
  );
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
      [`${HEADER}1,0,allocate,0x10\n1,0,free,0x10,8,0\n`, /^Line 2: it has 4 fields, but the log has 6 columns/],
      [`${HEADER}1,0,allocate,0x10,512.000,0\n1,0,allocate,0x20,4096.000,0\n`, /"512.000" is ambiguous/],
      [`${HEADER}1,0,allocate,0x10,512.000,0\n1,0,allocate,0x20,4096.000,0`, /"512.000" is ambiguous/],
      [`${HEADER}1,0,allocate,1.4E+14,8,0`, /^Line 2: the pointer "1.4E\+14" was rounded/],
      ["a,b\n1,2\n", /not an RMM log/],
      ["Event Type,Device ID,Address\n", /dropped in 2020/],
      ["", /empty/],
      ["PK\x03\x04", /zip archive/],
      ["x".repeat(3e6), /Line 1 is longer/],
      [gzipSync(LOG).subarray(0, 500), /gzip data is damaged or cut off/],
      [gzipSync(`${"x".repeat(2 ** 16)}\n`.repeat(2 ** 12)), /unpacks to more than/],
      [new Uint8Array(2 ** 22), /not UTF-8 text.*binary/],
      [`${HEADER}${"\n".repeat(20_000_000)}`, /more than 20,000,000 lines/],
    ]
  ) await assert.rejects(read(text), (error) => error instanceof RecordingError && message.test(error.message));
});

Deno.test("A header that lacks a column is blamed, and not a value", async () => {
  for (const [column, name] of [[2, "Action"], [3, "Pointer"], [4, "Size"]]) {
    const message = new RegExp(`^Line 2: the header above this row has no ${name} column`);
    const without = rows((fields) => fields.toSpliced(column, 1));
    const oneRow = without.split("\n", 2).join("\n");
    for (const text of [without, oneRow, without.replaceAll(",", ";").toUpperCase(), LOG.replace(name, "Other")]) {
      await assert.rejects(read(text), { message });
    }
  }
  await assert.rejects(read("Time,Action\n0,free\n"), /has no Pointer or Size column/);
  const headerless = ROWS.map((row) => row.replace(/,0x\w+/, ""));
  await assert.rejects(read(lines(headerless)), { message: /^Line 1: it has 5 fields, but the log has 6 columns/ });
});

Deno.test("Another table's header among a log's other output is left out", async () => {
  const notes = ["Lines that are not part of the log, left out: 5."];
  const other = ["step,action,size", "1,left,3", "batch size time", "free memory: 12", "time,size"];
  assert.deepEqual(essence(await read(lines(other, ROWS))), { ...essence(await read(LOG)), notes });
});

Deno.test("UTF-16 is refused, with how to save the file", async () => {
  for (const text of [LOG, `\ufeff${LOG}`, '\ufeff{"segments": []}', `{"a": "${"x".repeat(2 ** 20)}"}`]) {
    const bytes = Buffer.from(text, "utf16le");
    await assert.rejects(read(bytes), /not UTF-8 text.*UTF-16.*save it as UTF-8/);
    await assert.rejects(read(bytes.swap16()), /not UTF-8 text.*UTF-16.*save it as UTF-8/);
  }
});

Deno.test("A line end may fall between two chunks of a file", async () => {
  const text = `${"x".repeat(2 ** 16 - 1)}\r\n${ROWS[0]}\r\n`;
  assert.deepEqual([...(await read(text)).position], [2]);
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
    /line \(9\) is cut off.*"prefetch".*mid-run.*1 buffer \(100 B\).*still live.*already free/,
  );
  assert.match(analyze(recording).failure.text, /asking for 999 B.*cause is unknown/);
});

Deno.test("A buffer from before the log began shares no slot with one that came and went meanwhile", async () => {
  const { slot, slots } = await read(
    "Action,Pointer,Size\nallocate,0x10,1\nfree,0x10,1\nfree,0x20,2\nallocate,0x30,3\n",
  );
  assert.deepEqual([[...slot], slots], [[1, 0, 0, 1, 1], 2]);
});

Deno.test("Mutated files end in a result or a clear error", async () => {
  const random = seededRandom(9);
  const outcomes = new Set();
  for (const name of ["mlp.csv", "mlp.pickle", "snapshot-v1.json", "mlp.pt.trace.json.gz"]) {
    for (let round = 0; round < Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 200); round++) {
      let bytes = name.endsWith(".gz") ? gunzipSync(sample(name)) : sample(name);
      for (let edits = 1 + random(3); edits > 0; edits--) {
        const at = random(bytes.length);
        const other = random(bytes.length);
        const kind = random(8);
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
  assert.equal(outcomes.size, 8);
});
