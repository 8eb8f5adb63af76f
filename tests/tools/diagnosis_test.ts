// What the report concludes from a recording, without the page.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { callSite } from "../../src/tools/analysis/call_site.ts";
import { addUp, Groups } from "../../src/tools/analysis/holders.ts";
import { Layout } from "../../src/tools/analysis/layout.ts";
import { seededRandom } from "../../src/util/random.ts";
import { excerpt } from "../../src/tools/report/excerpt.ts";
import { formatSize } from "../../src/util/size.ts";
import { fitOnExpandable } from "../../src/tools/trace/fit.ts";
import { completes } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";
import { clockThatGains } from "../support/clock.ts";
import { DEVICE_BACKENDS, failure, GiB, KiB, MiB, simulated } from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { FakeTorch, sample, stack } from "../support/recordings.ts";

const ofPool = (pool) => analyze(readSnapshot(JSON.parse(JSON.stringify(pool.snapshot()))));
const ofLog = async (rows) => analyze(await readRecording(new TextEncoder().encode(`Action,Pointer,Size\n${rows}\n`)));

function holders({ table }, moment = table.lastMoment, grouping = "call site") {
  const groups = new Groups(table, grouping);
  const holdings = addUp(table, new Layout(table, moment).blocks, groups.of);
  return Object.fromEntries([...holdings].map(([group, { liveBytes }]) => [groups.all[group].name, liveBytes]));
}

/** The bytes of each kind in the map. */
function drawn(layout) {
  const bytes = { live: 0, rounding: 0, pending: 0, graphs: 0, hole: 0 };
  layout.visit((fill, _address, size) => bytes[fill] += size);
  return bytes;
}

Deno.test("A failure on a GPU with room is a cap on the process, and the holder is not the peak's", async () => {
  const analysis = analyze(await readRecording(sample("oom-after-peak.pickle")));
  const { failure } = analysis;
  assert.deepEqual([failure.reason, failure.recovered], ["limit", false]);
  assert.match(failure.text, /cap on the process, between 900.00 MiB and about 1.07 GiB/);
  assert.match(failure.advice[0], /set_per_process_memory_fraction/);
  assert.deepEqual(holders(analysis), { leaky_cache: 600 * MiB });
  assert.deepEqual(holders(analysis, analysis.peakMoment), { warm_up: 900 * MiB });
});

Deno.test("Memory that another stream still uses is no hole", async () => {
  const { table } = analyze(await readRecording(sample("pending-free.pickle")));
  const layout = new Layout(table, table.lastMoment);
  const expected = { live: 300 * MiB, rounding: 0, pending: 400 * MiB, graphs: 0, hole: 0 };
  assert.deepEqual([layout.bytes, drawn(layout), layout.largestHole], [expected, expected, 0]);
});

Deno.test("A pending free lasts until it completes, even if the history begins after it", () => {
  const torch = new FakeTorch();
  const pending = torch.free(torch.allocate(MiB));
  torch.free(torch.allocate(2 * MiB)).complete();
  pending.complete();
  assert.deepEqual([...torch.analyze().table.levels.pending], [0, 0, 0, MiB, MiB, MiB, MiB, 0]);
  torch.events.splice(0, 3);
  assert.deepEqual([...torch.analyze().table.levels.pending], [MiB, MiB, MiB, MiB, 0]);
});

const TORCH_CAUSES = {
  "fragmentation": [(torch) => torch.allocate(MiB, { segment: 90 * MiB }), "fragmentation", /largest hole was 89/],
  "pending": [(torch) => torch.free(torch.allocate(90 * MiB)), "live-data", /pending frees: 90.00 MiB/],
  "graphs": [
    (torch) => torch.free(torch.allocate(90 * MiB, { pool: [1, 0] })).complete(),
    "live-data",
    /open graphs, which held 90.00 MiB/,
  ],
  "rounding": [
    (torch) => torch.allocate(166 * MiB, { block: 256 * MiB, segment: 256 * MiB }),
    "fragmentation",
    /90.00 MiB/,
  ],
  "other-process": [(torch) => torch.release(torch.allocate(GiB)), "other-process", /had been given 1.00 GiB before/],
  "live-data": [(torch) => torch.allocate(GiB), "live-data", /it would be 80.00 MiB short/],
};

