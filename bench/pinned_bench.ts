import { MemoryPool, PinnedPool } from "../mod.ts";
import { MiB } from "../src/util/size.ts";
import { device, group, noGpu } from "./device.ts";

const pinned = new PinnedPool(device);
const stream = device.createStream();
const allocation = { group: group("pinned memory, 16 MiB") };

Deno.bench("allocate, free()", { ...allocation, baseline: true }, () => pinned.allocate(16 * MiB).free());

// The simulated device copies the bytes into each view.
Deno.bench("allocate, view(), free()", { ...allocation, ignore: noGpu }, () => {
  const buffer = pinned.allocate(16 * MiB);
  buffer.view()[0] = 1;
  buffer.free();
});

Deno.bench("cudaHostAlloc, cudaFreeHost", { ...allocation, ignore: noGpu }, () => {
  device.context.call((driver) => driver.hostFree(driver.hostAlloc(16 * MiB)));
});

const BYTES = 64 * MiB;
const onGpu = new MemoryPool(device).allocate(BYTES, stream);
const locked = pinned.allocate(BYTES, stream);
const pageable = new Uint8Array(BYTES).fill(1);
const up = { group: "upload 64 MiB", ignore: noGpu };
const down = { group: "download 64 MiB", ignore: noGpu };

Deno.bench("from pinned memory", { ...up, baseline: true }, () => {
  onGpu.copyFrom(locked);
  stream.synchronize();
});

Deno.bench("from a Uint8Array", up, () => onGpu.write(pageable));

Deno.bench("to pinned memory", { ...down, baseline: true }, () => {
  locked.copyFrom(onGpu);
  stream.synchronize();
});

Deno.bench("to a Uint8Array", down, () => void onGpu.read(pageable));
