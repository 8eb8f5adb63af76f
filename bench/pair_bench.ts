// A warm allocate and free, beside CUDA's own calls.
import { C } from "../ffi/constants.ts";
import { loadCuda } from "../ffi/load.ts";
import { type DeviceBuffer, MemoryPool } from "../mod.ts";
import { seededRandom } from "../src/util/random.ts";
import { KiB, MiB } from "../src/util/size.ts";
import { device, group, hasFfi, noGpu } from "./device.ts";

/** In each iteration, since the harness costs a third as much as one pair. */
const PAIRS = 100;

const pool = new MemoryPool(device);
const stream = device.createStream();
/** Results go here, where V8 must not optimise a handle away. */
export const sink: unknown[] = [undefined];
const out = new BigUint64Array(1);

function check(status: number): void {
  if (status !== 0) throw new Error(`CUDA returned ${status}`);
}

if (!noGpu) {
  // CUDA's pool at its best: never giving memory back.
  const { runtime } = loadCuda();
  check(runtime.cudaDeviceGetDefaultMemPool(out, device.ordinal));
  check(runtime.cudaMemPoolSetAttribute(out[0], C.cudaMemPoolAttrReleaseThreshold, BigUint64Array.of(2n ** 64n - 1n)));
}

for (const [name, bytes] of [["4 KiB", 4 * KiB], ["16 MiB", 16 * MiB]] as const) {
  const options = { group: group(`${PAIRS} times allocate and free ${name}`), warmup: 1000 };
  const raw = { ...options, ignore: noGpu };
  const runtime = noGpu ? undefined! : loadCuda().runtime;
  const size = BigInt(bytes);
  const outBytes = out.buffer;

  Deno.bench("free()", { ...options, baseline: true }, () => {
    for (let i = 0; i < PAIRS; i++) pool.allocate(bytes, stream).free();
  });
  Deno.bench("free(), the handle stored", options, () => {
    for (let i = 0; i < PAIRS; i++) (sink[0] = pool.allocate(bytes, stream)).free();
  });
  Deno.bench("using", options, () => {
    for (let i = 0; i < PAIRS; i++) {
      using buffer = pool.allocate(bytes, stream);
      sink[0] = buffer;
    }
  });
  Deno.bench("in one scope", options, () => {
    using scope = pool.scope();
    for (let i = 0; i < PAIRS; i++) scope.allocate(bytes, stream);
  });
  Deno.bench(".pointer, free()", { ...options, ignore: !hasFfi }, () => {
    for (let i = 0; i < PAIRS; i++) {
      const buffer = pool.allocate(bytes, stream);
      sink[0] = buffer.pointer;
      buffer.free();
    }
  });
  Deno.bench("cudaMallocAsync, cudaFreeAsync", raw, () => {
    for (let i = 0; i < PAIRS; i++) {
      check(runtime.cudaMallocAsync(outBytes, size, stream.handle));
      check(runtime.cudaFreeAsync(out[0], stream.handle));
    }
  });
  Deno.bench("cudaMalloc, cudaFree", { ...raw, warmup: 1 }, () => {
    for (let i = 0; i < PAIRS; i++) {
      check(runtime.cudaMalloc(outBytes, size));
      check(runtime.cudaFree(out[0]));
    }
  });
}

// Sizes are spread evenly over the powers of two from 256 B to 16 MiB, and a random one of 1,024 buffers is replaced.
const random = seededRandom(1);
const mixed = { group: group("random sizes, one free and one allocate") };
const sizes = Int32Array.from({ length: 65536 }, () => 2 ** (8 + random(16_000) / 1000));
const slots = Int32Array.from(sizes, () => random(1024));
const buffers: (DeviceBuffer | undefined)[] = Array.from({ length: 1024 });
const addresses = new BigUint64Array(1024);
let turn = 0;

Deno.bench("gpupool", { ...mixed, baseline: true, warmup: 200_000 }, () => {
  const slot = slots[turn = (turn + 1) & 65535];
  buffers[slot]?.free();
  buffers[slot] = pool.allocate(sizes[turn], stream);
});

Deno.bench("cudaMallocAsync, cudaFreeAsync", { ...mixed, ignore: noGpu, warmup: 200_000 }, () => {
  const { runtime } = loadCuda();
  const slot = slots[turn = (turn + 1) & 65535];
  if (addresses[slot] !== 0n) check(runtime.cudaFreeAsync(addresses[slot], stream.handle));
  check(runtime.cudaMallocAsync(out.buffer, BigInt(sizes[turn]), stream.handle));
  addresses[slot] = out[0];
});