for (const [cause, [prepare, reason, text]] of Object.entries(TORCH_CAUSES)) {
  Deno.test(`A PyTorch job is told when the cause is ${cause}, in PyTorch's terms`, () => {
    const torch = new FakeTorch();
    prepare(torch);
    const { failure } = torch.fail(100 * MiB, 20 * MiB).analyze();
    assert.deepEqual([failure.cause, failure.reason], [cause, reason]);
    assert.match(failure.text, text);
    assert.ok(failure.advice.length > 0);
    assert.doesNotMatch(failure.advice.join(), /backend|pool\.|allocateAsync|emptyCache/);
  });
}

Deno.test("Waste is blamed only if the request would have fitted without it", () => {
  const causeWith = (request, free) => {
    const torch = new FakeTorch();
    torch.allocate(MiB, { segment: 61 * MiB });
    torch.free(torch.allocate(50 * MiB));
    const { cause, reason, text } = torch.fail(request, free).analyze().failure;
    return `${cause} ${reason} ${/cap on/.test(text)}`;
  };
  assert.equal(causeWith(120 * MiB, 10 * MiB), "fragmentation fragmentation false");
  assert.equal(causeWith(121 * MiB, 10 * MiB), "live-data live-data false");
  // The GPU's last few MiB cannot be had, so they are no sign of a cap.
  assert.equal(causeWith(121 * MiB, 130 * MiB), "live-data live-data false");
  assert.equal(causeWith(121 * MiB, GiB), "limit limit true");
  assert.equal(causeWith(100 * MiB, GiB), "fragmentation fragmentation true");
});

Deno.test("A hole that would have fitted the request is said to be another stream's", () => {
  const torch = new FakeTorch();
  torch.allocate(MiB, { segment: GiB, stream: 7 });
  assert.match(torch.fail(100 * MiB).analyze().failure.text, /hole, of 1023.00 MiB, was kept for another stream/);
});

Deno.test("A segment is a graph's only from when it is reserved for one", () => {
  const torch = new FakeTorch();
  const early = torch.allocate(MiB);
  torch.release(early);
  const late = torch.allocate(MiB, { pool: [0, 1], segment: 2 * MiB });
  for (const event of torch.events) event.addr = late.addr;
  assert.deepEqual([...torch.analyze().table.levels.graphs], [0, 0, 0, 0, 0, 2 * MiB, MiB]);
});

Deno.test("A failure is not fatal once the program has been given as much again", () => {
  const torch = new FakeTorch();
  const cache = torch.allocate(GiB);
  torch.fail(GiB).release(cache);
  torch.allocate(GiB / 2);
  assert.equal(torch.analyze().failure.recovered, false);
  torch.allocate(GiB / 2);
  assert.match(torch.analyze().failure.text, /^It failed when .* but it recovered/);
});

Deno.test("No shortfall is given for a request that the GPU seemed to have room for", () => {
  assert.match(new FakeTorch().fail(100 * MiB, 150 * MiB).analyze().failure.text, /too much live data\.$/);
});

Deno.test("The least memory counts whole pages, knows what it cannot replay, and says if the advice falls short", () => {
  using device = simulated();
  const fit = (options, program) => {
    using pool = new MemoryPool(device, { history: true, ...options });
    failure(() => program(pool));
    const recording = readSnapshot(pool.snapshot());
    return fitOnExpandable(recording, analyze(recording));
  };
  const resizables = (pool) => Array.from({ length: 9 }, () => pool.allocateResizable(KiB, { maxByteLength: MiB }));
  assert.equal(fit({ limit: "16MiB" }, resizables).bytes, 18 * MiB);
  const { bytes, text } = fit({ limit: "16MiB" }, (pool) => {
    const stream = device.createStream();
    stream.capture(() => pool.allocate(16 * MiB, stream).free());
    pool.allocate(8 * MiB);
  });
  assert.deepEqual([bytes, /no graphs/.test(text)], [undefined, true]);
  const smallHoles = (pool) => {
    Array.from({ length: 32 }, () => pool.allocate(MiB / 2)).forEach((buffer, i) => i % 2 && buffer.free());
    pool.allocate(4 * MiB);
  };
  assert.match(
    fit({ limit: "16MiB", initialSize: "16MiB" }, smallHoles).text,
    /It had 16.00 MiB, so being expandable would not have been enough/,
  );
});

