import assert from "node:assert/strict";
import { gunzipSync } from "node:zlib";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { callSite, formatFrame } from "../../src/tools/analysis/call_site.ts";
import { Action } from "../../src/tools/analysis/recording.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { sample } from "../support/recordings.ts";

const SAMPLE = sample("mlp.pt.trace.json.gz");
const read = (trace, options) => readRecording(new TextEncoder().encode(JSON.stringify(trace)), options);
const memory = (ts, Bytes, args, more) => ({
  ph: "i",
  name: "[memory]",
  pid: 1,
  tid: 1,
  ts,
  args: { "Device Type": 1, "Device Id": 0, Bytes, ...args },
  ...more,
});
const at = (Addr, allocated, reserved = 4096) => ({ Addr, "Total Allocated": allocated, "Total Reserved": reserved });
const call = (cat, name, ts, dur, tid = 1) => ({ ph: "X", cat, name, pid: 1, tid, ts, dur });
const levels = (recording, name) => [...analyze(recording).table.levels[name]];
const stacks = ({ action, site, sites }) =>
  [...site].filter((_, i) => action[i] === Action.allocate).map((id) => sites[id].frames.map(formatFrame));

Deno.test("A real trace gives PyTorch's own totals after each of its events", async () => {
  const { traceEvents } = JSON.parse(new TextDecoder().decode(gunzipSync(SAMPLE)));
  const events = traceEvents.filter(({ name }) => name === "[memory]").sort((a, b) => a.ts - b.ts);
  for (const recording of [await readRecording(SAMPLE), await read(traceEvents)]) {
    const { peakLiveBytes, peakReservedBytes, table } = analyze(recording);
    assert.deepEqual([peakLiveBytes, peakReservedBytes, table.lastMoment], [197_100_544, 213_909_504, 95]);
    assert.deepEqual(levels(recording, "live"), [33_574_912, ...events.map(({ args }) => args["Total Allocated"])]);
    assert.deepEqual(levels(recording, "reserved").slice(1), events.map(({ args }) => args["Total Reserved"]));
    assert.deepEqual(recording.notes, ["It starts mid-run. Counted as live from the start: 32.02 MiB."]);

    const enclosing = ({ ts, tid }) =>
      traceEvents.filter((op) => op.cat === "cpu_op" && op.tid === tid && op.ts <= ts && ts <= op.ts + op.dur)
        .sort((a, b) => a.dur - b.dur).map(({ name }) => name);
    assert.deepEqual(stacks(recording), [[], ...events.filter(({ args }) => args.Bytes > 0).map(enclosing)]);
  }
});

Deno.test("What was live before a trace is counted once, freed or not", async () => {
  const recording = await read([
    memory(1, -300, at(0x1000, 700)),
    memory(2, 50, at(0x1000, 750)),
    memory(3, -200, at(0x2000, 550)),
    memory(4, -50, at(0x1000, 500)),
  ]);
  assert.deepEqual(levels(recording, "live"), [1000, 700, 750, 550, 500]);
  assert.deepEqual([recording.address[0], recording.bytes[0]], [-1, 500]);
});

Deno.test("Events are put in order of time, and those of one instant keep the file's", async () => {
  const recording = await read([
    memory(9, 10, { Addr: 512 }),
    memory(9, -10, { Addr: 512 }),
    memory(9, 20, { Addr: 512 }),
    memory(1, 5, { Addr: 1024 }, { tid: 2 }),
  ]);
  assert.deepEqual([levels(recording, "live"), [...recording.position]], [[0, 5, 15, 5, 25], [4, 1, 2, 3]]);
  assert.deepEqual(recording.notes, []);
});

