import assert from "node:assert/strict";
import { MemoryPool, PinnedPool } from "../../mod.ts";
import { PoolBuffer } from "../../src/storage/buffer.ts";
import { assertFilled, contract, contractOnce, driverCalls, KiB, MiB, simulated } from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";

const ROUNDS = [1, 2, 3];
const first = (bytes) => bytes[0];
const waits = (calls) => calls.filter((name) => name === "waitEvent").length;

/** Each gives 1, 2, 3. `slow(stream)` holds a stream up. */
const PROGRAMS = {
  "a copy from another stream's buffer"({ pool, a, b, slow }) {
    const [x, y] = [pool.allocate(4, a), pool.allocate(4, b)];
    return ROUNDS.map((v) => {
      slow(a);
      x.fill(v);
      y.copyFrom(x);
      return first(y.read());
    });
  },
  "a read after a fill on another stream"({ pool, a, slow }) {
    const x = pool.allocate(4);
    return ROUNDS.map((v) => {
      slow(a);
      x.fill(v, { stream: a });
      return first(x.read());
    });
  },
  "a graph of a copy that names no stream": (env) => throughGraph(env, {}),
  "a graph of a copy that names its stream": (env) => throughGraph(env, { stream: env.a }),
  async "a view after a copy from another stream"({ pool, pinned, a, slow }) {
    const [x, h] = [pool.allocate(4, a), pinned.allocate(4)];
    const seen = [];
    for (const v of ROUNDS) {
      slow(a);
      x.fill(v);
      h.copyFrom(x);
      await h.stream.done();
      seen.push(first(h.view()));
    }
    return seen;
  },
  "uploads from one pinned buffer"({ pool, pinned, a, slow }) {
    const h = pinned.allocate(4);
    const uploaded = ROUNDS.map((v) => {
      const x = pool.allocate(4, a);
      slow(a);
      h.view().fill(v);
      x.copyFrom(h);
      return x;
    });
    return uploaded.map((x) => first(x.read()));
  },
  "downloads through one pinned buffer"({ pool, pinned, a, slow }) {
    const [x, h] = [pool.allocate(4, a), pinned.allocate(4)];
    return Promise.all(ROUNDS.map((v) => {
      slow(a);
      x.fill(v);
      h.copyFrom(x);
      return h.readAsync().then(first);
    }));
  },
};

function throughGraph({ device, pool, a, slow }, options) {
  const [x, y] = [pool.allocate(4), pool.allocate(4)];
  const graph = a.capture(() => y.copyFrom(x, options));
  return ROUNDS.map((v) => {
    slow(v % 2 ? device.defaultStream : a);
    x.fill(v);
    graph.launch();
    return first(y.read());
  });
}

for (const [name, program] of Object.entries(PROGRAMS)) {
  contractOnce(
    `With no waits, ${name} gives each round's bytes`,
    async ({ device, newPool, newPinnedPool, probes }) => {
      const [a, b] = [device.createStream(), device.createStream()];
      const slow = (stream) => probes.busy(stream, 5);
      assert.deepEqual(await program({ device, pool: newPool(), pinned: newPinnedPool(), a, b, slow }), ROUNDS);
    },
  );
}

contractOnce("A program on one stream records no event, and waits for none", ({ device, newPool, probes }) => {
  const pool = newPool();
  const stream = device.createStream();
  const weights = pool.allocate(KiB, stream);
  const calls = driverCalls(device, () => {
    for (let i = 0; i < 200; i++) {
      using x = pool.allocate(KiB, stream);
      using part = x.subarray(0, 256);
      x.fill(1);
      part.copyFrom(weights, { byteLength: 256 });
      probes.blend.launch({ grid: 1, block: 32 }, part, weights, 64, 0);
    }
  });
  assert.deepEqual(calls.filter((name) => /Event|sync[A-Z]/.test(name)), []);
});

contractOnce("Readers, and parts that do not overlap, do not wait for each other", ({ device, newPool, probes }) => {
  const pool = newPool();
  const streams = [device.createStream(), device.createStream()];
  const [weights, whole] = [pool.allocate(KiB), pool.allocate(2 * KiB)];
  const round = () =>
    streams.forEach((stream, i) => {
      probes.blend.launch({ grid: 1, block: 32, stream }, whole.subarray(i * KiB, (i + 1) * KiB), weights, 256, 0);
    });
  probes.busy(device.defaultStream, 20);
  weights.fill(0);
  assert.ok(waits(driverCalls(device, round)) >= 2, "each waits for the weights");
  assert.equal(waits(driverCalls(device, () => ROUNDS.forEach(round))), 0);
  assert.equal(waits(driverCalls(device, () => weights.fill(1))), 2, "a write waits for both");
});