Deno.test("gpupool's failures are explained in gpupool's terms", () => {
  using device = simulated();
  const diagnosis = (options, program) => {
    using pool = new MemoryPool(device, { history: true, ...options });
    failure(() => program(pool));
    const { cause, reason, text, advice } = ofPool(pool).failure;
    assert.doesNotMatch(advice.join(), /torch/i);
    return `${cause} ${reason}: ${text} ${advice.join(" ")}`;
  };
  assert.match(diagnosis({ limit: "8MiB" }, (pool) => pool.allocate(9 * MiB)), /^limit limit: .*pool's limit.*`limit`/);
  assert.match(
    diagnosis({ limit: "2MiB" }, (pool) => Array.from({ length: 9000 }, () => pool.allocate(1))),
    /^rounding limit: .*took 1.99 MiB more.*subarray/,
  );
  assert.match(
    diagnosis({ limit: "18MiB", initialSize: "16MiB" }, (pool) => {
      pool.allocateResizable(2 * MiB, { maxByteLength: GiB });
      const buffers = [0, 1, 2, 3].map(() => pool.allocate(4 * MiB));
      for (const i of [1, 3]) buffers[i].free();
      pool.allocate(8 * MiB);
    }),
    /^fragmentation fragmentation: .*8.00 MiB .* largest hole was 4.00 MiB.*backend: "expandable"/,
  );
  const budget = (pool) =>
    [0, 1].map(((tenant) => () => tenant.allocate(3 * MiB))(pool.budget({ limit: "4MiB", name: "a" })));
  assert.match(
    diagnosis({}, budget),
    /^budget limit: .*1.00 MiB more available. The cause was the budget "a"\. Raise that/,
  );
  assert.match(
    diagnosis({ limit: "4MiB" }, (pool) => [0, 1, 2].map(() => pool.allocateResizable(1, { maxByteLength: 1 }))),
    /^rounding fragmentation: .*took 4.00 MiB more.*whole pages/,
  );
  const refused = { action: "oom", size: MiB, device_free: GiB, reason: "limit" };
  const { text } = analyze(readSnapshot({ gpupool: {}, segments: [], device_traces: [[refused]] })).failure;
  assert.match(text, /a limit other than the pool's own/);
});

Deno.test("A log cannot give the cause, but can rule out live data", async () => {
  const failed = "allocate,0x100,80\nfree,0x100,80\nallocate failure,0,";
  assert.match((await ofLog(`${failed}81`)).failure.text, /cause is unknown\.$/);
  assert.match((await ofLog(`${failed}80`)).failure.text, /not live data alone, since 80 B had been live before/);
});

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`Every moment of a snapshot has the figures that the pool had then [simulated, ${backend}]`, () => {
    using device = simulated();
    const random = seededRandom(7);
    const pool = new MemoryPool(device, { backend, history: true });
    const probes = loadProbes(device);
    const [stream, other] = [device.createStream(), device.createStream()];
    const memory = pool.graphMemory();
    const live = [];
    const seen = [];
    const size = () => 1 + random(random(2) ? 64 * KiB : 24 * MiB);
    const freeOne = () => live.splice(random(live.length), 1)[0].free();
    for (let step = 0; step < 300; step++) {
      const kind = live.length < 3 ? 0 : random(20);
      if (kind < 10) live.push(pool.allocate(size(), stream));
      else if (kind < 16) freeOne();
      else if (kind === 16) {
        probes.busy(other);
        live.at(-1).recordStream(other);
        live.pop().free();
      } else if (kind === 17) device.synchronize();
      else if (kind === 18) stream.capture(() => live[0].fill(1));
      else stream.capture(() => pool.allocate(size(), stream).free(), { memory: random(2) ? memory : undefined });
      if (step % 10 !== 9) continue;
      const { requestedBytes, allocatedBytes, reservedBytes, pendingBytes, graphBytes } = pool.stats();
      const { table } = ofPool(pool);
      const layout = new Layout(table, table.lastMoment);
      assert.deepEqual(layout.bytes, {
        live: requestedBytes,
        rounding: allocatedBytes - requestedBytes,
        pending: pendingBytes - graphBytes,
        graphs: graphBytes,
        hole: reservedBytes - allocatedBytes - pendingBytes,
      }, `step ${step}`);
      seen.push(layout.bytes);
    }
    assert.ok(seen.some(({ pending }) => pending > 0) && seen.some(({ graphs }) => graphs > 0));
    // The map, which is drawn from the blocks, agrees with the chart, which is drawn from the totals.
    const { table } = ofPool(pool);
    for (let moment = 0; moment <= table.lastMoment; moment++) {
      const layout = new Layout(table, moment);
      assert.deepEqual(drawn(layout), layout.bytes, `moment ${moment}`);
    }
  });
}

