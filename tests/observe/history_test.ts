import assert from "node:assert/strict";
import { MemoryPool, openDevice } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import {
  contract,
  contractOnce,
  DEVICE_BACKENDS,
  failure,
  MiB,
  NO_GPU,
  runProgram,
  simulated,
  tempDir,
  testUnless,
} from "../support/contract.ts";
import { busyPool } from "../support/scenario.ts";
import { hasTorch } from "../support/toolkits.ts";

const actions = (pool) =>
  pool.snapshot().device_traces.at(-1).map(({ action }) => action).filter((a) => !/segment/.test(a));

contractOnce("History is off by default, bounded when on, and has stacks and labels if asked", ({ newPool }) => {
  const off = newPool();
  const ring = newPool({ history: { maxEvents: 4 } });
  const full = newPool({ history: { stacks: true } });
  (function loadWeights() {
    for (const pool of [off, ring, full]) for (const bytes of [1, 2, 3]) pool.allocate(bytes).label = `w${bytes}`;
  })();
  assert.deepEqual(actions(off), []);
  assert.deepEqual(off.snapshot().segments[0].blocks.map((block) => block.user_metadata), [
    "w1",
    "w2",
    "w3",
    undefined,
  ]);
  ring.allocate(4).free();
  const events = ring.snapshot().device_traces.at(-1);
  assert.deepEqual(events.map((e) => `${e.action} ${e.size}`), [
    "alloc 3",
    "alloc 4",
    "free_requested 4",
    "free_completed 4",
  ]);
  assert.deepEqual([events[0].user_metadata, events[0].frames], ["w3", []]);
  const [frame] = full.snapshot().device_traces.at(-1).at(-1).frames;
  assert.deepEqual([frame.name, frame.filename], ["loadWeights", import.meta.url]);
});

contractOnce("A label does not outlive its buffer", ({ newPool }) => {
  const pool = newPool();
  const x = pool.allocate(8);
  assert.equal(x.label, "");
  assert.throws(() => x.label = 5, /label must be a string, not 5/);
  x.label = "old";
  x.free();
  pool.allocate(8);
  assert.doesNotMatch(JSON.stringify(pool.snapshot()), /old/);
  assert.equal(x.label, "old");
});

contract("A free completes only when other streams are done, and empty buffers leave no trace", (env) => {
  const pool = env.newPool({ history: true });
  const other = env.device.createStream();
  const x = pool.allocate(MiB);
  for (const empty of [pool.allocate(0), pool.allocate(0)]) empty.free();
  env.probes.busy(other);
  x.recordStream(other);
  x.free();
  assert.deepEqual(actions(pool), ["alloc", "free_requested"]);
  assert.equal(pool.snapshot().segments[0].blocks[0].state, "active_pending_free");
  env.device.synchronize();
  assert.deepEqual(actions(pool), ["alloc", "free_requested", "free_completed"]);
  assert.equal(pool.stats().liveBuffers, 0);
});