Deno.test("A trace with no addresses has its frees matched by size", async () => {
  const sizes = [100, 100, 30, -100, -7, -100, -100];
  const events = sizes.map((bytes, i) => memory(i, bytes));
  const recording = await read({ traceEvents: [call("Operator", "aten::empty", 0, 0.5), ...events] });
  assert.deepEqual(levels(recording, "live"), [107, 207, 307, 337, 237, 230, 130, 30]);
  assert.ok(recording.address.every((address) => address < 0));
  assert.deepEqual(stacks(recording)[2], ["aten::empty"]);
  assert.match(recording.notes[0], /matched with allocations by size/);
});

Deno.test("A stack is what encloses an event on its own thread, innermost first", async () => {
  const recording = await read([
    call("cpu_op", "aten::empty", 20, 5),
    call("cpu_op", "aten::linear", 20, 10),
    call("cpu_op", "aten::relu", 30, 5),
    call("python_function", "<built-in method relu of type object at 0x7f00>", 30, 6),
    call("python_function", "my (old) code/train.py(12): step", 15, 50),
    call("python_function", "torch/autograd/profiler.py(700): __enter__", 5, 6),
    call("user_annotation", "ProfilerStep#3", 10, 90),
    call("cpu_op", "elsewhere", 0, 200, 2),
    call("cuda_runtime", "cudaMalloc", 21, 3),
    ...[22, 30, 70, 101].map((ts) => memory(ts, 8, { Addr: 512 * ts })),
  ]);
  const step = "step (my (old) code/train.py:12)";
  assert.deepEqual(stacks(recording), [
    ["aten::empty", "aten::linear", step, "ProfilerStep"],
    ["aten::relu", "<built-in method relu of type object>", step, "ProfilerStep"],
    ["ProfilerStep"],
    [],
  ]);
  assert.equal(formatFrame(callSite(recording.sites[1].frames)), step);
});

Deno.test("Of a trace's GPUs the one that ran out of memory is chosen, and the CPU is left out", async () => {
  const trace = [
    ...[1, 2, 3].map((i) => memory(i, 10, at(512 * i, 10 * i))),
    memory(4, 9999, { ...at(8192, 9999), "Device Type": 0, "Device Id": -1 }),
    call("cpu_op", "aten::cat", 5, 1),
    memory(5, 5000, { "Device Id": 1, "Total Allocated": 600, "Total Reserved": 1000 }, { name: "[OutOfMemory]" }),
    memory(7, -100, { "Device Id": 1, ...at(512, 500, 800) }),
  ];
  const recording = await read(trace);
  const { failure, table } = analyze(recording);
  assert.match(failure.text, /ran out of memory asking for 4.88 KiB, with 600 B live and 1000 B reserved/);
  assert.deepEqual(table.sites[table.failures[0].site].frames.map(formatFrame), ["aten::cat"]);
  assert.deepEqual(levels(recording, "reserved"), [1000, 1000, 800]);
  assert.match(recording.notes[0], /GPU 1 of \[0,1\]/);
  assert.deepEqual(levels(await read(trace, { gpu: 0 }), "live"), [0, 10, 20, 30]);
  await assert.rejects(read(trace, { gpu: 2 }), /no GPU 2, only \[0,1\]/);
});

Deno.test("A trace that misses allocations says so", async () => {
  const { notes } = await read([memory(1, 10, at(512, 10)), memory(2, 10, at(1024, 900))]);
  assert.match(notes.join(), /do not add up to PyTorch's own total, which peaked at 900 B/);
});

Deno.test("A damaged memory event is named", async () => {
  for (
    const [event, message] of [
      [memory("soon", 8), /event 2, "ts" is "soon", not a time/],
      [memory(1, -1.5), /event 2, "Bytes" is -1.5/],
      [memory(1, undefined), /event 2, "Bytes" is undefined/],
      [memory(1, 8, { Addr: 2 ** 64 }), /event 2, "Addr" is too large/],
      [memory(1, 8, {}, { args: undefined }), /event 2, "Device Type" is undefined/],
    ]
  ) await assert.rejects(read([call("cpu_op", "aten::add", 0, 1), event]), message);
  await assert.rejects(read({ traceEvents: 5 }), /"traceEvents" is 5, not a list/);
});
