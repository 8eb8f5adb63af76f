// The decoder example, as its clients see it, against a forward pass that shares only the weights with it.
import assert from "node:assert/strict";
import { cutStage, cutTensors, seededWeights, STAGE_BYTES, WEIGHT_BYTES } from "../../examples/decoder/model.ts";
import { serveDecoder } from "../../examples/decoder/server.ts";
import { Service } from "../../examples/decoder/service.ts";
import { TWINS } from "../../examples/decoder/twins.ts";
import { saveWeights } from "../../examples/decoder/weights.ts";
import { openDevice } from "../../mod.ts";
import { assertNoLeaks, KiB, MiB, NO_GPU, simulated, tempDir, testUnless } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";

const WEIGHTS = seededWeights(1);
const MODEL = cutTensors(WEIGHTS);
const WIDTH = 64;
// Five pages. Small buffers and the graphs take one each, which leaves six of the key-value cache's eight slots.
const OPTIONS = { weights: WEIGHTS, limit: 10 * MiB, tenantLimit: 128 * KiB, maxTenants: 3 };
const KV_BYTES = 'gpupool_labelled_bytes{label="key-value cache"}';
const PREFIX_BYTES = 'gpupool_labelled_bytes{label="prefix cache"}';

// The reference is in doubles, which do not wrap: an overflow in a kernel would show as a difference.
function times(x, matrix) {
  const sums = new Float64Array(matrix.length / x.length);
  let at = 0;
  for (let i = 0; i < x.length; i++) {
    for (let j = 0; j < sums.length; j++) sums[j] += x[i] * matrix[at++];
  }
  for (let j = 0; j < sums.length; j++) sums[j] = Math.floor(sums[j] / 256);
  return sums;
}

function normalized(x) {
  let largest = 1;
  for (const value of x) largest = Math.max(largest, Math.abs(value));
  return x.map((value) => Math.trunc(value * 127 / largest));
}

function plus(a, b) {
  return a.map((value, i) => value + b[i]);
}

/** What the last of some positions takes from them all. Each is a query, a key and a value, end to end. */
function attention(qkvs) {
  const query = qkvs.at(-1);
  const sums = new Float64Array(WIDTH);
  const scores = qkvs.map((qkv) => {
    let dot = 0;
    for (let i = 0; i < WIDTH; i++) dot += query[i] * qkv[WIDTH + i];
    return Math.floor(dot / 2 ** 15);
  });
  const best = Math.max(...scores);
  let total = 0;
  scores.forEach((score, p) => {
    if (best - score > 8) return;
    const share = 2 ** (8 + score - best);
    for (let i = 0; i < WIDTH; i++) sums[i] += share * qkvs[p][2 * WIDTH + i];
    total += share;
  });
  return sums.map((sum) => Math.trunc(sum / total));
}

/** The greedy choice after each of a sequence's last `count` tokens, from one pass over the whole of it. */
function reference(sequence, count, blocks = []) {
  let xs = sequence.map((token, p) =>
    new Float64Array(WIDTH).map((_, i) => MODEL.tokens[token * WIDTH + i] + MODEL.positions[p * WIDTH + i])
  );
  for (const { qkv, mix, up, down } of MODEL.layers) {
    const qkvs = xs.map((x) => times(normalized(x), qkv));
    xs = xs.map((x, p) => plus(x, times(attention(qkvs.slice(0, p + 1)), mix)));
    xs = xs.map((x) => plus(x, times(times(normalized(x), up).map((value) => Math.max(value, 0)), down)));
  }
  const choices = xs.slice(-count).map((x) => {
    for (const { up, down } of blocks) {
      x = plus(
        x,
        times(times(normalized(x), up).map((value) => Math.max(value, 0)), down),
      );
    }
    const logits = times(normalized(x), MODEL.head);
    const [second, first] = logits.toSorted().slice(-2);
    return { token: logits.indexOf(first), margin: first - second };
  });
  return { tokens: choices.map(({ token }) => token), margins: choices.map(({ margin }) => margin) };
}

/** If every token is the reference's choice after those before it, then greedy decoding gives just these tokens. */
function assertCorrect({ prompt, count, answer }) {
  assert.deepEqual(answer, reference([...new TextEncoder().encode(prompt), ...answer.tokens.slice(0, -1)], count));
}

