// A small language-model server that keeps within a fixed amount of GPU memory.
//
//   deno run --allow-ffi --allow-net=127.0.0.1 examples/decoder/main.ts [port]
//   curl -d 'Once upon a time' '127.0.0.1:8000/generate?tokens=8&tenant=alice'
//   curl -X POST 127.0.0.1:8000/sleep
//   curl -X POST 127.0.0.1:8000/wake
//   curl 127.0.0.1:8000/metrics
//
// Where the pool's features are used:
//
//   network.ts       graphMemory() for a graph per batch size, subarray() for the weights, readAsync() for each step
//   kv_cache.ts      allocateResizable() for a cache that grows under those graphs
//   prefix_cache.ts  tryAllocate() and onPressure for a cache that gives way
//   service.ts       budget() and allocateAsync() for each tenant, sleep() and wake()
//   metrics.ts       stats() and bytesByLabel()
import { type Device, deviceCount, openDevice } from "@gpupool/cuda";
import { createSimulatedDevice } from "@gpupool/cuda/testing";
import { seededWeights } from "./model.ts";
import { serveDecoder } from "./server.ts";
import { TWINS } from "./twins.ts";

function anyDevice(): Device {
  if (deviceCount() > 0) return openDevice();
  console.log("There is no GPU, so the model runs on a simulated one.");
  return createSimulatedDevice({ kernels: TWINS });
}

const [port = "8000"] = Deno.args;
if (!/^\d+$/.test(port) || Number(port) > 65535) {
  console.error(`The port must be a number from 0 to 65535, not ${JSON.stringify(port)}`);
  Deno.exit(2);
}

const device = anyDevice();
const options = { weights: seededWeights(1), limit: "32MiB", tenantLimit: "1MiB", maxTenants: 16 };
const { url } = await serveDecoder(device, options, Number(port)).catch((error) => {
  if (error.code !== "EADDRINUSE") throw error;
  console.error(`Port ${port} is in use. Give another as the first argument.`);
  Deno.exit(1);
});
console.log(`${device.name} is listening on ${url}`);
