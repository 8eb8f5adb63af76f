// Uploads, a kernel and downloads on three streams, so that each chunk's copies overlap the others' work.
// It needs no events: each step waits, on the GPU, for the one before it on the same chunk.
// Run it with: deno run --allow-ffi examples/pipeline.ts
import { type Device, MemoryPool, PinnedPool } from "@gpupool/cuda";
import { anyDevice, loadScale } from "./scale.ts";

const IN_FLIGHT = 4;

/** Multiplies `values` in place. The limits on the two pools decide how far the host runs ahead. */
export async function scaleInChunks(
  device: Device,
  values: Float32Array,
  factor: number,
  chunk: number,
): Promise<void> {
  const limit = IN_FLIGHT * Math.ceil(4 * chunk / 256) * 256;
  const scale = loadScale(device);
  using pool = new MemoryPool(device, { limit });
  using pinned = new PinnedPool(device, { limit });
  using upload = device.createStream();
  using compute = device.createStream();
  using download = device.createStream();

  async function process(part: Float32Array): Promise<void> {
    using host = await pinned.allocateAsync(part.byteLength);
    using onGpu = await pool.allocateAsync(part.byteLength, { stream: upload });
    host.view(Float32Array).set(part);
    onGpu.copyFrom(host);
    scale(onGpu, factor, compute);
    host.copyFrom(onGpu, { stream: download });
    await host.done();
    part.set(host.view(Float32Array));
  }

  const starts = Array.from({ length: Math.ceil(values.length / chunk) }, (_, i) => i * chunk);
  await Promise.all(starts.map((start) => process(values.subarray(start, start + chunk))));
}

if (import.meta.main) {
  using device = anyDevice();
  const values = new Float32Array(2 ** 22).fill(21);
  await scaleInChunks(device, values, 2, 2 ** 18);
  console.log(`${device.name} computed ${values.length} values, from ${values[0]} to ${values.at(-1)}`);
}