Deno.test("A buffer that a graph held is shown so after the graph is gone", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { history: true });
  const stream = device.createStream();
  const x = pool.allocate(MiB, stream);
  const graph = stream.capture(() => x.fill(1));
  x.free();
  pool.allocate(1);
  graph.close();
  const { graphs, pending } = ofPool(pool).table.levels;
  assert.deepEqual([Math.max(...graphs), graphs.at(-1), Math.max(...pending)], [MiB, 0, 0]);
});

Deno.test("A call site is the program's own frame, or else the outermost operator", () => {
  const siteOf = (...frames) => {
    const torch = new FakeTorch();
    torch.allocate(512, { frames: stack(...frames) });
    return callSite(torch.analyze().table.sites[1].frames).name;
  };
  const linear = "linear /usr/lib/python3.12/site-packages/torch/nn/functional.py:9";
  assert.equal(siteOf("c10::malloc(unsigned long)", linear, "forward model.py:3", "main train.py:8"), "forward");
  assert.equal(siteOf("<listcomp> train.py:3", "load train.py:3"), "load");
  assert.equal(siteOf("<anonymous> file:///app.ts:3", "serve file:///app.ts:30"), "<anonymous>");
  assert.equal(siteOf("c10::malloc()", linear), "linear");
  assert.equal(
    siteOf(
      "at::_ops::empty_strided::call(c10::ArrayRef<c10::SymInt>)",
      "void torch::autograd::AccumulateGrad::accumulateGrad<std::function<void (at::Tensor&&)> >(at::Tensor const&)",
      "torch::autograd::AccumulateGrad::apply(std::vector<at::Tensor, std::allocator<at::Tensor> >&&)",
      "torch::autograd::Node::operator()(std::vector<at::Tensor>&&)",
    ),
    "torch::autograd::AccumulateGrad::apply",
  );
  assert.equal(siteOf("void my::(anonymous namespace)::grow<int>(int)", "__clone"), "my::grow");
});

Deno.test("Memory from before the recording has its own row, unless its stack is known", () => {
  const torch = new FakeTorch();
  torch.allocate(1024);
  torch.allocate(2048, { frames: stack("load a.py:1") });
  const gone = torch.allocate(4096);
  torch.events.length = 0;
  assert.deepEqual(holders(torch.analyze()), { "No stack recorded": 5120, load: 2048 });
  torch.allocate(512);
  torch.release(gone);
  const expected = { "Allocated before the recording began": 5120, load: 2048, "No stack recorded": 512 };
  assert.deepEqual(holders(torch.analyze(), 2), expected);
});

