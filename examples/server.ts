// A server that takes any number of requests at once within a fixed amount of GPU memory: those that do not fit wait.
// Run it with: deno run --allow-ffi --allow-net=127.0.0.1 examples/server.ts
import { type Device, MemoryPool, OutOfMemoryError } from "@gpupool/cuda";
import { anyDevice, loadScale } from "./scale.ts";

export interface ScalingServer extends AsyncDisposable {
  readonly url: string;
  readonly pool: MemoryPool;
}

/** Answers a POST of 32-bit floats with the same floats times `?factor=`. */
export function serveScaling(device: Device, { limit }: { limit: number | string }): ScalingServer {
  const pool = new MemoryPool(device, { limit });
  const scale = loadScale(device);
  const streams = Array.from({ length: 4 }, () => device.createStream());
  let requests = 0;

  async function handle(request: Request): Promise<Response> {
    const body = await request.bytes();
    const stream = streams[requests++ % streams.length];
    if (body.length === 0 || body.length % 4 !== 0) return new Response("Send 32-bit floats", { status: 400 });
    try {
      using values = await pool.allocateAsync(body.length, { stream, signal: AbortSignal.timeout(30_000) });
      values.write(body);
      scale(values, Number(new URL(request.url).searchParams.get("factor") ?? 2));
      return new Response(await values.readAsync());
    } catch (error) {
      // Only a request that could never fit ends up here.
      if (error instanceof OutOfMemoryError) return new Response(error.message, { status: 413 });
      throw error;
    }
  }

  const server = Deno.serve({ hostname: "127.0.0.1", port: 0, onListen() {} }, handle);
  return {
    url: `http://127.0.0.1:${server.addr.port}/`,
    pool,
    async [Symbol.asyncDispose](): Promise<void> {
      await server.shutdown();
      for (const resource of [pool, ...streams]) resource.close();
    },
  };
}

if (import.meta.main) {
  const device = anyDevice();
  console.log(`${device.name} is listening on ${serveScaling(device, { limit: "256MiB" }).url}`);
}
