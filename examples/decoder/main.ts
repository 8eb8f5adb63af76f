// A small language-model server that keeps within a fixed amount of GPU memory.
//
//   deno run --allow-ffi --allow-net=127.0.0.1 examples/decoder/main.ts [port] [--limit 32MiB] [--stages 0]
//   curl -d 'Once upon a time' '127.0.0.1:8000/generate?tokens=8&tenant=alice'
//   curl -X POST 127.0.0.1:8000/sleep
//   curl -X POST 127.0.0.1:8000/wake
//   curl 127.0.0.1:8000/metrics
//
// Each stage adds 2 MiB of weights, so with --stages 16 --limit 16MiB the model is twice as large as its memory.
// --save FILE writes the weights to a safetensors file, and --load FILE reads them from one. Add -RW for those.
//
// Where the pool's features are used:
//
//   weights.ts       loadSafetensors() and saveSafetensors(), allocateSpillable() for the stages
//   network.ts       graphMemory() for a graph per batch size, subarray() for the matrices, readAsync() for each step
//   kv_cache.ts      allocateResizable() for a cache that grows under those graphs
//   prefix_cache.ts  tryAllocate() and onPressure for a cache that gives way
//   service.ts       budget() and allocateAsync() for each tenant, sleep() and wake()
//   metrics.ts       stats() and bytesByLabel()
import { parseArgs } from "node:util";
import { type Device, deviceCount, openDevice } from "@gpupool/cuda";
import { createSimulatedDevice } from "@gpupool/cuda/testing";
import { seededWeights } from "./model.ts";
import { serveDecoder } from "./server.ts";
import { TWINS } from "./twins.ts";
import { saveWeights } from "./weights.ts";

function anyDevice(): Device {
  if (deviceCount() > 0) return openDevice();
  console.log("There is no GPU, so the model runs on a simulated one.");
  return createSimulatedDevice({ kernels: TWINS });
}

function wholeNumber(what: string, text: string, most: number): number {
  if (/^\d+$/.test(text) && Number(text) <= most) return Number(text);
  console.error(`${what} must be a number from 0 to ${most}, not ${JSON.stringify(text)}`);
  Deno.exit(2);
}

function progress(action: string): (done: number, total: number) => void {
  return (done, total) => {
    const line = `\r${action} ${Math.floor(100 * done / total)}% of ${total} bytes${done === total ? "\n" : ""}`;
    if (done === total || Deno.stderr.isTerminal()) Deno.stderr.writeSync(new TextEncoder().encode(line));
  };
}

const { values: { limit, stages, load, save }, positionals } = parseArgs({
  options: {
    limit: { type: "string", default: "32MiB" },
    stages: { type: "string", default: "0" },
    load: { type: "string" },
    save: { type: "string" },
  },
  allowPositionals: true,
});
const port = wholeNumber("The port", positionals[0] ?? "8000", 65535);
const weights = load ?? seededWeights(1, wholeNumber("--stages", stages, 512));
const device = anyDevice();
const options = { weights, onProgress: progress("Loaded"), limit, tenantLimit: "1MiB", maxTenants: 16 };
const { url, service } = await serveDecoder(device, options, port).catch((error) => {
  if (error.code !== "EADDRINUSE") throw error;
  console.error(`Port ${port} is in use. Give another as the first argument.`);
  Deno.exit(1);
});
if (save !== undefined) await saveWeights(service.weights, save, progress("Saved"));
console.log(`${device.name} is listening on ${url}`);
