// Graphs that share their temporaries, and what a capture reuses.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { seededRandom } from "../../src/util/random.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";
import {
  assertFilled,
  contract,
  contractOnce,
  DEVICE_BACKENDS,
  driverCalls,
  failure,
  GiB,
  MiB,
  overlaps,
  simulated,
} from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

const HEAD = { byteLength: 256 };

/** A graph that passes `tag` to `output` through two temporaries that add up to `bytes`. */
function relay(pool, stream, memory, output, bytes, tag, between = () => {}) {
  return stream.capture(() => {
    using first = pool.allocate(bytes / 2, stream);
    using second = pool.allocate(bytes / 2, stream);
    first.fill(tag, HEAD);
    between();
    second.copyFrom(first, HEAD);
    output.copyFrom(second, { ...HEAD, stream });
  }, { memory });
}

for (const [order, rank] of Object.entries({ rising: (i) => i, falling: (i) => 31 - i, mixed: (i) => i * 13 % 32 })) {
  contract(`32 graphs in one memory hold as much as the largest, in ${order} order`, ({ device, newPool }) => {
    const pool = newPool();
    const stream = device.createStream();
    const output = pool.allocate(256, stream);
    const before = pool.stats().reservedBytes;
    const memory = pool.graphMemory();
    const graphs = Array.from(
      { length: 32 },
      (_, i) => relay(pool, stream, memory, output, 8 * MiB * (rank(i) + 1), i),
    );
    const { reservedBytes, graphBytes, pendingBytes } = pool.stats();
    assert.deepEqual([reservedBytes - before, graphBytes, pendingBytes, memory.byteLength], Array(4).fill(256 * MiB));
    for (const i of [31, 0, 17, 3]) {
      graphs[i].launch();
      assertFilled(output, i);
    }
  });
}

contract("Graphs that share memory never overlap, on any streams", ({ device, newPool, probes }) => {
  const pool = newPool();
  const memory = pool.graphMemory();
  const streams = [0, 1, 2].map(() => device.createStream());
  const outputs = streams.map((stream) => pool.allocate(256, stream));
  const graphs = streams.map((stream, i) =>
    relay(pool, stream, memory, outputs[i], MiB, i + 1, () => probes.busy(stream, 12 - 5 * i))
  );
  for (const order of [[0, 1, 2], [2, 0, 1], [1, 1, 0, 2]]) {
    for (const output of outputs) output.fill(0);
    device.synchronize();
    order.forEach((i, turn) => graphs[i].launch(streams[turn % 3]));
    device.synchronize();
    outputs.forEach((output, i) => assertFilled(output, i + 1));
  }
});

contractOnce("A launch on the stream of the last one makes no other driver call", ({ device, newPool }) => {
  const pool = newPool();
  const memory = pool.graphMemory();
  const [a, b] = [device.createStream(), device.createStream()];
  const output = pool.allocate(256, a);
  const graphs = [1, 2].map((tag) => relay(pool, a, memory, output, MiB, tag));
  // With a second stream open, the first few dozen calls get an event, in case that stream has to follow them.
  for (let i = 0; i < 40; i++) graphs.forEach((graph) => graph.launch());
  assert.deepEqual(driverCalls(device, () => graphs.forEach((graph) => graph.launch())), [
    "launchGraph",
    "launchGraph",
  ]);
  assert.ok(driverCalls(device, () => graphs[0].launch(b)).includes("waitEvent"));
  b.close();
  graphs[1].launch();
  assertFilled(output, 2);
});

contract("A buffer that outlives a shared capture fails it, and nothing is lost", ({ device, newPool }) => {
  const pool = newPool({ history: true });
  const stream = device.createStream();
  const memory = pool.graphMemory();
  const output = pool.allocate(256, stream);
  const good = relay(pool, stream, memory, output, 4 * MiB, 5);
  const figures = () => ["reservedBytes", "graphBytes", "liveBuffers"].map((key) => pool.stats()[key]);
  const before = figures();
  let logits;
  const leak = () => void ((logits = pool.allocate(64 * MiB, stream)).label = "logits");
  assert.throws(() => stream.capture(leak, { memory }), {
    name: "TypeError",
    message: /"logits" of 67108864 bytes.*beforehand/,
  });
  assert.throws(() => logits.fill(0), /was freed, because its capture failed/);
  logits.free();
  assert.throws(() =>
    stream.capture(() => {
      leak();
      assert.fail("own error");
    }, { memory }), /own error/);
  assert.deepEqual(figures(), before);
  good.launch();
  assertFilled(output, 5);
});

