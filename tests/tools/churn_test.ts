import assert from "node:assert/strict";
import { PTX } from "../../kernels/churn.ptx.ts";
import { DTYPES } from "../../kernels/signatures.ts";
import { TWINS } from "../../kernels/twins.ts";
import { MemoryPool, openDevice } from "../../mod.ts";
import { pooled } from "../../src/tools/cli/churn/allocators.ts";
import { train } from "../../src/tools/cli/churn/train.ts";
import { cli } from "../support/cli.ts";
import { contractOnce, deno, NO_GPU, simulated, testUnless } from "../support/contract.ts";

const SMALL = { width: 37, batch: 12, steps: 6, seed: 5, dtype: "f32", microBatches: 1, checkpoint: false };

function trainOn(device, options) {
  using pool = new MemoryPool(device);
  using module = device.loadModule(PTX);
  using stream = device.createStream();
  const result = train(module, stream, pooled(pool, stream), { ...SMALL, ...options });
  assert.equal(pool.stats().liveBuffers, 0);
  assert.equal(pool.stats().peakRequestedBytes, result.peakRequestedBytes);
  return result;
}

contractOnce("The network learns, and the seed decides everything", ({ device }) => {
  const result = trainOn(device, { steps: 30 });
  assert.ok(result.finalLoss < result.firstLoss / 4);
  assert.ok(result.tensorsPerStep > 190);
  assert.equal(trainOn(device, { steps: 30 }).checksum, result.checksum);
  assert.notEqual(trainOn(device, { steps: 30, seed: 6 }).finalLoss, result.finalLoss);
});

contractOnce("Checkpoints, micro-batches and a graph change no bit; 16-bit types come close", ({ device }) => {
  const plain = trainOn(device, {});
  for (
    const options of [{ checkpoint: true }, { microBatches: 5 }, { checkpoint: true, microBatches: 2, graph: true }]
  ) {
    const result = trainOn(device, options);
    assert.equal(result.checksum, plain.checksum);
    assert.ok(result.peakRequestedBytes < 0.7 * plain.peakRequestedBytes);
  }
  for (const dtype of ["f16", "bf16"]) {
    const { finalLoss, peakRequestedBytes } = trainOn(device, { dtype });
    assert.ok(finalLoss !== plain.finalLoss && Math.abs(finalLoss / plain.finalLoss - 1) < 0.03);
    assert.ok(peakRequestedBytes < 0.6 * plain.peakRequestedBytes);
  }
});

Deno.test("One wrong byte in one activation changes the loss", () => {
  let calls = 0;
  function affine(gpu, z, ...args) {
    TWINS.affine(gpu, z, ...args);
    if (++calls === 40) gpu.write(z + 2, Uint8Array.of(gpu.read(z + 2, new Uint8Array(1))[0] ^ 1));
  }
  using good = simulated();
  using bad = simulated({ kernels: { ...TWINS, affine } });
  assert.notEqual(trainOn(bad, {}).finalLoss, trainOn(good, {}).finalLoss);
});

testUnless(NO_GPU, "The GPU's kernels match their CPU twins bit for bit", () => {
  using gpu = openDevice();
  using cpu = simulated();
  for (const dtype of DTYPES) {
    const options = { dtype, width: 301, microBatches: 2 };
    assert.equal(trainOn(gpu, options).checksum, trainOn(cpu, options).checksum, dtype);
  }
});

const churn = (...args) => deno(["task", "--quiet", "churn", ...args]);
const QUICK = ["--steps", "2", "--width", "64"];

Deno.test("churn --json prints one object for the device it found", async () => {
  const { code, stdout, stderr } = await churn("--json", "--graph", "--preallocate", ...QUICK);
  assert.deepEqual([code, stderr], [0, ""]);
  const result = JSON.parse(stdout);
  assert.deepEqual([result.device, result.identical, result.backendCalls], [NO_GPU ? "simulated" : "cuda", true, 1]);
  assert.ok(result.peakRequestedBytes > 0 && result.finalLoss > 0);
  assert.ok(result.runs.length >= 4 && result.runs.every((run) => run.finalLoss === result.finalLoss));
  assert.ok(result.runs.every((run) => "peakDeviceBytes" in run === !NO_GPU));
});

Deno.test("churn --spill trains under a limit below its peak, with the same loss", async () => {
  const { code, stdout, stderr } = await churn("--json", "--spill", "--steps", "3");
  assert.deepEqual([code, stderr], [0, ""]);
  const { identical, runs, limitBytes, peakReservedBytes, evictedBytes } = JSON.parse(stdout);
  assert.ok(identical && runs.at(-1).allocator === "gpupool, spilling" && evictedBytes > 0);
  assert.ok(peakReservedBytes <= limitBytes && limitBytes < runs[0].peakRequestedBytes);
});

Deno.test("churn says that it is simulated, and why", async () => {
  const { stdout } = await deno(["run", "src/tools/cli/main.ts", "churn", ...QUICK]);
  assert.match(stdout, /SIMULATED.*\nWhy: .*permission[^]*cudaMallocAsync[^]*identical[^]*fragmented/);
  assert.doesNotMatch(stdout, /on the GPU|driver/);
});

Deno.test("churn explains its flags, and names a bad one", async () => {
  assert.match((await cli("churn", "--help")).stdout, /--micro-batches N/);
  assert.equal((await churn("--step", "3")).code, 2);
  for (
    const [args, words] of [
      [["--step", "3"], /Unknown flag --step/],
      [["--steps", "-1"], /--steps .* not -1/],
      [["--steps", "many"], /--steps .* not "many"/],
      [["--seed"], /--seed needs a value/],
      [["--checkpoint=false"], /--checkpoint takes no value/],
      [["--dtype", "f8"], /f32, f16, bf16, not "f8"/],
      [["--batch", "4", "--micro-batches", "5"], /1 to 4, not 5/],
      [["extra"], /Unexpected argument "extra"/],
    ]
  ) {
    const { code, stderr } = await cli("churn", ...args);
    assert.equal(code, 2);
    assert.match(stderr, words);
    assert.doesNotMatch(stderr, /\n +at /);
  }
});
