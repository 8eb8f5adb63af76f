import assert from "node:assert/strict";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { formatFrame } from "../../src/tools/analysis/call_site.ts";
import { RecordingError } from "../../src/tools/analysis/recording.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";
import { sample } from "../support/recordings.ts";

const json = (value, options) => readRecording(new TextEncoder().encode(JSON.stringify(value)), options);
const latin1 = (text) => Uint8Array.from(text, (char) => char.charCodeAt(0));
const live = (size, more) => ({ size, requested_size: size, state: "active_allocated", ...more });
const hole = (size) => ({ size, requested_size: 12345, state: "inactive" });
const segment = (address, blocks, more) => ({
  address,
  total_size: blocks.reduce((n, b) => n + b.size, 0),
  blocks,
  ...more,
});

Deno.test("A snapshot in format 1 opens whole", async () => {
  const recording = await readRecording(sample("snapshot-v1.json"));
  const { peakLiveBytes, peakReservedBytes, failure } = analyze(recording);
  assert.deepEqual([peakLiveBytes, peakReservedBytes], [12 * 2 ** 20 + 100, 16 * 2 ** 20]);
  assert.match(failure.text, /fragmentation/);
  assert.ok(
    recording.sites.some(({ label, frames }) =>
      label === "weights" && formatFrame(frames[0]) === "main (file:///app/main.ts:7)"
    ),
  );
});

Deno.test("What was live and reserved before the history began is counted", async () => {
  const recording = await json({
    segments: [segment(1000, [live(100), hole(50), live(30)])],
    device_traces: [[
      { action: "free_completed", addr: 7000, size: 1 },
      { action: "alloc", addr: 1150, size: 30 },
      { action: "free_requested", addr: 5000, size: 400 },
      { action: "free_completed", addr: 5000, size: 400 },
      { action: "segment_free", addr: 5000, size: 500 },
      { action: "teleport" },
    ]],
  });
  const { peakLiveBytes, peakReservedBytes, table: { levels: { live: lives, reserved } } } = analyze(recording);
  assert.deepEqual([peakLiveBytes, peakReservedBytes, lives.at(-1), reserved.at(-1)], [530, 680, 130, 180]);
  assert.match(recording.notes.join(), /"teleport".*mid-run.*2 buffers \(500 B\)/);
});

Deno.test("Older layouts are read: a bare list of segments, with a history in each block", async () => {
  const history = [{
    real_size: 90,
    frames: [{ name: "f", filename: "a.py", line: 3 }, { name: "at::x", filename: "??", line: 0 }],
  }];
  const recording = await json([segment(512, [{ size: 100, state: "active_allocated", history }])]);
  assert.deepEqual([analyze(recording).peakLiveBytes, recording.sites[1].frames.map(formatFrame)], [90, [
    "f (a.py:3)",
    "at::x",
  ]]);
});

Deno.test("A failed job is told fragmentation from too much live data, on the GPU that failed", async () => {
  const snapshot = (size) => ({
    segments: [
      segment(1000, [live(10)], { device: 0 }),
      segment(1000, [live(100), hole(300), live(100), hole(200)], { device: 1 }),
    ],
    device_traces: [[{ action: "snapshot" }, { action: "snapshot" }], [{ action: "oom", size, device_free: 50 }]],
  });
  assert.match(
    analyze(await json(snapshot(400))).failure.text,
    /fragmentation: 500 B .* largest hole was 300 B\.$/,
  );
  assert.match(analyze(await json(snapshot(400))).failure.advice[0], /too small for an expandable reserve/);
  const M = 2 ** 20;
  const paged = {
    segments: [
      segment(0, [], { device: 0 }),
      segment(M, [live(100 * M), hole(300 * M), live(M), hole(200 * M)], { device: 1 }),
    ],
    device_traces: [[], [{ action: "oom", size: 400 * M, device_free: 50 }]],
  };
  assert.match(analyze(await json(paged)).failure.advice[0], /expandable_segments:True/);
  paged.segments[1].is_expandable = true;
  assert.match(analyze(await json(paged)).failure.advice[0], /already expandable/);
  assert.match(analyze(await json(snapshot(600))).failure.text, /too much live data.* 50 B short/);
  assert.equal(analyze(await json(snapshot(1), { gpu: 0 })).peakLiveBytes, 10);
  assert.match((await json(snapshot(1))).notes[0], /GPU 1 of \[0,1\]/);
  await assert.rejects(json(snapshot(1), { gpu: 2 }), /no GPU 2, only \[0,1\]/);
});