contract("Graph memory returns once it and its graphs are closed, and have run", ({ device, newPool, probes }) => {
  for (const memoryFirst of [true, false]) {
    using pool = newPool();
    using stream = device.createStream();
    const output = pool.allocate(256, stream);
    const before = pool.stats().reservedBytes;
    const memory = pool.graphMemory();
    const graph = relay(pool, stream, memory, output, 32 * MiB, 9, () => probes.busy(stream, 30));
    (memoryFirst ? memory : graph).close();
    if (memoryFirst) graph.launch();
    assert.equal(pool.stats().graphBytes, memoryFirst ? 32 * MiB : 0);
    (memoryFirst ? graph : memory).close();
    assert.deepEqual([pool.stats().graphBytes, pool.stats().pendingBytes], [0, memoryFirst ? 32 * MiB : 0]);
    pool.emptyCache();
    assert.equal(pool.stats().reservedBytes, before);
    if (memoryFirst) assertFilled(output, 9);
    assert.throws(() => stream.capture(() => {}, { memory }), /graph memory is closed/);
  }
});

contract("Graph memory counts against the limit, and takes its room from the cache", ({ device, newPool }) => {
  const pool = newPool({ limit: "128MiB" });
  const stream = device.createStream();
  const memory = pool.graphMemory();
  const output = pool.allocate(2 * MiB, stream);
  pool.allocate(120 * MiB, stream).free();
  const capture = (size) => relay(pool, stream, memory, output, size * MiB, 1);
  if (pool.summary().includes("malloc")) pool.emptyCache();
  capture(100);
  assert.equal(failure(() => capture(130)).reason, "limit");
  assert.equal(memory.byteLength, 100 * MiB);
  assert.match(failure(() => pool.allocate(64 * MiB)).message, /open graphs and graph memory, which hold 100.00 MiB/);
});

contractOnce("Misuse of graph memory is named", ({ device, newPool, newPinnedPool }) => {
  const pool = newPool();
  const memory = pool.graphMemory();
  const [a, b] = [device.createStream(), device.createStream()];
  const inCapture = (action) => () => a.capture(action, { memory });
  assert.throws(() => a.capture(() => {}, { memory: pool }), /must come from pool.graphMemory\(\)/);
  assert.throws(() => a.capture(() => {}, memory), /options of capture\(\).*a GraphMemory/);
  assert.throws(() => a.capture(() => {}, { pool: memory }), /Unknown option "pool"/);
  assert.throws(() => pool.graphMemory(1024), /takes no size/);
  assert.equal(newPinnedPool().graphMemory, undefined);
  assert.throws(inCapture(() => pool.allocate(256, a).fill(1, { stream: b })), /outside its capture/);
  assert.throws(inCapture(() => pool.allocateResizable(1, { maxByteLength: 2, stream: a })), /beforehand/);
  using other = simulated();
  assert.throws(() => other.createStream().capture(() => {}, { memory }), /another Device/);
  assert.deepEqual([pool.stats().liveBuffers, pool.stats().reservedBytes], [0, 0]);
  const graph = inCapture(() => {})();
  pool.close();
  assert.throws(() => graph.launch(), /closed/);
  assert.throws(inCapture(() => {}), /pool is closed/);
  memory.close();
});