contractOnce("A pipeline takes the events that a program would record, however far ahead it is queued", (env) => {
  const { device, probes } = env;
  const [upload, compute, download] = ROUNDS.map(() => device.createStream());
  const parts = (buffer) => Array.from({ length: 100 }, (_, i) => buffer.subarray(256 * i, 256 * (i + 1)));
  const [onGpu, onHost] = [env.newPool(), env.newPinnedPool()].map((pool) => parts(pool.allocate(25600, upload)));
  const weights = env.newPool().allocate(256, compute);
  for (const ahead of [0, 8, 100]) {
    const run = () => {
      probes.busy(upload, 30);
      for (let i = -ahead; i < 100; i++) {
        onGpu[i + ahead]?.copyFrom(onHost[i + ahead]);
        if (i < 0) continue;
        for (let n = 0; n < 4; n++) {
          probes.blend.launch({ grid: 1, block: 32, stream: compute }, onGpu[i], weights, 64, 0);
        }
        onHost[i].copyFrom(onGpu[i], { stream: download });
      }
      download.synchronize();
    };
    run();
    const calls = driverCalls(device, run);
    const records = calls.filter((name) => name === "recordEvent").length;
    assert.ok(records >= 160 && records <= 202 && waits(calls) <= 202, `${ahead}: ${records}, ${waits(calls)}`);
  }
});

contractOnce("A wait that the program has made, at first or second hand, is not made again", (env) => {
  const { device, probes } = env;
  const [a, b, c] = ROUNDS.map(() => device.createStream());
  const x = env.newPool().allocate(KiB, a);
  probes.busy(a, 20);
  x.fill(1);
  b.wait(a.record());
  assert.equal(waits(driverCalls(device, () => x.fill(2, { stream: b }))), 0);
  c.wait(b.record());
  a.wait(c.record());
  assert.equal(waits(driverCalls(device, () => x.fill(3))), 0);
  assertFilled(x, 3);
});

contractOnce("Driver calls do not grow with a graph's buffers, nor with an input's graphs", (env) => {
  const { device } = env;
  const pool = env.newPool();
  const stream = device.createStream();
  const input = env.newPinnedPool().allocate(4);
  const outputs = Array.from({ length: 1000 }, () => pool.allocate(4));
  const graphs = outputs.map((output) => stream.capture(() => output.copyFrom(input)));
  const all = stream.capture(() => outputs.forEach((output) => output.copyFrom(input)));
  for (const v of ROUNDS) {
    for (const graph of graphs) graph.launch();
    assert.ok(driverCalls(device, () => all.launch()).length <= 3);
    assert.ok(driverCalls(device, () => input.write(Uint8Array.of(v, v, v, v))).length <= 2);
    assert.ok(driverCalls(device, () => all.launch()).length <= 3);
    assertFilled(outputs[v], v);
  }
});

Deno.test("The record of uses stays bounded however long a buffer lives [simulated]", () => {
  using device = simulated();
  const x = new MemoryPool(device).allocate(MiB);
  const streams = ROUNDS.map(() => device.createStream());
  const { uses } = PoolBuffer.viewOf(x).storage;
  const y = new MemoryPool(device).allocate(4);
  let most = 0;
  for (let i = 0; i < 20_000; i++) {
    x.fill(1, { offset: 37 * i, byteLength: 4, stream: streams[i % 3] });
    if (i % 10 === 0) {
      using stream = device.createStream();
      y.copyFrom(x, { byteLength: 4, sourceOffset: MiB - 4, stream });
      if (i % 100 === 0) stream.synchronize();
    }
    most = Math.max(most, i % 50 === 0 ? uses.size : 0);
  }
  assert.ok(most > 0 && most < 5000, `${most} entries`);
  assert.ok(device.context.timelines.size < 50);
});