Deno.test("A pickle is only ever data, and bad snapshots are refused with the cause", async () => {
  for (
    const [text, message] of [
      ["\x80\x02cos\nsystem\nX\x02\0\0\0ls\x85R.", /refers to Python code, which is never run/],
      ["\x80\x04\x8c\x02os\x8c\x06system\x93.", /never run/],
      ["\x80\x04B\xfb\xff\xff\xff.", /more than plain data/],
      ["\x80\x04\x8b\xff\xff\xff\x7f\x01.", /cut off/],
      ["\x80\x04}\x8c\x09segm", /cut off/],
      ["\x80\x04e.", /damaged/],
      [`\x80\x04${"(".repeat(100)}`, /nests more than 64/],
      ["[".repeat(100), /nests more than 64/],
      ['{"segments": [', /JSON is damaged or cut off/],
      ['{"weights": 1}', /no "segments"/],
      ['{"segments": 5}', /"segments" is 5/],
      ['{"segments": [], "format_version": 2}', /format 2, which needs a newer gpupool/],
      ['{"segments": [], "device_traces": [[{"action": "alloc", "addr": 1, "size": -1}]]}', /event 1, "size" is -1/],
    ]
  ) {
    await assert.rejects(
      readRecording(latin1(text)),
      (e) => e instanceof RecordingError && message.test(e.message),
      text,
    );
  }
});

Deno.test("A snapshot with too many events is refused before any is read", () => {
  const trace = Object.assign([{ action: "alloc", addr: "damaged" }], { length: 20_000_001 });
  assert.throws(() => readSnapshot({ segments: [], device_traces: [trace] }), /more than 20,000,000 events/);
});

/** As Python writes plain data, with each bigint in as few bytes as it needs. */
function pickled(value) {
  if (typeof value === "string") return `\x8c${String.fromCharCode(value.length)}${value}`;
  if (Array.isArray(value)) return `](${value.map(pickled).join("")}e`;
  if (typeof value === "object") return `}(${Object.entries(value).flat().map(pickled).join("")}u`;
  const integer = BigInt(value);
  const digits = [];
  do digits.push(Number(BigInt.asUintN(8, integer >> BigInt(8 * digits.length)))); while (
    BigInt.asIntN(8 * digits.length, integer) !== integer
  );
  const head = digits.length < 256 ? [0x8a, digits.length] : [0x8b, digits.length & 255, digits.length >> 8, 0, 0];
  return String.fromCharCode(...head, ...digits);
}

const CONTAINERS = {
  pickle: (value) => latin1(`\x80\x04${pickled(value)}.`),
  JSON: (value) =>
    latin1(JSON.stringify(value, (_, item) => typeof item === "bigint" ? JSON.rawJSON(`${item}`) : item)),
};

for (const [name, write] of Object.entries(CONTAINERS)) {
  const read = (event) =>
    readRecording(write({ segments: [], device_traces: [[{ action: "alloc", addr: 2 ** 47, size: 700, ...event }]] }));

  Deno.test(`An integer out of range matters only in a field that is needed [${name}]`, async () => {
    for (const odd of [2n ** 64n - 1n, 2n ** 63n, 2n ** 53n + 1n, -(2n ** 63n), 2n ** 3000n]) {
      const frames = [{ name: "f", filename: "a.py", line: odd }, { name: "g", filename: "a.py", line: 7 }];
      const recording = await read({ handle: odd, time_us: odd, frames });
      assert.deepEqual([recording.address[0], recording.bytes[0], recording.time[0]], [2 ** 47, 700, NaN]);
      assert.deepEqual(recording.sites[1].frames.map(formatFrame), ["f (a.py:0)", "g (a.py:7)"]);
    }
    assert.equal((await read({ addr: 2n ** 53n - 1n })).address[0], Number.MAX_SAFE_INTEGER);
    await assert.rejects(read({ size: 2n ** 64n - 1n }), /In event 1, "size" is too large: about 1.845e\+19/);
    await assert.rejects(read({ addr: 2n ** 53n + 1n }), /In event 1, "addr" is too large/);
    await assert.rejects(read({ size: -(2n ** 40n) }), /In event 1, "size" is -1099511627776, not a whole number/);
    await assert.rejects(read({ size: -1n }), /In event 1, "size" is -1, not a whole number/);
  });
}
