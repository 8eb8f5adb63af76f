// A warm allocate and free, beside CUDA's own calls. The harness itself adds a few ns to every figure.
import { C } from "../ffi/constants.ts";
import { loadCuda } from "../ffi/load.ts";
import { type DeviceBuffer, MemoryPool } from "../mod.ts";
import { seededRandom } from "../src/random.ts";
import { KiB, MiB } from "../src/size.ts";
import { device, group, hasFfi, noGpu } from "./device.ts";

const pool = new MemoryPool(device), stream = device.createStream();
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
  const options = { group: group(`allocate and free ${name}`) }, raw = { ...options, ignore: noGpu };
  const runtime = noGpu ? undefined! : loadCuda().runtime, size = BigInt(bytes), outBytes = out.buffer;

  Deno.bench("free()", { ...options, baseline: true }, () => pool.allocate(bytes, stream).free());
  Deno.bench("free(), the handle stored", options, () => {
    (sink[0] = pool.allocate(bytes, stream)).free();
  });
  Deno.bench("using", options, () => {
    using buffer = pool.allocate(bytes, stream);
    sink[0] = buffer;
  });
  Deno.bench(".address, free()", options, () => {
    const buffer = pool.allocate(bytes, stream);
    sink[0] = buffer.address;
    buffer.free();
  });
  Deno.bench(".pointer, free()", { ...options, ignore: !hasFfi }, () => {
    const buffer = pool.allocate(bytes, stream);
    sink[0] = buffer.pointer;
    buffer.free();
  });
  Deno.bench("cudaMallocAsync, cudaFreeAsync", raw, () => {
    check(runtime.cudaMallocAsync(outBytes, size, stream.handle));
    check(runtime.cudaFreeAsync(out[0], stream.handle));
  });
  Deno.bench("cudaMalloc, cudaFree", raw, () => {
    check(runtime.cudaMalloc(outBytes, size));
    check(runtime.cudaFree(out[0]));
  });
}

const hundred = { group: group("100 buffers of 4 KiB at once") };

Deno.bench("in a scope", { ...hundred, baseline: true }, () => {
  using scope = pool.scope();
  for (let i = 0; i < 100; i++) scope.allocate(4 * KiB, stream);
});

Deno.bench("in a DisposableStack", hundred, () => {
  using stack = new DisposableStack();
  for (let i = 0; i < 100; i++) stack.use(pool.allocate(4 * KiB, stream));
});

// Sizes are spread evenly over the powers of two from 256 B to 16 MiB, and a random one of 1,024 buffers is replaced.
const random = seededRandom(1), mixed = { group: group("random sizes, one free and one allocate") };
const sizes = Int32Array.from({ length: 65536 }, () => 2 ** (8 + random(16_000) / 1000));
const slots = Int32Array.from(sizes, () => random(1024));
const buffers: (DeviceBuffer | undefined)[] = Array.from({ length: 1024 }), addresses = new BigUint64Array(1024);
let turn = 0;

Deno.bench("gpupool", { ...mixed, baseline: true, warmup: 200_000 }, () => {
  const slot = slots[turn = (turn + 1) & 65535];
  buffers[slot]?.free();
  buffers[slot] = pool.allocate(sizes[turn], stream);
});

Deno.bench("cudaMallocAsync, cudaFreeAsync", { ...mixed, ignore: noGpu, warmup: 200_000 }, () => {
  const { runtime } = loadCuda(), slot = slots[turn = (turn + 1) & 65535];
  if (addresses[slot] !== 0n) check(runtime.cudaFreeAsync(addresses[slot], stream.handle));
  check(runtime.cudaMallocAsync(out.buffer, BigInt(sizes[turn]), stream.handle));
  addresses[slot] = out[0];
});