/** Checks the text format, and returns the values by name and labels. */
function parseMetrics(text) {
  const samples = {};
  const families = new Set();
  for (const family of text.split(/^(?=# HELP )/m)) {
    const [, name, type, lines] = /^# HELP ([a-z_]+) .+\n# TYPE \1 (counter|gauge)\n((?:.+\n)*)$/.exec(family) ??
      assert.fail(family);
    assert.equal(type === "counter", name.endsWith("_total"), name);
    assert.ok(!families.has(name), name);
    families.add(name);
    for (const line of lines.split("\n").slice(0, -1)) {
      const [, key, own, value] = /^(([a-z_]+)(?:\{[a-z_]+="(?:[^"\\]|\\["\\n])*"\})?) (\d+)$/.exec(line) ??
        assert.fail(line);
      assert.ok(own === name && !(key in samples), line);
      samples[key] = Number(value);
    }
  }
  return samples;
}

function clientOf({ url }) {
  async function send(path, options = {}) {
    const response = await fetch(url + path, { method: "POST", ...options });
    return { status: response.status, text: await response.text(), headers: response.headers };
  }
  async function generate(tenant, prompt, count, signal) {
    const query = new URLSearchParams({ tenant, tokens: count });
    const { status, text } = await send(`/generate?${query}`, { body: prompt, signal });
    assert.equal(status, 200, text);
    return { prompt, count, answer: JSON.parse(text) };
  }
  async function metrics() {
    const { text, headers } = await send("/metrics", { method: "GET" });
    assert.equal(headers.get("content-type"), "text/plain; version=0.0.4; charset=utf-8");
    return parseMetrics(text);
  }
  /** The bound only turns a hang into a failure. */
  async function until(key, value) {
    let now;
    for (let polls = 0; (now = await metrics())[key] !== value; polls++) {
      assert.ok(polls < 5000, `${key} never came to ${value}: ${Deno.inspect(now)}`);
    }
  }
  /** Fills a tenant's budget with a request of a thousand steps, so that its others queue. Returns a way to hang up. */
  async function occupy(tenant) {
    const controller = new AbortController();
    const ended = generate(tenant, "z".repeat(896), 128, controller.signal).catch((error) => error);
    await until(`gpupool_budget_allocated_bytes{tenant="${tenant}"}`, OPTIONS.tenantLimit);
    return async () => {
      controller.abort();
      assert.equal((await ended).name, "AbortError");
    };
  }
  return { send, generate, metrics, until, occupy };
}

/** Afterwards no request holds anything, the limit has held, and closing gives everything back. */
function serving(name, body) {
  async function run(device) {
    try {
      let pool;
      {
        await using server = await serveDecoder(device, OPTIONS);
        pool = server.service.pool;
        await body(clientOf(server), pool);
        assert.deepEqual(Object.keys(pool.bytesByLabel()).filter((label) => label !== "prefix cache").sort(), [
          "key-value cache",
          "step",
          "weights",
        ]);
        for (const budget of server.service.budgets.values()) {
          const { liveBuffers, waitingAllocations, peakAllocatedBytes } = budget.stats();
          assert.deepEqual([liveBuffers, waitingAllocations], [0, 0]);
          assert.ok(peakAllocatedBytes <= OPTIONS.tenantLimit);
        }
        assert.ok(pool.stats().peakReservedBytes <= OPTIONS.limit);
        checkPools(device);
      }
      assert.deepEqual([pool.stats().liveBuffers, pool.stats().reservedBytes], [0, 0]);
    } finally {
      device.close();
    }
    if (device.simulated) assertNoLeaks(device.context.driver);
  }
  Deno.test(`${name} [simulated]`, () => run(simulated({ kernels: TWINS })));
  testUnless(NO_GPU, `${name} [cuda]`, () => run(openDevice()));
}

serving("The decoder's tokens are right, varied, and depend on the start of the prompt", async ({ generate }) => {
  const results = await Promise.all([..."ABC"].map((first) => generate("a", `${first} cat sat on the mat`, 40)));
  results.forEach(assertCorrect);
  for (const { answer } of results) assert.ok(new Set(answer.tokens).size >= 20, `${answer.tokens}`);
  assert.equal(new Set(results.map(({ answer }) => `${answer.tokens}`)).size, 3);
});

serving("The decoder batches more requests than fit, and evicts prefixes to grow its cache", async (client) => {
  const { generate, metrics, until, occupy } = client;
  const results = [];
  // These prefixes spill into a page that the key-value cache will want.
  const story = Array.from({ length: 60 }, (_, i) => i * i).join(" ");
  for (let i = 0; i < 9; i++) results.push(await generate("a", `${story}${i}?`, 3));
  const before = await metrics();
  assert.equal(before.decoder_prefix_hits_total, 8);
  assert.equal(before.decoder_prefix_evictions_total, 0);
  assert.ok(before[PREFIX_BYTES] > 2 * MiB);
  assert.equal(before[KV_BYTES], MiB);

  const hangUps = [await occupy("a"), await occupy("b")];
  const burst = Array.from({ length: 24 }, (_, i) => generate("ab"[i % 2], `${i}: ${story.slice(0, i)}`, 6 + i % 11));
  await until("gpupool_waiting_allocations", 24);
  // Two tenants' queues do not hold up a third.
  results.push(await generate("c", "Me first", 2));
  await Promise.all(hangUps.map((hangUp) => hangUp()));
  results.push(...await Promise.all(burst));
  await until("decoder_requests_in_flight", 0);
  results.forEach(assertCorrect);

  const after = await metrics();
  const sizes = Object.keys(after).filter((key) => key.startsWith("decoder_steps_total"));
  assert.ok(sizes.length >= 3, `${sizes}`);
  assert.ok(after[KV_BYTES] > 2 * MiB && after[KV_BYTES] <= 6 * MiB, "it has grown by pages, until the limit");
  assert.ok(after.decoder_prefix_evictions_total > 0 && after.gpupool_failed_allocations_total > 0);
  assert.equal(after.gpupool_peak_reserved_bytes, OPTIONS.limit);
  assert.equal(after.gpupool_graph_bytes, before.gpupool_graph_bytes);
  assert.ok(after.gpupool_graph_bytes <= 2 * MiB, "the graphs share a page");
  assert.equal(after.decoder_abandoned_requests_total, 2);
});

serving("The decoder finishes its requests before it sleeps, and wakes with its prefixes", async (client) => {
  const { send, generate, metrics, until, occupy } = client;
  const prompt = "A prompt that is long enough to keep";
  const hangUp = await occupy("a");
  const inFlight = [0, 1, 2].map((i) => generate("a", `${i} ${prompt}`, 10));
  await until("gpupool_waiting_allocations", 3);
  const sleeps = [send("/sleep"), send("/sleep")];
  await until("decoder_accepting", 0);
  assert.equal((await send("/generate", { body: prompt })).status, 503);
  await hangUp();
  const results = await Promise.all(inFlight);
  for (const { status } of await Promise.all(sleeps)) assert.equal(status, 200);

  const asleep = await metrics();
  const refused = await send("/generate", { body: prompt });
  assert.deepEqual([asleep.gpupool_asleep, asleep.gpupool_reserved_bytes], [1, 0]);
  assert.deepEqual([refused.status, refused.text], [503, "The model is asleep: POST /wake first\n"]);

  for (const { status } of await Promise.all([send("/wake"), send("/wake")])) assert.equal(status, 200);
  // Tenant b must not get the prefix that a left.
  results.push(...await Promise.all([generate("a", `1 ${prompt}`, 12), generate("b", `2 ${prompt}`, 12)]));
  assert.equal((await metrics()).decoder_prefix_hits_total, asleep.decoder_prefix_hits_total + 1);
  results.forEach(assertCorrect);
  // It can be closed asleep, too.
  assert.equal((await send("/sleep")).status, 200);
});

serving("The decoder takes memory back from clients that leave", async ({ generate, metrics, until, occupy }) => {
  const hangUp = await occupy("a");
  const controller = new AbortController();
  const queued = assert.rejects(generate("a", "Never mind", 4, controller.signal), { name: "AbortError" });
  await until("gpupool_waiting_allocations", 1);
  controller.abort();
  await queued;
  await until("gpupool_waiting_allocations", 0);
  await hangUp();
  await until("decoder_abandoned_requests_total", 2);
  assertCorrect(await generate("a", "Next", 4));
  const after = await metrics();
  assert.equal(after['gpupool_budget_allocations_total{tenant="a"}'], 2);
  assert.equal(after[KV_BYTES], MiB, "the slot was used again");
});

serving("The decoder says why it refuses a request, and reports its figures", async (client, pool) => {
  const { send, generate, metrics } = client;
  for (const tenant of ["default", "b", 'x"\\\n']) await generate(tenant, "Hello", 2);
  for (
    const [path, body, status, message] of [
      ["/generate", "x".repeat(5000), 413, /prompt of 5000 bytes is too long: the most is 1023/],
      ["/generate", "", 400, /prompt is empty/],
      ["/generate?tokens=0", "x", 400, /whole number from 1 up, not "0"/],
      ["/generate?tokens=1.5", "x", 400, /whole number from 1 up, not "1.5"/],
      ["/generate?tokens=25", "x".repeat(1000), 400, /25 tokens: a prompt of 1000 bytes leaves room for 24/],
      ["/generate?tokens=129", "x", 413, /129 tokens can never fit[^]*budget "default"/],
      ["/generate?tenant=", "x", 400, /1 to 64 characters, not ""/],
      ["/generate?tenant=d", "x", 429, /tenant "d": there are 3 already/],
      ["/metrics", "", 405, /takes GET, not POST/],
      ["/absent", "", 404, /no route \/absent/],
    ]
  ) {
    const response = await send(path, { body });
    assert.equal(response.status, status, path);
    assert.match(response.text, message);
  }
  const figures = await metrics();
  const stats = pool.stats();
  assert.equal(figures.gpupool_reserved_bytes, stats.reservedBytes);
  assert.equal(figures.gpupool_allocations_total, stats.allocations);
  assert.equal(figures['gpupool_class_live_buffers{size="small"}'], stats.small.liveBuffers);
  assert.equal(figures['gpupool_labelled_bytes{label="weights"}'], WEIGHT_BYTES);
  assert.equal(figures['gpupool_budget_failed_allocations_total{tenant="default"}'], 1);
  assert.equal(figures[String.raw`gpupool_budget_limit_bytes{tenant="x\"\\\n"}`], OPTIONS.tenantLimit);
});

Deno.test("The decoder closes once it has answered its requests, and waits for no silent connection", async () => {
  using device = simulated({ kernels: TWINS });
  const server = await serveDecoder(device, OPTIONS);
  const { hostname, port } = new URL(server.url);
  using silent = await Deno.connect({ hostname, port: Number(port) });
  const answered = clientOf(server).generate("default", "Hello", 20);
  while (server.service.inFlight.size === 0) await new Promise(setImmediate);
  await server[Symbol.asyncDispose]();
  await answered;
  assert.equal(await silent.read(new Uint8Array(1)), null);
});

Deno.test("The decoder saves and loads its weights, and runs under a limit that is smaller than they are", async () => {
  using device = NO_GPU ? simulated({ kernels: TWINS }) : openDevice();
  const weights = seededWeights(1, 5);
  const blocks = [0, 1, 2, 3, 4].flatMap((stage) => cutStage(weights.subarray(WEIGHT_BYTES + stage * STAGE_BYTES)));
  using dir = tempDir();
  const path = `${dir.path}/decoder.safetensors`;
  {
    using first = await Service.open(device, { ...OPTIONS, weights });
    await saveWeights(first.weights, path);
  }
  let loaded = 0;
  using service = await Service.open(device, { ...OPTIONS, weights: path, onProgress: (done) => loaded = done });
  assert.equal(loaded, 5 * STAGE_BYTES);
  const prompt = new TextEncoder().encode("Hi");
  const answer = await service.complete({ tenant: "a", prompt, count: 3, signal: new AbortController().signal });
  assert.deepEqual(answer, reference([...prompt, ...answer.tokens.slice(0, -1)], 3, blocks));
  assert.ok(weights.length > 10 * MiB && service.pool.stats().restoredBytes > 0);
});