Deno.test("A stack past the longest that is kept says so", () => {
  const torch = new FakeTorch();
  torch.allocate(512, { frames: stack(...Array(2003).fill("again a.py:1")) });
  const { frames } = torch.analyze().table.sites[1];
  assert.deepEqual([frames.length, frames.at(-1).name], [2001, "… and 3 more frames"]);
});

Deno.test("A very long label, name or file is cut short, and shows that", () => {
  const torch = new FakeTorch();
  const long = "x".repeat(301);
  const short = `${"x".repeat(300)}…`;
  torch.allocate(512, { label: long, frames: stack(`${long} ${long}:1`) });
  assert.deepEqual(torch.analyze().table.sites[1], { label: short, frames: [{ name: short, file: short, line: 1 }] });
});

Deno.test("An excerpt has the details around its focus, and every spike elsewhere", async () => {
  const pair = (i) => `allocate,0x100,${i === 2001 ? 99 : 1 + i % 7}\nfree,0x100,0`;
  const { table: whole } = await ofLog(
    ["allocate,0x900,1000", ...Array.from({ length: 30_000 }, (_, i) => pair(i))].join("\n"),
  );
  const { table, detailed } = excerpt(whole, 50_000, 1000);
  assert.deepEqual(detailed, [49_250, 50_250]);
  assert.ok(table.levels.live.length < 12_000 && table.blocks.bytes.length < 510);
  assert.equal(table.levels.moment[table.levels.live.indexOf(1099)], 4004);
  for (const moment of [49_250, 49_999, 50_250]) {
    assert.deepEqual(drawn(new Layout(table, moment)), drawn(new Layout(whole, moment)));
    assert.deepEqual(new Layout(table, moment).bytes, new Layout(whole, moment).bytes);
  }
});

Deno.test("The least memory on expandable is a limit that works, and counts only a request that was fatal", async () => {
  const fit = (recording) => fitOnExpandable(recording, analyze(recording));
  const recording = await readRecording(sample("mlp.pickle"));
  const { bytes, text } = fit(recording);
  using device = simulated();
  using replay = new Replay(device, recording);
  const worksUnder = (limit) => completes(new MemoryPool(device, { backend: "expandable", limit }), replay, 1);
  assert.deepEqual([worksUnder(bytes), worksUnder(bytes - 2 * MiB)], [true, false]);
  assert.match(text, new RegExp(`simulated GPU .* needs ${bytes / MiB} MiB to complete`));

  const torch = new FakeTorch();
  torch.allocate(100 * MiB);
  assert.match(fit(readSnapshot(torch.fail(50 * MiB).snapshot())).text, /150 MiB to get past the failed request/);
  torch.allocate(60 * MiB);
  assert.match(fit(readSnapshot(torch.snapshot())).text, /160 MiB to complete without/);
  assert.equal(fit(readSnapshot({ segments: torch.segments })), undefined);
});

Deno.test("A long recording gets the command in place of the least memory", async () => {
  const log = new TextEncoder().encode(`Action,Pointer,Size\n${"allocate,0x100,8\nfree,0x100,8\n".repeat(100_001)}`);
  const recording = await readRecording(log);
  const { bytes, command } = fitOnExpandable(recording, analyze(recording), ["replay", "it's.csv"]);
  assert.deepEqual([bytes, command], [undefined, String.raw`replay 'it'\''s.csv' --backend expandable --fit`]);
});

Deno.test("So does one whose search takes too long", async () => {
  const recording = await readRecording(sample("mlp.csv"));
  using _slow = clockThatGains(1500);
  assert.deepEqual(Object.keys(fitOnExpandable(recording, analyze(recording))), ["text", "command"]);
});

Deno.test("A size that would round up to 1024 of one unit is shown in the next", () => {
  assert.deepEqual(
    [1023, KiB, MiB - 6, MiB - 5, MiB - 1, GiB - 1, 2 ** 53].map(formatSize),
    ["1023 B", "1.00 KiB", "1023.99 KiB", "1.00 MiB", "1.00 MiB", "1.00 GiB", "8.00 PiB"],
  );
});