for (const shared of [false, true]) {
  const kind = shared ? "shared" : "own";
  const open = (
    device,
    pool,
  ) => [device.createStream(), device.createStream(), { memory: shared ? pool.graphMemory() : undefined }];

  for (const how of ["fill", "recordStream"]) {
    contract(`A temporary is reused once its side stream is joined: ${kind}, ${how}`, ({ device, newPool, raw }) => {
      const pool = newPool();
      const [main, side, options] = open(device, pool);
      const output = pool.allocate(32, main);
      const graph = main.capture(() => {
        for (let i = 0; i < 32; i++) {
          using temporary = pool.allocate(64 * MiB, main);
          side.wait(main.record());
          if (how === "fill") temporary.fill(i, { ...HEAD, stream: side });
          else {
            temporary.recordStream(side);
            raw((driver) => driver.fill(temporary.address, i, 256, side.handle));
          }
          main.wait(side.record());
          output.copyFrom(temporary, { offset: i, byteLength: 1 });
        }
      }, options);
      assert.equal(pool.stats().graphBytes, 64 * MiB);
      graph.launch();
      assert.deepEqual(output.read(), Uint8Array.from({ length: 32 }, (_, i) => i));
    });
  }

  contractOnce(`A temporary is not reused before the join, but is through a third stream: ${kind}`, (env) => {
    const pool = env.newPool();
    const [main, side, options] = open(env.device, pool);
    const third = env.device.createStream();
    main.capture(() => {
      const first = pool.allocate(MiB, main);
      const place = { address: first.address, byteLength: MiB };
      side.wait(main.record());
      first.fill(1, { stream: side });
      first.free();
      using second = pool.allocate(MiB, main);
      assert.ok(!overlaps(second, place));
      checkPools(env.device);
      third.wait(side.record());
      main.wait(third.record());
      using again = pool.allocate(MiB, main);
      assert.equal(again.address, place.address);
    }, options);
  });

  contractOnce(`Work that a library queues on a side stream after the join is waited for: ${kind}`, (env) => {
    const pool = env.newPool();
    const [main, side, options] = open(env.device, pool);
    const output = pool.allocate(256, main);
    const graph = main.capture(() => {
      const first = pool.allocate(MiB, main);
      const { address } = first;
      first.fill(1);
      side.wait(main.record());
      for (const buffer of [first, output]) buffer.recordStream(side);
      main.wait(side.record());
      env.probes.busy(side, 20);
      env.raw((driver) => driver.copy(output.address, address, 256, side.handle));
      first.free();
      using second = pool.allocate(MiB, main);
      assert.equal(second.address, address);
      second.fill(2);
    }, options);
    for (let run = 0; run < 8; run++) {
      graph.launch();
      assertFilled(output, 1);
    }
  });

  contract(`With no other room, a capture joins its side streams itself: ${kind}`, ({ device, newPool }) => {
    const pool = newPool({ limit: "100MiB" });
    const [main, side, options] = open(device, pool);
    const output = pool.allocate(256, main);
    const graph = main.capture(() => {
      for (let i = 0; i < 4; i++) {
        using temporary = pool.allocate(64 * MiB, main);
        temporary.fill(i, HEAD);
        side.wait(main.record());
        output.copyFrom(temporary, { offset: i, byteLength: 1, stream: side });
      }
    }, options);
    graph.launch();
    assert.deepEqual([...output.read(new Uint8Array(4))], [0, 1, 2, 3]);
  });
}

contractOnce(
  "In shared memory, a side stream's temporaries pass to the stream that joins it",
  ({ device, newPool }) => {
    const pool = newPool();
    const memory = pool.graphMemory();
    const main = device.createStream();
    main.capture(() => {
      for (let i = 0; i < 8; i++) {
        const side = device.createStream();
        side.wait(main.record());
        pool.allocate(16 * MiB, side).free();
        main.wait(side.record());
      }
    }, { memory });
    assert.equal(memory.byteLength, 16 * MiB);
  },
);

contract("A snapshot shows graph memory as a segment of a private pool", ({ device, newPool }) => {
  const pool = newPool({ history: true, debug: true });
  const stream = device.createStream();
  const memory = pool.graphMemory();
  const shown = () => pool.snapshot().segments.map((s) => [s.segment_pool_id, s.total_size / MiB, s.requested_size]);
  stream.capture(() => {
    using _temporary = pool.allocate(5 * MiB, stream);
    assert.deepEqual(shown(), [[[0, 1], 6, 5 * MiB]]);
    checkPools(device);
  }, { memory });
  assert.deepEqual(shown(), [[[0, 1], 6, 0]]);
});

for (const backend of DEVICE_BACKENDS) {
  for (const shared of [false, true]) {
    Deno.test(`The error and the report name what a graph holds [simulated, ${backend}, shared: ${shared}]`, () => {
      using device = simulated({ memory: "16GiB" });
      const pool = new MemoryPool(device, { backend, history: true });
      const stream = device.createStream();
      stream.capture(() => pool.allocate(12 * GiB, stream).free(), { memory: shared ? pool.graphMemory() : undefined });
      assert.match(
        failure(() => pool.allocate(8 * GiB)).message,
        /cause is open graphs( and graph memory)?, which hold 12.00 GiB/,
      );
      const recording = readSnapshot(JSON.parse(JSON.stringify(pool.snapshot())));
      assert.match(analyze(recording).failure.text, /cause was open graphs, which held 12.00 GiB/);
    });
  }
}

contractOnce("Staging memory that graphs hold does not make a later write block", ({ device, newPool, probes }) => {
  const pool = newPool();
  const stream = device.createStream();
  const x = pool.allocate(4 * MiB, stream);
  const data = new Uint8Array(4 * MiB);
  for (let i = 0; i < 20; i++) stream.capture(() => x.write(data));
  assert.ok(pool.stats().stagingBytes >= 80 * MiB);
  probes.busy(stream);
  assert.deepEqual(driverCalls(device, () => x.write(data)).filter((name) => /^(upload|sync)/.test(name)), []);
});