contract("A buffer that a capture placed over a temporary keeps what is written to it afterwards", (env) => {
  const { device, probes: { blend, stamp } } = env;
  const pool = env.newPool();
  const [stream, side] = [device.createStream(), device.createStream()];
  const one = { grid: 1, block: 32 };
  const [output, zero] = [pool.allocate(4), pool.allocate(4)];
  const word = (buffer) => buffer.read(new Uint32Array(1))[0];
  let input;
  let sum;
  zero.fill(0);
  const graph = stream.capture(() => {
    side.wait(stream.record());
    const temporaries = [stream, side].map((on) => {
      const temporary = pool.allocate(4);
      stamp.launch({ ...one, stream: on }, temporary, 1, 99, 200);
      return temporary;
    });
    stream.wait(side.record());
    const addresses = temporaries.map(({ address }) => address);
    for (const temporary of temporaries) temporary.free();
    [input, sum] = [pool.allocate(4), pool.allocate(4)];
    assert.deepEqual([input.address, sum.address].sort(), addresses.sort());
    output.copyFrom(input, { stream: side });
    blend.launch(one, sum, zero, 1, 0);
  });
  graph.launch();
  const reset = side.capture(() => stamp.launch(one, sum, 1, 2, 0));
  for (const v of ROUNDS) {
    input.write(Uint32Array.of(v));
    reset.launch();
    graph.launch();
    graph.launch(side);
    assert.deepEqual([word(output), word(input), word(sum)], [v, v, 31 * (31 * 2 + 1) + 1]);
  }
  for (const resource of [graph, reset, input, sum, output, zero]) resource[Symbol.dispose]();
  pool.emptyCache();
  assert.equal(pool.stats().reservedBytes, 0);
});

contractOnce("In a capture, the host may touch only the pinned bytes that it has not used", (env) => {
  const x = env.newPool().allocate(4);
  const host = env.newPinnedPool().allocate(256);
  env.device.createStream().capture(() => {
    assert.ok(host.address > 0);
    for (let at = 0; at < 256; at += 8) {
      host.subarray(at, at + 4).view().fill(1);
      x.copyFrom(host, { sourceOffset: at, byteLength: 4 });
    }
    host.fill(2, { offset: 100, byteLength: 4 });
    for (const touch of [() => host.view(), () => host.fill(1)]) assert.throws(touch, /capture has used those bytes/);
  });
});

contractOnce(
  "Another stream's first use follows the work through a buffer's address",
  ({ device, newPool, probes }) => {
    const [a, b] = [device.createStream(), device.createStream()];
    const x = newPool().allocate(4, a);
    a.record();
    probes.stampAt.launch({ grid: 1, block: 1, stream: a }, x.address, 1, 7, 5000);
    assert.equal(x.read(undefined, { stream: b })[0], 7);
  },
);

contractOnce("Graphs over many interleaved parts, which do not overlap, do not wait for each other", (env) => {
  const x = env.newPool().allocate(KiB);
  const graphs = [0, 4].map((first) =>
    env.device.createStream().capture(() => {
      for (let offset = first; offset < KiB; offset += 8) x.fill(first, { offset, byteLength: 4 });
    })
  );
  const launchAll = () => graphs.forEach((graph) => graph.launch());
  launchAll();
  assert.equal(waits(driverCalls(env.device, () => ROUNDS.forEach(launchAll))), 0);
});

Deno.test("The simulator reports a view that is changed under a queued copy", () => {
  using device = simulated();
  const x = new MemoryPool(device).allocate(4);
  const h = new PinnedPool(device).allocate(8);
  const kept = h.view().fill(1);
  x.copyFrom(h, { byteLength: 4 });
  kept[7] = 2;
  assertFilled(x, 1);
  x.copyFrom(h, { byteLength: 4 });
  kept[0] = 2;
  assert.throws(() => x.read(), /changed while a copy of 4 bytes from it was queued.*Call view\(\) again/);
});

Deno.test("done() covers the work on every stream, and no other buffer's [simulated]", async () => {
  using device = simulated();
  const pool = new MemoryPool(device);
  const [a, b, c] = ROUNDS.map(() => device.createStream());
  const [x, y] = [pool.allocate(8, a), pool.allocate(8, c)];
  loadProbes(device).busy(c);
  y.fill(1);
  x.fill(1, { byteLength: 4 });
  x.fill(2, { offset: 4, stream: b });
  await x.done();
  assert.deepEqual([a, b, c].map(({ timeline }) => timeline.idle()), [true, true, false]);
});
