import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { createSimulatedDevice } from "../../src/entry/testing.ts";
import { deno, GiB, ROOT } from "../support/contract.ts";

const CONFIG = JSON.parse(Deno.readTextFileSync(new URL("deno.json", ROOT)));

Deno.test("The documented defaults and the version hold", async () => {
  using device = createSimulatedDevice();
  assert.equal(device.memoryInfo().total, 16 * GiB);
  const settings = (options) => new MemoryPool(device, options).summary().split("\n")[0];
  assert.match(settings(), /\(backend mempool, no limit\)$/);
  assert.match(settings({ history: true }), /history of 100,000 events\)$/);
  assert.equal((await deno(["run", CONFIG.exports["./cli"], "--version"])).stdout, `gpupool ${CONFIG.version}\n`);
});