/** Passes a tag from end to end of temporaries of these sizes, of which two are live at a time. */
function chain(pool, stream, output, sizes, tag, each = () => {}) {
  let input;
  for (const size of sizes) {
    const next = pool.allocate(size, stream);
    const end = next.subarray(size - 256);
    if (input === undefined) next.fill(tag, HEAD);
    else next.copyFrom(input.subarray(input.byteLength - 256));
    end.copyFrom(next, HEAD);
    each();
    input?.free();
    input = next;
  }
  output.copyFrom(input.subarray(input.byteLength - 256));
  input.free();
}

contract("Holes in graph memory are lent, so it holds little more than a capture has live", ({ device, newPool }) => {
  const pool = newPool({ history: true });
  const stream = device.createStream();
  const output = pool.allocate(256, stream);
  const memory = pool.graphMemory();
  const batches = [3, 16, 7, 11];
  const shown = () => pool.snapshot().segments.reduce((sum, { total_size }) => sum + total_size, 0);
  const check = () => {
    checkPools(device);
    assert.equal(shown(), pool.stats().reservedBytes);
  };
  const sizes = (batch) => [2, 6, 2, 2, 6, 1, 3, 5, 2, 6].map((width) => (batch * width * 4 - 0.25) * MiB);
  const graphs = batches.map((batch) =>
    stream.capture(() => chain(pool, stream, output, sizes(batch), batch, check), { memory })
  );
  const held = memory.byteLength;
  const fails = () => chain(pool, stream, output, sizes(30), 0, () => assert.ok(memory.byteLength < 900 * MiB));
  assert.ok(held <= 1.05 * 16 * 32 * MiB, `${held / MiB} MiB`);
  assert.throws(() => stream.capture(fails, { memory }), assert.AssertionError);
  assert.equal(memory.byteLength, held);
  graphs.forEach((graph, i) => {
    graph.launch();
    assertFilled(output, batches[i]);
  });
  check();
});

Deno.test("If no view can be had, a capture goes on top instead", () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const stream = device.createStream();
  const output = pool.allocate(256, stream);
  const memory = pool.graphMemory();
  const { driver } = device.context;
  driver.machine.gpus[0].addressCap = driver.census().addresses;
  stream.capture(() => chain(pool, stream, output, [8, 24, 8, 8, 24].map((size) => size * MiB), 1), { memory })
    .launch();
  assertFilled(output, 1);
  assert.equal(memory.byteLength, 40 * MiB);
});

Deno.test("However many graphs of many temporaries there are, they hold about what the largest has live", () => {
  using device = simulated();
  const stream = device.createStream();
  const batches = Array.from({ length: 24 }, (_, i) => 64 + 8 * (i + 1));
  for (const order of [batches, batches.toReversed()]) {
    using pool = new MemoryPool(device);
    using memory = pool.graphMemory();
    const { addresses } = device.context.driver.census();
    const graphs = order.map((batch) =>
      stream.capture(() => {
        const random = seededRandom(1);
        const live = [];
        for (let i = 0; i < 300; i++) {
          live.push(pool.allocate(batch * (1 + random(64)) * 16384, stream));
          if (live.length > 6) live.splice(random(7), 1)[0].free();
        }
        for (const buffer of live) buffer.free();
      }, { memory })
    );
    assert.ok(memory.byteLength <= 1.06 * pool.stats().peakAllocatedBytes, `${memory.byteLength}`);
    for (const graph of graphs) graph.close();
    assert.equal(device.context.driver.census().addresses, addresses, "a closed graph's views have gone");
  }
});

Deno.test("If a loan is refused, a capture still takes its room from the cache", () => {
  using device = simulated();
  const pool = new MemoryPool(device, { backend: "expandable", limit: "100MiB", initialSize: "56MiB" });
  const stream = device.createStream();
  const memory = pool.graphMemory();
  const { driver } = device.context;
  driver.machine.gpus[0].addressCap = driver.census().addresses;
  stream.capture(() => {
    const first = pool.allocate(20 * MiB, stream);
    using _second = pool.allocate(2 * MiB, stream);
    first.free();
    pool.allocate(30 * MiB, stream).free();
  }, { memory });
  assert.ok(memory.byteLength >= 32 * MiB && memory.byteLength <= 52 * MiB);
});

contract("An allocateAsync that has to wait in a shared capture is an ordinary one", async ({ device, newPool }) => {
  const pool = newPool({ limit: "8MiB" });
  const stream = device.createStream();
  const held = pool.allocate(8 * MiB);
  let waiting;
  stream.capture(() => void (waiting = pool.allocateAsync(256, { stream })), { memory: pool.graphMemory() });
  held.free();
  (await waiting).free();
  pool.emptyCache();
  assert.deepEqual([pool.stats().small.liveBuffers, pool.stats().reservedBytes], [0, 0]);
});