contract("A snapshot adds up, and reads back to the pool's own figures from any point", async ({ device, backend }) => {
  for (const maxEvents of [100_000, 57]) {
    using pool = busyPool(device, { backend, history: { maxEvents } });
    const snapshot = pool.snapshot();
    const stats = pool.stats();
    const sum = (items, key) => items.reduce((n, item) => n + item[key], 0);
    assert.deepEqual(JSON.parse(JSON.stringify(snapshot)), snapshot);
    assert.deepEqual(
      ["total_size", "allocated_size", "requested_size"].map((key) => sum(snapshot.segments, key)),
      [stats.reservedBytes, stats.allocatedBytes, stats.requestedBytes],
    );
    for (const { address, blocks } of snapshot.segments) {
      blocks.reduce((at, b) => {
        assert.equal(b.address, at);
        return at + b.size;
      }, address);
    }
    const recording = await readRecording(new TextEncoder().encode(JSON.stringify(snapshot)));
    const analysis = analyze(recording);
    const { live, reserved } = analysis.table.levels;
    assert.deepEqual([live.at(-1), reserved.at(-1)], [stats.requestedBytes, stats.reservedBytes]);
    if (maxEvents === 57) continue;
    assert.deepEqual([live[0], analysis.peakLiveBytes, analysis.peakReservedBytes], [
      0,
      stats.peakRequestedBytes,
      stats.peakReservedBytes,
    ]);
    assert.match(analysis.failure.text, /too much live data for the pool's limit/);
  }
});

const VIEW = `
import json, sys
from torch.cuda import _memory_viz as viz
snapshot = json.load(open(sys.argv[1]))
print(viz.segsum(snapshot), viz.trace(snapshot))
for draw in viz.memory, viz.segments: print(len(draw(snapshot, lambda text: text)))
for plot in viz.trace_plot, viz.segment_plot: print(len(plot(snapshot)))`;

const python = (...args) => new Deno.Command("python3", { args }).outputSync();

testUnless(!hasTorch() && "no PyTorch", "PyTorch's torch.cuda._memory_viz opens every backend's snapshot", () => {
  using device = NO_GPU ? simulated() : openDevice();
  using dir = tempDir();
  for (const backend of DEVICE_BACKENDS) {
    using pool = busyPool(device, { backend, history: { stacks: true } });
    Deno.writeTextFileSync(`${dir.path}/snapshot.json`, JSON.stringify(pool.snapshot()));
    const { success, stdout, stderr } = python("-c", VIEW, `${dir.path}/snapshot.json`);
    assert.ok(success, new TextDecoder().decode(stderr));
    assert.match(new TextDecoder().decode(stdout), new RegExp(`segments: ${pool.snapshot().segments.length}\\n`));
  }
});

contractOnce("A pool's log reads back with its streams and its peak", async ({ device }) => {
  using dir = tempDir();
  const log = `${dir.path}/log.csv`;
  const pool = busyPool(device, { log });
  const { peakRequestedBytes } = pool.stats();
  pool.close();
  const recording = await readRecording(Deno.readFileSync(log));
  assert.deepEqual([analyze(recording).peakLiveBytes, recording.streams.length, recording.notes], [
    peakRequestedBytes,
    2,
    [],
  ]);
  assert.throws(() => new MemoryPool(device, { log: `${dir.path}/no/such.csv` }), /no.such\.csv/);
});

Deno.test("Two pools cannot share a log, and the refusal leaves the first one's lines", () => {
  using dir = tempDir();
  using device = simulated();
  const log = `${dir.path}/log.csv`;
  const pool = new MemoryPool(device, { log });
  failure(() => pool.allocate(2 ** 38));
  assert.throws(() => new MemoryPool(device, { log }), { name: "TypeError", message: /log\.csv: another pool/ });
  pool.close();
  assert.match(Deno.readTextFileSync(log), /allocate failure/);
  new MemoryPool(device, { log }).close();
  assert.equal(Deno.readTextFileSync(log), "Thread,Time,Action,Pointer,Size,Stream\n");
});

Deno.test("A log is whole when the program ends without closing the pool", async () => {
  using dir = tempDir();
  for (const ending of ["", "Deno.exit(3);", "throw new Error();", 'Deno.kill(Deno.pid, "SIGKILL");']) {
    await runProgram(
      `import { MemoryPool } from "ROOT/mod.ts"; import { createSimulatedDevice } from "ROOT/src/entry/testing.ts";
      new MemoryPool(createSimulatedDevice(), { log: "${dir.path}/log.csv" }).allocate(123); ${ending}`,
      ["--allow-write", "--allow-run"],
    );
    assert.match(
      Deno.readTextFileSync(`${dir.path}/log.csv`),
      /\n\d+,\d\d:\d\d:\d\d\.\d{6},allocate,0x[\da-f]+,123,0x0\n$/,
      ending,
    );
  }
});

contract("onOutOfMemory can drop caches and retry, but cannot loop for ever", ({ newPool }) => {
  const cache = [];
  const seen = [];
  const pool = newPool({
    limit: "64MiB",
    history: true,
    onOutOfMemory(error, given) {
      assert.equal(given, pool);
      seen.push(`${error.reason} ${actions(pool).at(-1)}`);
      assert.throws(() => pool.allocate(64 * MiB), { name: "OutOfMemoryError" });
      cache.pop()?.free();
      return true;
    },
  });
  for (let i = 0; i < 3; i++) cache.push(pool.allocate(16 * MiB));
  pool.allocate(48 * MiB);
  assert.deepEqual([seen.splice(0), cache.length], [["limit oom", "limit oom"], 1]);
  assert.throws(() => pool.allocate(32 * MiB), { name: "OutOfMemoryError" });
  assert.equal(seen.length, 2);
});

contractOnce("Bad settings for history, log, debug and callbacks are refused", ({ newPool }) => {
  for (
    const [options, message] of [
      [{ history: "yes" }, /history must be true, false or .* not "yes"/],
      [{ history: { stack: true } }, /"stack"/],
      [{ history: { stacks: "false" } }, /history.stacks.*"false"/],
      [{ history: { maxEvents: 0 } }, /maxEvents.*not 0/],
      [{ debug: 0 }, /debug.*not 0/],
      [{ debug: { onReport: 1 } }, /onReport must be a function/],
      [{ log: true }, /log must be/],
      [{ onOutOfMemory: "retry" }, /onOutOfMemory must be a function/],
    ]
  ) assert.throws(() => newPool(options), message);
});
