// Launching one of churn's kernels with buffer arguments, beside the bare call with its arguments already packed.
import { loadCuda } from "../ffi/load.ts";
import { PTX } from "../kernels/churn.ptx.ts";
import { SIGNATURES } from "../kernels/signatures.ts";
import { MemoryPool } from "../mod.ts";
import { readImage } from "../src/device/image.ts";
import { device, noGpu } from "./device.ts";

/** Few enough that the stream's queue never fills, which would time the GPU instead of the call. */
const LAUNCHES = 200;
const options = { group: `${LAUNCHES} kernel launches`, ignore: noGpu, warmup: 500, n: 1000 };

function timed(launch: () => void, wait: () => void): (bench: Deno.BenchContext) => void {
  return (bench) => {
    bench.start();
    for (let i = 0; i < LAUNCHES; i++) launch();
    bench.end();
    wait();
  };
}

if (!noGpu) {
  const pool = new MemoryPool(device);
  const stream = device.createStream();
  const width = 256;
  const [z, x, weights, plan] = [1, 1, 3, 1].map((rows) => pool.allocate(4 * width * rows, stream));
  for (const buffer of [x, weights]) buffer.fill(1);
  plan.write(Uint32Array.of(0, 1));

  const affine = device.loadModule(PTX).kernel("affine", SIGNATURES.affine);
  Deno.bench(
    "kernel.launch()",
    options,
    timed(
      () => affine.launch({ grid: 1, block: width, stream }, z, x, weights, plan, 0, 1, width, 0),
      () => stream.synchronize(),
    ),
  );

  const { driver: cu } = loadCuda();
  const out = new BigUint64Array(1);
  const module = device.context.call((driver) => driver.loadModule(readImage(PTX)));
  cu.cuModuleGetFunction(out, module, new TextEncoder().encode("affine\0"));
  const values = [z.address, x.address, weights.address, plan.address, 0, 1, width, 0];
  const memory = new BigUint64Array(2 * values.length);
  const base = Deno.UnsafePointer.value(Deno.UnsafePointer.of(memory));
  values.forEach((value, i) => [memory[i], memory[values.length + i]] = [BigInt(value), base + BigInt(8 * i)]);
  const func = out[0];
  const table = base + BigInt(8 * values.length);
  const { handle } = stream;
  Deno.bench(
    "bare cuLaunchKernel",
    { ...options, baseline: true },
    timed(
      () => {
        // Naming `memory` keeps it from the garbage collector.
        if (cu.cuLaunchKernel(func, 1, 1, 1, width, 1, 1, 0, handle, table, 0n) !== 0) throw new Error(`${memory}`);
      },
      () => stream.synchronize(),
    ),
  );
}
